"""Write simulated ratings in the Netflix Prize's file formats, a film at a time."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import psutil
from dask.utils import format_bytes

from pvdask.datasets.synthetic_ratings import FIRST_DAY, LAST_DAY, SyntheticRatings
from pvdask.exceptions import InputError, name_some
from pvdask.io.location import Location
from pvdask.parallel import progress

_FORMAT_VERSION = 1
_MARKER = "simulated.json"
_TITLES = "movie_titles.csv"
_PRIZE_FILE = re.compile(r"combined_data_\d+\.txt|movie_titles\.(csv|txt)|(training_set/)?mv_\d+\.txt")
_MOST_COMBINED_FILES = 4
_RATINGS_A_FILE = 1_000_000
_BYTES_A_CUSTOMER_OR_FILM = 400
_BYTES_IN_MEMORY = 2**26


def simulate(
    folder: Location,
    *,
    rows: int,
    columns: int,
    ratings: int,
    seed: int = 0,
    per_film: bool = False,
    overwrite: bool = False,
) -> None:
    """Write exactly `ratings` ratings by `rows` customers of `columns` films.

    `overwrite` replaces an earlier simulation, and never any other file.
    """
    _check_sizes(rows, columns, ratings, seed)
    _make_room(folder, overwrite)
    synthetic = SyntheticRatings(rows, columns, ratings, seed)
    films_by_file = _film_files(columns) if per_film else _combined_files(synthetic.counts)
    settings = {"rows": rows, "columns": columns, "ratings": ratings, "seed": seed}
    # Claim the names first, so that what a killed run leaves is known to be ours.
    sizes: dict[str, int | None] = dict.fromkeys([_TITLES, *films_by_file])
    _write_marker(folder, settings, sizes)
    try:
        sizes[_TITLES] = _write(folder / _TITLES, _titles(synthetic))
        films = _film_texts(synthetic)
        for name, count in films_by_file.items():
            sizes[name] = _write(folder / name, islice(films, count))
        _write_marker(folder, settings, sizes)
    except BaseException:
        _remove(folder, sizes)
        raise


def is_simulated(location: Location) -> bool:
    """Whether this is a simulation's folder, or a file or folder in it, as the simulator left it."""
    for folder in (location, location.parent, location.parent.parent):
        if claimed := _claimed_sizes(folder):
            inside = f"{location}/".removeprefix(f"{folder}/")
            sizes = {n: size for n, size in _prize_files(folder).items() if f"{n}/".startswith(inside)}
            return bool(sizes) and not _strangers(sizes, claimed)
    return False


def _check_sizes(rows: int, columns: int, ratings: int, seed: int) -> None:
    for flag, value in {"--rows": rows, "--columns": columns, "--ratings": ratings}.items():
        if value < 1:
            raise InputError(f"{flag} is {value}, but must be at least 1.")
    if seed < 0:
        raise InputError(f"--seed is {seed}, but must be at least 0.")
    if ratings > rows * columns:
        raise InputError(
            f"{rows:,} customers can give {columns:,} films at most {rows * columns:,} ratings, not "
            f"{ratings:,}. Lower --ratings, or raise --rows or --columns."
        )
    needed, memory = (rows + columns) * _BYTES_A_CUSTOMER_OR_FILM, psutil.virtual_memory().total
    if needed > memory:
        raise InputError(
            f"Simulating {rows:,} customers and {columns:,} films needs about {format_bytes(needed)} of "
            f"memory, and this machine has {format_bytes(memory)}. Lower --rows or --columns."
        )


def _make_room(folder: Location, overwrite: bool) -> None:
    if folder.info():
        raise InputError(f"{folder} is a file, but ratings are simulated into a folder. Name a new folder.")
    claimed, prize_files = _claimed_sizes(folder), _prize_files(folder)
    strangers = _strangers(prize_files, claimed)
    if not claimed and (folder / _MARKER).exists():
        strangers.append(_MARKER)
    if strangers:
        raise InputError(
            f"{folder} holds {name_some(strangers)}, which the simulator did not write and never replaces. "
            "Name another folder."
        )
    if not overwrite and folder.files():
        remedy = "replace the simulation in it" if claimed else "write beside its files"
        raise InputError(f"{folder} is not empty. Name a new folder, or add --overwrite to {remedy}.")
    _remove(folder, prize_files)


def _prize_files(folder: Location) -> dict[str, int]:
    return {info.name: info.size for info in folder.files() if _PRIZE_FILE.fullmatch(info.name)}


def _strangers(sizes: dict[str, int], claimed: dict[str, int | None]) -> list[str]:
    return [name for name, size in sizes.items() if claimed.get(name, -1) not in (size, None)]


def _claimed_sizes(folder: Location) -> dict[str, int | None]:
    """The files of the simulation in this folder, if any. Sizes are None until it is complete."""
    try:
        marker = json.loads((folder / _MARKER).read())
        version, sizes = int(marker["format_version"]), dict(marker["simulated_files"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    if version > _FORMAT_VERSION:
        raise InputError(
            f"{folder / _MARKER} has format version {version}, but this pvdask knows only "
            f"{_FORMAT_VERSION}. Upgrade pvdask."
        )
    return sizes


def _write_marker(folder: Location, settings: dict[str, int], sizes: dict[str, int | None]) -> None:
    marker = {"format_version": _FORMAT_VERSION, **settings, "simulated_files": sizes}
    (folder / _MARKER).write(json.dumps(marker, indent=1).encode())


def _remove(folder: Location, names: Iterable[str]) -> None:
    for name in [*names, _MARKER]:
        (folder / name).remove()


def _film_files(columns: int) -> dict[str, int]:
    return {f"training_set/mv_{film:07d}.txt": 1 for film in range(1, columns + 1)}


def _combined_files(counts: np.ndarray) -> dict[str, int]:
    """How many films go into each file, for files of about equal size."""
    n_files = min(-(-counts.sum() // _RATINGS_A_FILE), _MOST_COMBINED_FILES)
    files = np.maximum(np.cumsum(counts) - 1, 0) * n_files // counts.sum()
    films = np.unique(files, return_counts=True)[1]
    return {f"combined_data_{number}.txt": int(count) for number, count in enumerate(films, 1)}


def _titles(synthetic: SyntheticRatings) -> Iterator[bytes]:
    for film, year in enumerate(synthetic.years, 1):
        yield f"{film},{year},Simulated Film {film}\n".encode()


def _film_texts(synthetic: SyntheticRatings) -> Iterator[bytes]:
    """Lines are joined from tables of their fields, whose padding is then dropped."""
    ids = synthetic.ids.astype(f"S{len(str(synthetic.ids.max()))}")
    stars = np.array([f",{number}," for number in range(6)], "S")
    dates = np.array([f"{day}\n" for day in np.arange(FIRST_DAY, LAST_DAY + 1)], "S")
    done = np.cumsum(synthetic.counts)
    for film in range(len(done)):
        rated = synthetic.rate(film)
        lines = np.rec.fromarrays(
            [ids.take(rated.customers), stars.take(rated.stars), dates.take(rated.days)]
        )
        progress.advance("simulate ratings", done[film], done[-1])
        yield f"{film + 1}:\n".encode() + lines.tobytes().replace(b"\0", b"")


def _write(file: Location, pieces: Iterable[bytes]) -> int:
    with file.writing(), tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as stream:
        size = sum(stream.write(piece) for piece in pieces)
        file.write_from(stream)
    return size
