"""Unpacking on many workers: a task for each file, and several for a large one whose format allows it.

A zip's members are independent. So are the streams that bgzip, pbzip2, pzstd and `cat` put end to end in
one file. A single stream can only be read from its start.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain, pairwise

from pvdask.exceptions import InputError
from pvdask.io.location import Location
from pvdask.io.readers import unpack as packing
from pvdask.io.readers.files import File
from pvdask.io.store.options import ReadOptions
from pvdask.parallel import tasks

SHARE_BYTES = 2**23


def unpack_all(
    files: list[File], scratch: Location, options: ReadOptions, choose: Callable[[list[File]], list[File]]
) -> list[File]:
    """The plain files in these, in order."""
    large = {place: file for place, file in enumerate(files) if file.size >= 2 * SHARE_BYTES}
    listed = tasks.run_each("list-members", packing.zip_members, [(file, choose) for file in large.values()])
    members = {place: found for place, found in zip(large, listed, strict=True) if found}
    joined = _inflate({place: file for place, file in large.items() if place not in members}, scratch)
    handles = []
    for place, file in enumerate(files):
        folder = scratch / f"unpacked-{place}"
        if place in members:
            handles += [
                tasks.submit(
                    "unpack-files", packing.unpack_members, file, share, folder / str(n), options, choose
                )
                for n, share in enumerate(_shares(members[place]))
            ]
        else:
            handles.append(
                tasks.submit("unpack-files", packing.unpack, joined.get(place, file), folder, options, choose)
            )
    return list(chain(*tasks.gather(handles, "unpack files")))


def _shares(members: list[tuple[int, int]]) -> list[tuple[int, ...]]:
    """Consecutive members, each given as its position and its packed size, in runs of about a share."""
    shares: list[list[int]] = []
    filled = SHARE_BYTES
    for position, size in members:
        if filled >= SHARE_BYTES:
            shares.append([])
            filled = 0
        shares[-1].append(position)
        filled += size
    return list(map(tuple, shares))


def _inflate(files: dict[int, File], scratch: Location) -> dict[int, File]:
    """Those of the files that hold several streams, decompressed."""
    marks = dict(
        zip(files, tasks.run_each("read-marks", packing.stream_mark, zip(files.values())), strict=True)
    )
    searches = {
        place: [
            tasks.submit("find-streams", packing.find_stream, file, marks[place], start, start + SHARE_BYTES)
            for start in range(SHARE_BYTES, file.size, SHARE_BYTES)
        ]
        for place, file in files.items()
        if marks[place]
    }
    started = {}
    for place, handles in searches.items():
        if borders := list(filter(None, tasks.gather(handles))):
            started[place] = [
                tasks.submit(
                    "inflate-streams", _attempt, files[place].part(*span), scratch / f"streams-{place}-{n}"
                )
                for n, span in enumerate(pairwise([0, *borders, files[place].size]))
            ]
    joined = {}
    for place, handles in started.items():
        # A share that ends in mid-stream shows a false border or damage. One task then reads the whole file.
        if all(parts := tasks.gather(handles, "inflate streams")):
            joined[place] = replace(files[place], extents=tuple(chain(*(part.extents for part in parts))))
    return joined


def _attempt(share: File, scratch: Location) -> File | None:
    try:
        return packing.inflate(share, scratch)
    except InputError:
        return None
