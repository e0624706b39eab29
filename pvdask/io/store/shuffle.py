"""Shuffling entries from any order into blocks of rows, through files, so that memory stays bounded.

Each piece of a source is grouped by row and written as a partition. All partitions order rows the same way,
so a block reads one range of bytes from each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from pvdask._loops import regroup
from pvdask.data.block import Block
from pvdask.io.location import Location
from pvdask.io.store import ids
from pvdask.io.store.layouts import Grid, narrowed

_NARROW = np.dtype([("column", np.uint16), ("day", np.uint16), ("value", np.float32)], align=True)
_WIDE = np.dtype([("column", np.int32), ("day", np.float64), ("value", np.float64)], align=True)
_RUN_BYTES = 8


class RepeatedEntryError(Exception):
    """Its arguments are the positions of a row and of a column that meet twice."""


@dataclass(frozen=True)
class Entries:
    """A piece of a source. `rows` and `columns` are int32 positions among its distinct, ordered ids."""

    row_ids: ids.Ids
    rows: np.ndarray
    column_ids: ids.Ids
    columns: np.ndarray
    values: np.ndarray
    days: np.ndarray | None = None

    @classmethod
    def of_block(cls, block: Block, row_ids: ids.Ids) -> "Entries":
        """The block's entries, with the columns' positions as their ids."""
        rows = np.repeat(np.arange(block.n_rows, dtype=np.int32), block.row_counts)
        return cls(row_ids, rows, np.arange(block.n_columns), block.indices, block.values)


@dataclass(frozen=True)
class Partition:
    """Three files: the records, row by row; their index; and, once rows have numbers, (row, length) runs."""

    records: Location
    narrow: bool
    single_precision: bool
    has_dates: bool

    @property
    def index(self) -> Location:
        return Location(f"{self.records}-index")

    @property
    def runs(self) -> Location:
        return Location(f"{self.records}-runs")

    def read_index(self) -> tuple[ids.Ids, np.ndarray, ids.Ids]:
        """The row ids, each row's number of records, and the column ids."""
        rows, counts, columns = read_arrays(self.index)
        return rows, counts, columns


@dataclass(frozen=True)
class Route:
    """Where each block's records and runs start in a partition."""

    partition: Partition
    record_offsets: np.ndarray
    run_offsets: np.ndarray
    column_numbers: np.ndarray


def write_partition(entries: Entries, location: Location) -> Partition:
    values = narrowed(entries.values, np.float32)
    days = np.zeros(len(values), np.int32) if entries.days is None else entries.days
    single = values.dtype == np.float32
    small_days = days.dtype == np.int32 and days.min(initial=0) >= 0 and days.max(initial=0) < 2**16
    narrow = bool(single and small_days and len(entries.column_ids) <= 2**16)
    counts = regroup.count_codes(entries.rows, len(entries.row_ids))
    cursors = np.cumsum(counts, dtype=np.int32) - counts
    records = np.empty(len(values), _NARROW if narrow else _WIDE)
    regroup.group_by_row(entries.rows, entries.columns, values, days, cursors, records)
    location.write_from(_as_stream(records))
    partition = Partition(location, narrow, single, entries.days is not None)
    write_arrays([entries.row_ids, counts, entries.column_ids], partition.index)
    return partition


def write_arrays(arrays: Sequence[np.ndarray | pa.Array], location: Location) -> None:
    """Write NumPy arrays of numbers and Arrow arrays of text, of any lengths, to a scratch file."""
    batch = pa.record_batch(
        {str(place): pa.ListArray.from_arrays([0, len(one)], one) for place, one in enumerate(arrays)}
    )
    content = pa.BufferOutputStream()
    with pa.ipc.new_stream(content, batch.schema) as writer:
        writer.write(batch)
    location.write_from(pa.BufferReader(content.getvalue()))


def read_arrays(location: Location) -> list[Any]:
    lists = pa.ipc.open_stream(location.read()).read_next_batch().columns
    return [one.values if one.values.type == pa.string() else one.values.to_numpy() for one in lists]


def route(piece: Partition, all_ids: tuple[ids.Ids, ids.Ids], rows_per_block: int) -> Route:
    row_ids, column_ids = all_ids
    own_rows, row_counts, own_columns = piece.read_index()
    rows = ids.positions(own_rows, row_ids)
    run_offsets = np.searchsorted(
        rows, np.arange(0, len(row_ids) + rows_per_block, rows_per_block, dtype=np.int32)
    )
    record_offsets = np.concatenate([[0], np.cumsum(row_counts, dtype=np.int64)])[run_offsets]
    piece.runs.write_from(_as_stream(np.column_stack([rows % rows_per_block, row_counts])))
    return Route(piece, record_offsets, run_offsets, ids.positions(own_columns, column_ids))


def gather_block(
    routes: Sequence[Route], n_earlier: int, grid: Grid, number: int, duplicates: str
) -> tuple[Block, np.ndarray]:
    """A block and its days. Entries of the first `n_earlier` routes give way.

    If `duplicates` add up, none gives way, and the block is a log.
    """
    span = grid.rows(number)
    present = [
        (place < n_earlier, piece, _read_runs(piece, number))
        for place, piece in enumerate(routes)
        if piece.record_offsets[number + 1] > piece.record_offsets[number]
    ]
    counts, earlier_counts = np.zeros((2, span.stop - span.start), np.int64)
    for is_earlier, _, runs in present:
        regroup.add_runs(runs, counts)
        if is_earlier:
            regroup.add_runs(runs, earlier_counts)
    indptr = np.concatenate([[0], np.cumsum(counts)])
    day_type = np.int32 if all(piece.partition.narrow for _, piece, _ in present) else np.float64
    indices, days = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], day_type)
    values, cursors = np.empty(indptr[-1], grid.value_type), indptr[:-1].copy()
    for _, piece, runs in present:
        record = _NARROW if piece.partition.narrow else _WIDE
        content = _read_range(
            piece.partition.records, piece.record_offsets[number : number + 2] * record.itemsize
        )
        records = np.frombuffer(content, record)
        if len(records) != runs[:, 1].sum():  # Compiled loops check no bounds.
            raise OSError(f"{piece.partition.records} does not match its index")
        regroup.place_runs(records, runs, piece.column_numbers, cursors, indices, values, days)
    block = Block(indptr, indices, values, grid.n_columns)
    if regroup.rows_ascend(indptr, indices):
        return block, days
    return _sort_and_merge(block, days, earlier_counts, duplicates, span.start)


def _sort_and_merge(
    block: Block, days: np.ndarray, earlier_counts: np.ndarray, duplicates: str, first_row: int
) -> tuple[Block, np.ndarray]:
    # Transposing twice is a stable sort of each row by column, in linear time.
    places = (np.arange(len(days)), block.indices, block.indptr)
    order = scipy.sparse.csr_array(places, (block.n_rows, block.n_columns)).tocsc().tocsr().data
    rows, indices = block.entry_rows, block.indices[order]
    repeats = np.append((indices[1:] == indices[:-1]) & (rows[1:] == rows[:-1]), False)
    if duplicates == "sum" and repeats.any():
        # In time, so that the order of a source's lines changes nothing.
        pairs = np.cumsum(~repeats) - ~repeats
        order = order[np.lexsort((block.values[order], days[order], pairs))]
    if duplicates == "sum" or not repeats.any():
        return Block(block.indptr, indices, block.values[order], block.n_columns), days[order]
    kept = ~(repeats & (order - block.indptr[rows] < earlier_counts[rows]))
    order, rows, indices, repeats = order[kept], rows[kept], indices[kept], repeats[kept]
    if duplicates == "error" and repeats.any():
        raise RepeatedEntryError(first_row + int(rows[repeats][0]), int(indices[repeats][0]))
    lasts = np.flatnonzero(~repeats)
    values, days = block.values[order], days[order]
    if duplicates == "mean":
        firsts = np.concatenate([[0], lasts[:-1] + 1])
        values, days = (
            np.add.reduceat(values, firsts) / (lasts - firsts + 1),
            np.maximum.reduceat(days, firsts),
        )
    else:
        values, days = values[lasts], days[lasts]
    indptr = np.searchsorted(rows[lasts], np.arange(block.n_rows + 1))
    return Block(indptr, indices[lasts], values, block.n_columns), days


def _read_runs(piece: Route, number: int) -> np.ndarray:
    content = _read_range(piece.partition.runs, piece.run_offsets[number : number + 2] * _RUN_BYTES)
    return np.frombuffer(content, np.int32).reshape(-1, 2)


def _read_range(location: Location, bounds: np.ndarray) -> bytes:
    start, stop = map(int, bounds)
    content = location.read(start, stop)
    if len(content) != stop - start:
        raise OSError(f"{location} was cut short")
    return content


def _as_stream(array: np.ndarray) -> Any:
    return pa.BufferReader(pa.py_buffer(array.reshape(-1).view(np.uint8)))
