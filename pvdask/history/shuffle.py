"""Bringing each subject's rows to one task, and what that task derives back to the rows' blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from dask.sizeof import sizeof

from pvdask.data.block import Block
from pvdask.data.table import Columns, Table
from pvdask.exceptions import InputError
from pvdask.history.subjects import NOBODY
from pvdask.parallel import tasks

# A partition has about this many cells, and a task reads at most this many partitions.
_CELLS, _FAN_IN = 2**21, 8


@dataclass(frozen=True, eq=False)
class Timed:
    """Some rows in a task, each with its subject's key, its time and its position in its table."""

    keys: np.ndarray
    times: np.ndarray
    numbers: np.ndarray
    block: Block

    @classmethod
    def stack(cls, parts: Sequence["Timed"]) -> "Timed":
        by_row = zip(*((part.keys, part.times, part.numbers) for part in parts), strict=True)
        keys, times, numbers = map(np.concatenate, by_row)
        return cls(keys, times, numbers, Block.stack([part.block for part in parts]))

    def take(self, rows: np.ndarray) -> "Timed":
        return Timed(self.keys[rows], self.times[rows], self.numbers[rows], self.block.take(rows))


sizeof.register(Timed, lambda rows: rows.block.nbytes + 24 * len(rows.keys))

# From a block: its rows' times, and their entries that are to be summarised.
Read = Callable[[Block], tuple[np.ndarray, Block]]


def timed(table: Table, keys: list[tasks.Handle], read: Read, called: str) -> list[tasks.Handle]:
    """For each block, those of its rows that have a subject. Errors say that the times are `called` so."""
    each = [list(pair) for pair in zip(keys, table.offsets.tolist(), strict=False)]
    blocks = table.submit("read-times", _timed, tasks.broadcast(read), each=each)
    found = tasks.run_each("check-times", _untimed, zip(blocks))
    if count := sum(gaps for gaps, _ in found):
        first = next(first for gaps, first in found if gaps)
        raise InputError(
            f"{called} is missing in {count:,} rows, first in row {first}, so it is not known what came "
            "before what. Give those rows a time, or leave them out."
        )
    return blocks


def n_partitions(cells: int) -> int:
    """It follows from the shape alone, and is a power of the number that each round of `_exchange` joins."""
    fan_in, rounds = _rounds(-(-cells // _CELLS))
    return int(fan_in**rounds)


def by_subject(blocks: list[tasks.Handle], count: int) -> list[tasks.Handle]:
    """`count` partitions, in which each subject's rows are together."""
    nothing = tasks.submit("join-rows", Timed.take, blocks[0], np.empty(0, int))
    runs = np.array_split(np.arange(len(blocks)), count)
    calls = [([nothing, *(blocks[place] for place in run)],) for run in runs]
    return _exchange(tasks.submit_each("join-rows", Timed.stack, calls), partial(_by_key, count))


def beside(table: Table, partitions: list[tasks.Handle], columns: Columns) -> Table:
    """The table with the partitions' columns after its own. Rows that they lack have gaps there."""
    homes = np.arange(len(table.parts)) * len(partitions) // len(table.parts)
    partitions = _exchange(partitions, partial(_by_number, table.offsets, homes))
    each = [[partitions[home], start] for home, start in zip(homes, table.offsets.tolist(), strict=False)]
    blocks = table.submit("add-summaries", _beside, each=each)
    # A few rows stay in this process, where they can be scored at once.
    blocks = tasks.gather(blocks) if tasks.is_in_place() else blocks
    return table.with_blocks(blocks, columns)


def _rounds(count: int) -> tuple[int, int]:
    rounds = next(rounds for rounds in range(64) if _FAN_IN**rounds >= count)
    return next(fan_in for fan_in in range(1, _FAN_IN + 1) if fan_in**rounds >= count), rounds


def _exchange(partitions: list[tasks.Handle], homes: Callable[[Timed], np.ndarray]) -> list[tasks.Handle]:
    """Move each row to its home. A round settles one digit of that number, so tasks are few and small."""
    (fan_in, rounds), shared = _rounds(len(partitions)), tasks.broadcast(homes)
    for unit in (fan_in**digit for digit in range(rounds)):
        calls = []
        for place in range(len(partitions)):
            digit = place // unit % fan_in
            calls.append((partitions[place - digit * unit :: unit][:fan_in], shared, unit, digit))
        partitions = tasks.submit_each("exchange-rows", _collect, calls)
    return partitions


def _collect(parts: list[Timed], homes: Callable[[Timed], np.ndarray], unit: int, digit: int) -> Timed:
    chosen = (np.flatnonzero(homes(part) // unit % len(parts) == digit) for part in parts)
    return Timed.stack(list(map(Timed.take, parts, chosen)))


def _by_key(count: int, rows: Timed) -> np.ndarray:
    return (rows.keys % np.uint64(count)).astype(int)


def _by_number(offsets: np.ndarray, homes: np.ndarray, rows: Timed) -> np.ndarray:
    return homes[np.searchsorted(offsets, rows.numbers, "right") - 1]


def _timed(block: Block, place: tuple[np.ndarray, int], read: Read) -> Timed:
    (keys, start), (times, entries) = place, read(block)
    return Timed(keys, times, start + np.arange(block.n_rows), entries).take(np.flatnonzero(keys != NOBODY))


def _untimed(rows: Timed) -> tuple[int, int]:
    numbers = rows.numbers[np.isnan(rows.times)]
    return len(numbers), int(numbers[0]) if len(numbers) else 0


def _beside(block: Block, place: tuple[Timed, int]) -> Block:
    rows, start = place
    inside = np.flatnonzero((start <= rows.numbers) & (rows.numbers < start + block.n_rows))
    rows, counts = rows.take(inside[np.argsort(rows.numbers[inside])]), np.zeros(block.n_rows + 1, np.int64)
    counts[rows.numbers - start + 1] = rows.block.row_counts
    return block.beside(Block(np.cumsum(counts), rows.block.indices, rows.block.values, rows.block.n_columns))
