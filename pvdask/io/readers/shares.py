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
    whole = {
        place: (joined.get(place, file), scratch / f"unpacked-{place}", options, choose)
        for place, file in enumerate(files)
        if place not in members
    }
    handles = dict(
        zip(whole, zip(tasks.submit_each("unpack-files", packing.unpack, whole.values())), strict=True)
    )
    for place, found in members.items():
        calls = [
            (files[place], share, scratch / f"members-{place}-{number}", options, choose)
            for number, share in enumerate(_shares(found))
        ]
        handles[place] = tuple(tasks.submit_each("unpack-files", packing.unpack_members, calls))
    in_order = [handle for place in range(len(files)) for handle in handles[place]]
    return list(chain(*tasks.gather(in_order, "unpack files")))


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
    searches, started = {}, {}
    for place in filter(marks.get, files):
        starts = range(SHARE_BYTES, files[place].size, SHARE_BYTES)
        ranges = [(files[place], marks[place], start, start + SHARE_BYTES) for start in starts]
        searches[place] = tasks.submit_each("find-streams", packing.find_stream, ranges)
    for place, handles in searches.items():
        if borders := list(filter(None, tasks.gather(handles))):
            spans = enumerate(pairwise([0, *borders, files[place].size]))
            calls = [(files[place].part(*span), scratch / f"streams-{place}-{n}") for n, span in spans]
            started[place] = tasks.submit_each("inflate-streams", _attempt, calls)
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
