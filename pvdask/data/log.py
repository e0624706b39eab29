"""Logs: blocks in which a row may have a column several times, side by side, with an entry for each event."""

from dataclasses import replace

import numpy as np

from pvdask._loops.regroup import rows_ascend
from pvdask.data.block import Block

_MOST_EVENTS = 100


def has_repeats(log: Block) -> bool:
    return not rows_ascend(log.indptr, log.indices)


def are_first(log: Block) -> np.ndarray:
    """For each entry, whether it is the first of its row and column."""
    firsts = np.diff(log.indices, prepend=-1) != 0
    firsts[log.indptr[:-1][log.row_counts > 0]] = True
    return firsts


def ordinals(log: Block) -> np.ndarray:
    """For each entry, how many of the same row and column come before it."""
    places = np.arange(len(log.indices))
    return places - np.maximum.accumulate(places * are_first(log))


def merged(log: Block, combine: np.ufunc = np.add) -> Block:
    """With one entry for each pair of a row and a column."""
    if not has_repeats(log):
        return log
    firsts = are_first(log)
    return replace(log.keep(firsts), values=combine.reduceat(log.values, np.flatnonzero(firsts)))


def latest(dates: Block) -> Block:
    return merged(dates, np.maximum)


def merged_with_days(log: Block, days: np.ndarray | None) -> tuple[Block, np.ndarray | None]:
    """Each pair's total, and its latest day."""
    return merged(log), None if days is None else latest(replace(log, values=days)).values


def as_log(counts: Block) -> Block:
    """Each count as so many entries, with the same total."""
    times = counts.values.round().clip(1, _MOST_EVENTS).astype(np.int64)
    indptr = np.append(0, np.cumsum(times))[counts.indptr]
    values = (counts.values / times).astype(counts.values.dtype)
    return Block(indptr, counts.indices.repeat(times), values.repeat(times), counts.n_columns)
