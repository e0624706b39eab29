"""Replacing a store in one step, and erasing what it held before.

A version is written into a folder of its own, and becomes current when the manifest is swapped for one that
names it. On a disk its files then move up to the store's folder, where any zarr reader finds them.
A batch's version also holds files that earlier ones wrote, and those stay.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass

import locket

from pvdask.exceptions import InputError, RunError, name_some
from pvdask.io.location import Location
from pvdask.io.store.files import METADATA, VERSIONS, read_if_there
from pvdask.io.store.manifest import MANIFEST, Manifest, NewerFormatError, is_store

# Nothing else in a store's folder is ever touched.
_MEMBERS = (
    "attributes",
    "blocks",
    "column",
    "column_count",
    "column_is_date",
    "date",
    "item_attributes",
    "layers",
    "observed",
    "repeats",
    "row",
    "text",
    "title",
    "value",
)


@dataclass(frozen=True)
class Draft:
    root: Location
    version: str
    replaces: str | None

    @property
    def folder(self) -> Location:
        return self.root / VERSIONS / self.version

    @property
    def scratch(self) -> Location:
        return self.folder / "scratch"

    def publish(self, manifest: Manifest) -> None:
        self.scratch.remove()
        with _alone(self.root):
            # The swap is retried, since another run may add a layer to the version being replaced.
            while True:
                text = read_if_there(self.root / MANIFEST)
                if _version_in(text, self.root) != self.replaces:
                    raise changed_meanwhile(self.root)
                if (self.root / MANIFEST).swap(text, manifest.to_bytes()):
                    break
            _settle(self.root, manifest)


def changed_meanwhile(root: Location) -> RunError:
    return RunError(f"Another run changed the store {root} meanwhile. Repeat the command when it has ended.")


def check_place(root: Location, overwrite: bool) -> None:
    if root.info():
        raise InputError(f"{root} is a file, but a store is a folder. Name a new folder.")
    if overwrite or is_store(root):
        return
    names = [file.name for file in root.files() if not file.name.startswith(".")]
    if names and not is_store(root):  # Another run may have just begun a store here.
        raise InputError(
            f"{root} is not a pvdask store, and holds {name_some(names, 3)}. Name a new folder, or add "
            "--overwrite to write the store there."
        )


def current_version(root: Location) -> str | None:
    return _version_in(read_if_there(root / MANIFEST), root)


def was_published(root: Location) -> bool:
    """True even if the manifest is lost, so that a batch is never mistaken for the whole data."""
    if (root / MANIFEST).info() or (root / METADATA).info():
        return is_store(root)
    # The columns' counts are written once all the blocks are.
    last = f"column_count/{METADATA}"
    return not root.is_local and any((home(root, version) / last).info() for version in _versions(root))


@contextmanager
def drafting(root: Location, replaces: str | None) -> Iterator[Draft]:
    """Yield a folder for the next version, and remove it if the run fails before publishing."""
    generation = max(map(_generation, [replaces or "0", *_versions(root)])) + 1
    draft, is_new = Draft(root, f"{generation}-{uuid.uuid4().hex[:12]}", replaces), not root.exists()
    try:
        # This marks the folder as ours, and shows at once if it cannot be written.
        (draft.scratch / "started").write(b"")
        yield draft
    except BaseException:
        with suppress(RunError, InputError, OSError):
            if current_version(root) != draft.version:
                discard(draft)
                if is_new:
                    _remove_if_empty(root)
        raise


def discard(draft: Draft) -> None:
    draft.folder.remove()
    _remove_if_empty(draft.root / VERSIONS)


def finish(root: Location, manifest: Manifest) -> None:
    """Do what a run left undone if it was killed just after publishing."""
    if any(_is_done_with(version, root, manifest) for version in _versions(root)):
        with _alone(root):
            if current_version(root) == manifest.version:
                _settle(root, manifest)


def home(root: Location, version: str) -> Location:
    """The zarr group of a published version."""
    return root if root.is_local else root / VERSIONS / version


def _settle(root: Location, manifest: Manifest) -> None:
    if root.is_local:
        with root.writing():
            _move_up(root, manifest)
    homes = {} if root.is_local else manifest.homes
    in_use = set(homes.values())
    for version in _versions(root):
        if _is_done_with(version, root, manifest):
            folder = root / VERSIONS / version
            if version not in in_use:
                folder.remove()
                continue
            for file in folder.files():
                if homes.get(file.name) != version:
                    (folder / file.name).remove()
    _remove_if_empty(root / VERSIONS)


def _move_up(root: Location, manifest: Manifest) -> None:
    """This is safe to repeat. The root's metadata moves last, so no zarr reader sees a partial store."""
    folder = root / VERSIONS / manifest.version
    if not (folder / METADATA).info():
        return
    (root / METADATA).remove()
    held = {name.partition("/")[0] for name in manifest.files}
    kept = {name.partition("/")[0] for name, home in manifest.homes.items() if home != manifest.version}
    for member in _MEMBERS:
        if member in kept:
            _merge_up(root, folder, member, manifest)
            continue
        waiting = (folder / member).exists()
        if waiting or member not in held:
            (root / member).remove()
        if waiting:
            (folder / member).path.rename((root / member).path)
    (folder / METADATA).path.rename((root / METADATA).path)


def _merge_up(root: Location, folder: Location, member: str, manifest: Manifest) -> None:
    """Move a member's new files in among those that stay, and remove those that the version lacks."""
    for name in (f"{member}/{file.name}" for file in (folder / member).files()):
        (root / name).path.parent.mkdir(parents=True, exist_ok=True)
        (folder / name).path.replace((root / name).path)
    for name in (f"{member}/{file.name}" for file in (root / member).files()):
        if name not in manifest.files:
            (root / name).remove()


def _is_done_with(version: str, root: Location, manifest: Manifest) -> bool:
    if version == manifest.version:
        return root.is_local
    return _generation(version) <= _generation(manifest.version)


def _versions(root: Location) -> set[str]:
    folder = root / VERSIONS
    if root.is_local:
        return set(next(os.walk(folder.path), ("", [], []))[1])
    return {file.name.partition("/")[0] for file in folder.files()}


def _generation(version: str) -> int:
    number = version.partition("-")[0]
    return int(number) if number.isdecimal() else 0


def _version_in(text: bytes | None, root: Location) -> str | None:
    """None if the manifest is absent or damaged, so that such a store can be replaced."""
    try:
        return None if text is None else Manifest.from_bytes(text, root).version
    except NewerFormatError:
        raise
    except InputError:
        return None


def _alone(root: Location) -> AbstractContextManager[object]:
    return locket.lock_file(str(root.path / ".pvdask.lock")) if root.is_local else nullcontext()


def _remove_if_empty(folder: Location) -> None:
    if folder.is_local:
        with suppress(OSError):
            folder.path.rmdir()
