"""Find a catalog set's files in the data folder, and download those that are not there."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pooch
import requests

from pvdask.datasets.catalog_file import Entry, File
from pvdask.exceptions import InputError, RunError
from pvdask.io.location import Location
from pvdask.parallel import progress

_RETRIES = 2
_CHUNK_BYTES = 2**18


def obtain(name: str, entry: Entry, data_folder: Path) -> Path:
    """The set's one file, or the folder of its several. Nothing in the data folder is ever replaced."""
    home = data_folder / name
    if home.is_file():
        raise InputError(
            f"{home} is a file, where a folder is expected. Move it, or choose another --data-dir."
        )
    present = {path.name for path in home.glob("[!.]*")}
    if present and present.isdisjoint(file.name for file in entry.files):
        progress.note(f"Using your own copy of {name} in {home}, which has no checksum to compare.")
        return home
    paths = [_obtain_file(name, entry, file, home) for file in entry.files]
    if len(paths) == 1:
        return paths[0]
    for path in paths:
        if path.parent != home:
            with _arriving(home / path.name) as partial:
                shutil.copyfile(path, partial)
    return home


def _obtain_file(name: str, entry: Entry, file: File, home: Path) -> Path:
    for path in (home / file.name, home.parent / file.name):
        if path.is_file():
            _verify(path, name, file)
            return path
    if file.url is None:
        raise InputError(
            f"{name!r} is not in {home}, and cannot be downloaded. {entry.supply} "
            "Put the files in that folder, or give their path as the source."
        )
    progress.note(f"Downloading {file.url} into {home}. Terms: {entry.terms}")
    _download(file.url, file, home)
    return home / file.name


def _verify(path: Path, name: str, file: File) -> None:
    algorithm = file.checksum.partition(":")[0]
    found = f"{algorithm}:{pooch.file_hash(str(path), algorithm)}"
    if found != file.checksum.lower():
        remedy = "Delete it to download it afresh" if file.url else "Replace it"
        raise InputError(
            f"{path} has the checksum {found}, but the catalog's {name!r} has {file.checksum}. "
            f"{remedy}, or give its path as the source to use it as it is."
        )


def _download(url: str, file: File, home: Path) -> None:
    downloader = pooch.HTTPDownloader(progressbar=_Progress(file.name), chunk_size=_CHUNK_BYTES)
    with _arriving(home / file.name) as partial, _quiet_pooch():
        registry, urls = {file.name: file.checksum.lower()}, {file.name: url}
        fetcher = pooch.Pooch(partial.parent, "", registry, urls, retry_if_failed=_RETRIES)
        try:
            fetcher.fetch(file.name, downloader=downloader)
        except requests.RequestException as error:
            status = getattr(error.response, "status_code", None)
            cause = f"the server answered {status}" if status else "the connection failed"
            raise RunError(
                f"Cannot download {url}: {cause}. Try again, or fetch it yourself and put it in {home}."
            ) from error
        except ValueError as error:
            raise InputError(
                f"{url} does not have the catalog's checksum {file.checksum}, so it was not kept. If its "
                "publisher has changed it, fetch it yourself and give its path as the source."
            ) from error


@contextmanager
def _arriving(destination: Path) -> Iterator[Path]:
    """A path to write, which joins the set's folder only once it is whole."""
    home = destination.parent
    with Location.of(destination).writing():
        home.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=home.parent) as folder:
            partial = Path(folder, destination.name)
            yield partial
            home.mkdir(exist_ok=True)
            shutil.move(partial, destination)


@contextmanager
def _quiet_pooch() -> Iterator[None]:
    logger = pooch.get_logger()
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


class _Progress:
    """The part of a tqdm bar's interface that pooch calls."""

    def __init__(self, name: str) -> None:
        self.label = f"download {name}"
        self.done = self.total = 0

    def update(self, count: int) -> None:
        self.done += count
        progress.advance(self.label, min(self.done, self.total), self.total)

    def reset(self) -> None:
        self.done = 0

    close = reset
