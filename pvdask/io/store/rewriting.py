"""Versions of a store that no source makes: the one before it again, and one without some rows."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pvdask.data.schema import count_entries
from pvdask.data.texts import stored_texts
from pvdask.exceptions import InputError
from pvdask.io.location import Location
from pvdask.io.store import versions
from pvdask.io.store.build import Origin
from pvdask.io.store.build_ratings import Ratings, build_ratings, held_users, shuffle_store
from pvdask.io.store.build_table import Segment, TableSource, build_table, load_stored
from pvdask.io.store.files import Checksums, Files
from pvdask.io.store.forgotten import forgotten_rows, record_of
from pvdask.io.store.layouts import Recoding
from pvdask.io.store.manifest import MANIFEST, Manifest
from pvdask.io.store.store import Store
from pvdask.io.store.versions import Draft
from pvdask.parallel import progress, tasks

_COPYING_TASKS = 16


def back_up(earlier: Store, later: Store, folder: Location) -> None:
    """Save what `restore` needs: the earlier version's manifest, and those of its files that change."""
    files = {
        name: checksum
        for name, checksum in _plain(earlier.manifest).items()
        if not name.startswith("layers/")
    }
    # Ingesting the same data again must not overwrite the backup of the version before it.
    if changed := [name for name, _ in files.items() - _plain(later.manifest).items()]:
        _copy(earlier.files, changed, folder)
    if changed or earlier.fingerprint != later.fingerprint:
        (folder / MANIFEST).write(replace(earlier.manifest, files=files, layers={}).to_bytes())


def restore(store: Store, folder: Location) -> Store:
    """Undo the step that `back_up` was called for. The store changes in one step or not at all."""
    earlier = Manifest.read(folder)
    kept = {name for name, _ in earlier.files.items() & _plain(store.manifest).items()}
    with versions.drafting(store.location, store.manifest.version) as draft:
        _copy(store.files, list(kept), draft.folder)
        _copy(Store(folder, earlier).files, list(earlier.files.keys() - kept), draft.folder)
        manifest = replace(earlier, version=draft.version, forgotten=store.manifest.forgotten)
        draft.publish(manifest)
    return Store(store.location, manifest)


def _plain(manifest: Manifest) -> Checksums:
    """The files' checksums, without the versions that wrote the files."""
    return {name: ":".join(checksum.split(":")[:2]) for name, checksum in manifest.files.items()}


def _copy(files: Files, names: list[str], folder: Location) -> None:
    shares = [(files.only(names[start::_COPYING_TASKS]), folder) for start in range(_COPYING_TASKS)]
    tasks.run_each("copy-files", _copy_all, shares)


def _copy_all(files: Files, folder: Location) -> None:
    for name in files.checksums:
        (folder / name).write(files.read(name))


def erase_rows(store: Store, row_ids: Sequence[str], gone: Collection[str] = ()) -> list[str]:
    """Write the store anew without these rows, for good. Returns the ids that it had.

    The ids in `gone` are barred even if it no longer has them. Any other may be a mistake.
    """
    wanted = pa.array(row_ids, pa.string())
    found = tasks.run_each("find-rows", _find, [(load, wanted) for load in store.id_loaders()])
    kept, erased = np.concatenate([mask for mask, _ in found]), [name for _, names in found for name in names]
    if not erased and not gone:
        return []
    if not kept.any():
        raise InputError(f"Those are all the rows of {store.location}. Delete its folder instead.")
    forgotten = [*store.manifest.forgotten, record_of(store, list({*erased, *gone}), ~kept)]
    with versions.drafting(store.location, store.manifest.version) as draft:
        draft.publish(replace(_with_rows(store, kept, draft), forgotten=forgotten))
    return erased


@contextmanager
def without_forgotten(staged: Store, draft: Draft, first: int) -> Iterator[tuple[Store, Draft]]:
    """A staged version and its draft or, if erased rows have come back, another that lacks them.

    The rows before `first` were in the store already.
    """
    if not len(back := forgotten_rows(staged, first)):
        yield staged, draft
        return
    if len(back) == staged.n_rows:
        raise InputError("All the source's rows were erased by pvdask forget. Give other data.")
    progress.note(f"Leaving out {len(back):,} rows that were erased by pvdask forget")
    with versions.drafting(draft.root, draft.replaces) as second:
        manifest = _with_rows(staged, ~np.isin(np.arange(staged.n_rows), back), second)
        versions.discard(draft)
        yield Store(staged.location, replace(manifest, forgotten=staged.manifest.forgotten)), second


def _with_rows(store: Store, kept: np.ndarray, draft: Draft) -> Manifest:
    # The sources stay on record, so that they are not read again.
    held = store.manifest
    origin = Origin(held.options, held.sources, tuple(held.fields), bool(held.is_whole))
    if not store.columns.ratings:
        return build_table(_kept_rows(store, kept), None, draft, store.layout, origin)
    numbers = [number for number in range(store.grid.n_blocks) if kept[store.grid.rows(number)].any()]
    partitions = shuffle_store(store, numbers, draft.scratch / "kept", store.options.duplicates, kept)
    ratings = Ratings.of(partitions, None, store.titles, held_users(store), store.items())
    return build_ratings(ratings, None, draft, store.layout, origin)


def _find(load_ids: Callable[[], pa.Array], wanted: pa.Array) -> tuple[np.ndarray, list[str]]:
    row_ids = load_ids()
    is_wanted = pc.is_in(row_ids, wanted)
    return ~is_wanted.to_numpy(zero_copy_only=False), row_ids.filter(is_wanted).to_pylist()


def _kept_rows(store: Store, kept: np.ndarray) -> TableSource:
    """A label that only the erased rows had is erased too, since it may be a person's name."""
    table, categories, codes = store.table(), {}, {}
    counts, texts = count_entries(table.take(kept))[1:], stored_texts(table.columns)
    for (place, labels), count in zip(table.columns.categories.items(), counts, strict=True):
        if place in texts:
            continue
        categories[place], codes[place] = (
            tuple(compress(labels, count > 0)),
            (np.cumsum(count > 0) - 1).tolist(),
        )
    recoding, loaders = Recoding.of(codes, table.n_columns), store.id_loaders()
    segments = [
        Segment(
            int(is_kept.sum()), (part.source, load_ids if store.has_ids else None, np.flatnonzero(~is_kept))
        )
        for part, load_ids, is_kept in zip(table.parts, loaders, table.split(kept), strict=True)
        if is_kept.any()
    ]
    columns, load = (
        replace(table.columns, categories={**categories, **texts}),
        partial(load_stored, recoding=recoding, texts=texts),
    )
    return replace(TableSource.of_store(store), segments=segments, load=load, columns=columns)
