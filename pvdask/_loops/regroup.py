"""Bringing entries that come in any order into rows.

A record is an element of a structured array with the fields `column`, `day` and `value`.
"""

import numpy as np

from pvdask._loops.jit import jit
from pvdask._loops.swar import prefetch

_AHEAD = 24


def number_small_ids(ids: np.ndarray, largest: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in order, and each id's place among them. Ids lie between 0 and `largest`."""
    present = np.zeros(largest + 1, bool)
    _mark(ids, present)
    distinct = np.flatnonzero(present)
    places, codes = np.empty(largest + 1, np.int32), np.empty(len(ids), np.int32)
    places[distinct] = np.arange(len(distinct), dtype=np.int32)
    _look_up(ids, places, codes)
    return distinct, codes


def match_sorted(ids: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Where each id would go in `among`. Both ascend."""
    places = np.empty(len(ids), np.int32)
    _walk(ids, among, int(np.searchsorted(among, ids[0])) if len(ids) else 0, places)
    return places


def count_codes(codes: np.ndarray, n_codes: int) -> np.ndarray:
    counts = np.zeros(n_codes, np.int32)
    _count(codes, counts)
    return counts


@jit
def _mark(ids: np.ndarray, present: np.ndarray) -> None:
    for entry in range(len(ids)):
        present[np.uint64(ids[entry])] = True


@jit
def _look_up(ids: np.ndarray, places: np.ndarray, codes: np.ndarray) -> None:
    for entry in range(len(ids)):
        if entry + _AHEAD < len(ids):
            prefetch(places, ids[entry + _AHEAD])
        codes[entry] = places[np.uint64(ids[entry])]


@jit
def _walk(ids: np.ndarray, among: np.ndarray, place: int, places: np.ndarray) -> None:
    for entry in range(len(ids)):
        while place < len(among) and among[place] < ids[entry]:
            place += 1
        places[entry] = place


@jit
def _count(codes: np.ndarray, counts: np.ndarray) -> None:
    for entry in range(len(codes)):
        counts[np.uint32(codes[entry])] += 1


@jit
def group_by_row(
    rows: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    days: np.ndarray,
    cursors: np.ndarray,
    records: np.ndarray,
) -> None:
    """Write each entry at its row's cursor, and advance that. A row's entries keep their order."""
    for entry in range(len(rows)):
        if entry + 2 * _AHEAD < len(rows):
            prefetch(cursors, rows[entry + 2 * _AHEAD])
            prefetch(records, cursors[np.uint32(rows[entry + _AHEAD])])
        row = np.uint32(rows[entry])
        record = records[np.uint32(cursors[row])]
        cursors[row] += 1
        record["column"] = columns[entry]
        record["day"] = days[entry]
        record["value"] = values[entry]


@jit
def add_runs(runs: np.ndarray, counts: np.ndarray) -> None:
    for run in range(len(runs)):
        counts[runs[run, 0]] += runs[run, 1]


@jit
def place_runs(
    records: np.ndarray,
    runs: np.ndarray,
    numbers: np.ndarray,
    cursors: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    days: np.ndarray,
) -> None:
    """Add runs of records, each a (row, length), to their rows, with column j moved to numbers[j]."""
    source = np.uint64(0)
    for run in range(len(runs)):
        if run + _AHEAD < len(runs):
            ahead = cursors[runs[run + _AHEAD, 0]]
            prefetch(indices, ahead)
            prefetch(values, ahead)
            prefetch(days, ahead)
        row, length = runs[run, 0], np.uint64(runs[run, 1])
        target = np.uint64(cursors[row])
        for step in range(length):
            record = records[source + step]
            indices[target + step] = numbers[np.uint32(record["column"])]
            values[target + step] = record["value"]
            days[target + step] = record["day"]
        cursors[row] += runs[run, 1]
        source += length


@jit
def rows_ascend(indptr: np.ndarray, indices: np.ndarray) -> bool:
    """Whether every row's columns are in order, with none repeated."""
    faults = 0
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row] + 1), np.uint64(indptr[row + 1])):
            faults += indices[entry] <= indices[entry - np.uint64(1)]
    return faults == 0


@jit
def find_entries(
    indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Where each (row, column) is stored, or -1."""
    found = np.full(len(rows), -1, np.int64)
    for pair in range(len(rows)):
        start, stop = indptr[rows[pair]], indptr[rows[pair] + 1]
        entry = start + np.searchsorted(indices[start:stop], columns[pair])
        if entry < stop and indices[entry] == columns[pair]:
            found[pair] = entry
    return found
