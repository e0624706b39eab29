"""Choosing a source's files of data, and those of titles and attributes that come with them."""

import hashlib
import posixpath
import re
from dataclasses import dataclass

from pvdask.exceptions import InputError
from pvdask.io.location import Location
from pvdask.io.readers.files import File, file_if_seen, list_files
from pvdask.io.readers.lakes import logged_files, refuse_part_of_table, refuse_table_formats
from pvdask.io.readers.published import PRIZE_TITLES, TITLES, USERS
from pvdask.io.readers.shares import unpack_all
from pvdask.io.readers.unpack import is_plain
from pvdask.io.store.files import VERSIONS
from pvdask.io.store.manifest import MANIFEST, digest
from pvdask.io.store.options import ReadOptions
from pvdask.parallel import tasks

# This file lists what a run wrote in its folder, after a line of explanation.
OUTPUT_MARKER = ".pvdask-output"

# The publishers' names for ratings, the most complete first, each with the files that describe them.
_RATINGS = {
    re.compile(r"combined_data_\d+\.txt"): PRIZE_TITLES,
    re.compile(r"mv_\d+\.txt"): PRIZE_TITLES,
    re.compile(r"u\.data"): ("u.item", "u.user"),
    re.compile(r"ratings\.dat"): ("movies.dat", "users.dat"),
    re.compile(r"ratings\.csv"): ("movies.csv",),
}
_SPLIT = re.compile(r"u[1-5ab]\.(base|test)")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|index|checksums?)(\.(txt|html?))?|(probe|qualifying)\.txt|simulated\.json"
    r"|thumbs\.db|desktop\.ini|[._~].*"
    r"|.*\.(names|md|rst|pdf|html?|ya?ml|pl|py|sh|ipynb|md5|sha256|crc|png|jpg|sas7bcat)|(?!part[-.]).*\.json"
)
_ARCHIVE = re.compile(r".*\.(zip|tar|tgz)")
_HIDDEN_FOLDER = re.compile(r"/(\.[^./]|_temporary/|__MACOSX/)")
_SAMPLED_FILES = 16


@dataclass(frozen=True)
class Source:
    """Plain files, in the order in which they count."""

    data: list[File]
    titles: File | None
    users: File | None
    named_as_ratings: bool


def find_files(source: Location) -> list[File]:
    """The files to read, still packed: those chosen from a folder, or one file and its metadata."""
    files = list_files(source)
    if logged := logged_files(source, files):
        return logged
    if not source.info():
        refuse_part_of_table(source)
        if not (chosen := choose(_without_outputs(files))):
            raise InputError(f"{source} holds no data. Give a file, or the folder that holds the files.")
        if source.name != "training_set" or any(file.short_name in TITLES for file in chosen):
            return chosen
        files = chosen
    folder = source.parent.parent if source.parent.name == "training_set" else source.parent
    beside = (file_if_seen(folder / name) for name in _metadata_names(files[0]))
    return [*files, *filter(None, beside)]


def _without_outputs(files: list[File]) -> list[File]:
    """A run's --out, or a registry, may lie in the folder that it reads."""
    written = []
    for file in files:
        folder = file.name.rpartition("/")[0]
        if file.short_name == OUTPUT_MARKER:
            names = file.read(0, file.size).decode(errors="replace").splitlines()[1:]
            written += [f"{folder}/{name}/" for name in names]
        elif file.short_name == "registry.json":
            written += [f"{folder}/{name}/" for name in ("versions", "rejected", "undo")]
    return [file for file in files if not f"{file.name}/".startswith(tuple(written))]


def choose(files: list[File]) -> list[File]:
    stores = tuple(
        {file.name.removesuffix(MANIFEST) for file in files if file.short_name == MANIFEST}
        | {file.name.partition(VERSIONS)[0] for file in files if f"/{VERSIONS}/" in file.name}
    )
    names = {file.name for file in files}
    # Folders above those of the source may have any name.
    depth = len(posixpath.commonpath([name.split("://")[-1] for name in names] or [""]))
    refuse_table_formats(files, depth)
    files = [
        file
        for file in files
        if not (_NOT_DATA.fullmatch(file.short_name) or file.name.startswith(stores))
        and not _HIDDEN_FOLDER.search(file.name.split("://")[-1], depth)
        and not (file.name.endswith(".gz") and file.name.removesuffix(".gz") in names)
    ]
    files.sort(key=_natural_order)
    for pattern, metadata in _RATINGS.items():
        if ratings := [file for file in files if pattern.fullmatch(file.short_name)]:
            return ratings + [file for file in files if file.short_name in metadata]
    loose = [file for file in files if not _ARCHIVE.fullmatch(file.short_name)]
    # An archive beside data is most likely the download that the data came from.
    return loose if any(file.short_name not in TITLES + USERS for file in loose) else files


def open_source(files: list[File], scratch: Location, options: ReadOptions) -> Source:
    """Unpack what needs it into `scratch`."""
    # Of thousands of files with names of one pattern, a few show whether they are plain.
    alike = len({re.sub(r"\d+", "", file.name) for file in files}) < _SAMPLED_FILES
    sample = files[:: max(len(files) // _SAMPLED_FILES, 1)] + files[-2:] if alike else files
    if not all(is_plain(file, options) for file in sample):
        opened = unpack_all(files, scratch, options, choose)
        if not opened:
            raise InputError(f"{files[0].name} holds no data. Check what was packed into it.")
        files = opened
    data = [file for file in files if file.short_name not in TITLES + USERS] or files
    others = [file for file in files if file.short_name in TITLES + USERS] if data is not files else []
    if len(data) > 1 and not _metadata_names(data[0]) and others:
        data, others = files, []
    titles = next((file for file in others if file.short_name in TITLES), None)
    users = next((file for file in others if file.short_name in USERS), None)
    return Source(data, titles, users, bool(_metadata_names(data[0])))


def listing_digest(files: list[File]) -> str:
    """A digest of names, sizes and stamps, which notices a changed file without reading it."""
    return digest([(file.name, file.size, file.stamp) for file in files])


def content_digest(files: list[File]) -> str:
    batches = [(files[start::_SAMPLED_FILES],) for start in range(min(len(files), _SAMPLED_FILES))]
    return digest(tasks.run_each("hash-files", _hash, batches))


def _hash(files: list[File]) -> str:
    content = hashlib.sha256()
    for file in files:
        for chunk in file.chunks():
            content.update(chunk)
    return content.hexdigest()


def _metadata_names(file: File) -> tuple[str, ...]:
    name = "u.data" if _SPLIT.fullmatch(file.short_name) else file.short_name
    return next((metadata for pattern, metadata in _RATINGS.items() if pattern.fullmatch(name)), ())


def _natural_order(file: File) -> tuple[str, str]:
    """part-2 comes before part-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name), file.name
