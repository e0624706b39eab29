"""Which ratings or events are held out. A hash of their ids decides, so they stay put as data grows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.data.labelled import hash_ids
from pvdask.data.log import has_repeats, ordinals
from pvdask.data.table import Table
from pvdask.parallel import tasks

# Each share, and the number of ratings at which it stops growing.
_GATE, _HOLDOUT, _VALIDATION = (0.05, 200_000), (0.1, 1_000_000), (0.05, 200_000)

# Lists are tuned on this share of the events of at most this many users.
_LIST_SHARE, TUNED_USERS = 0.15, 8192
# With times, a gate's pairs count only if they are in this share of their user's latest.
_LATEST = 0.2

_Choice = Callable[[Block, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class EntrySplitter:
    """Each method returns a table of the entries that it takes, and one of those left. Workers hold both."""

    # For each block, a function that loads its rows' ids.
    users: Sequence[Callable[[], pa.Array]]
    items: np.ndarray
    n_ratings: int
    # For each block, a function that loads its entries' days. With them, users' latest entries are held out.
    dates: Sequence[Callable[[], Block] | None] | None = None

    def gate(self, table: Table) -> tuple[Table, Table]:
        """Neither a seed nor more data moves a pair into it or out. Of a large gate, a sample is returned."""
        sample, whole = (partial(_below, share=share) for share in (self._share(*_GATE), _GATE[0]))
        return self._split(table, "gate", sample, whole)

    def holdout(self, table: Table, seed: int) -> tuple[Table, Table]:
        choose = partial(_of_each_user, share=self._share(*_HOLDOUT))
        return self._split(table, f"holdout {seed}", choose, choose, by_time=True)

    def list_validation(self, table: Table, seed: int) -> tuple[Table, Table]:
        choose = partial(_of_each_user, share=_LIST_SHARE, stride=-(-table.n_rows // TUNED_USERS))
        return self._split(table, f"lists {seed}", choose, choose, by_time=True)

    def latest(self, gate: Table) -> Table:
        """Those of a gate's pairs that are recent for their user, or all if there are no times."""
        if self.dates is None:
            return gate
        blocks = gate.submit("split-ratings", _recent, each=self.dates)
        return gate.with_blocks(blocks)

    def validation(self, table: Table, seed: int) -> tuple[Table, Table]:
        choose = partial(_below_but_one, share=self._share(*_VALIDATION))
        return self._split(table, f"validation {seed}", choose, choose)

    def _share(self, share: float, most: int) -> float:
        return min(share, most / max(self.n_ratings, 1))

    def _split(
        self, table: Table, salt: str, take: _Choice, hide: _Choice, by_time: bool = False
    ) -> tuple[Table, Table]:
        table, items = table.persist(), tasks.broadcast(hash_ids(self.items, f"items {salt}"))
        users = tasks.submit_each("hash-ids", _hash_users, ((load, f"users {salt}") for load in self.users))
        dates = self.dates if by_time and self.dates else [None] * len(users)

        def side(choose: _Choice, taken: bool) -> Table:
            calls = (
                (*by_block, items, choose, taken)
                for by_block in zip(table.handles(), users, dates, strict=True)
            )
            blocks = tasks.submit_each("split-ratings", _keep, calls)
            return table.with_blocks(blocks)

        return side(take, True), side(hide, False)


def _hash_users(load: Callable[[], pa.Array], salt: str) -> np.ndarray:
    return hash_ids(load().to_numpy(zero_copy_only=False), salt)


def _keep(
    block: Block,
    users: np.ndarray,
    dates: Callable[[], Block] | None,
    items: np.ndarray,
    choose: _Choice,
    taken: bool,
) -> Block:
    mixed = np.repeat(users, block.row_counts) ^ items[block.indices]
    if has_repeats(block):
        mixed += ordinals(block).astype(np.uint64)
    # Two rounds of multiplying and folding, so that two users' orders of the items are unrelated.
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed *= np.uint64(multiplier)
        mixed ^= mixed >> np.uint64(29)
    draws = (mixed >> np.uint64(11)) / 2.0**53
    if dates is not None:  # The latest come first, and the draws break ties.
        later = later_events(block, dates().values_at(block.entry_rows, block.indices))
        draws = (later + draws / 2) / np.repeat(block.row_counts, block.row_counts)
    return block.keep(choose(block, draws) == taken)


def later_events(block: Block, days: np.ndarray) -> np.ndarray:
    """For each entry, how many of its row's are later. Those at the same time count half."""
    rows = block.entry_rows
    order = np.lexsort((-days, rows))
    is_first = np.ones(len(order), bool)
    is_first[1:] = (days[order[1:]] != days[order[:-1]]) | (rows[1:] != rows[:-1])
    borders = np.append(np.flatnonzero(is_first), len(order))
    later = np.empty(len(order))
    later[order] = np.repeat((borders[:-1] + borders[1:] - 1) / 2, np.diff(borders)) - block.indptr[rows]
    return later


def _recent(block: Block, load: Callable[[], Block]) -> Block:
    dates = load()
    shares = later_events(dates, dates.values) / np.repeat(dates.row_counts, dates.row_counts)
    return block.keep(replace(dates, values=shares).values_at(block.entry_rows, block.indices) < _LATEST)


def _below(block: Block, draws: np.ndarray, share: float) -> np.ndarray:
    return draws < share


def _below_but_one(block: Block, draws: np.ndarray, share: float) -> np.ndarray:
    """A user's first rating stays, so that no one is left with none."""
    chosen = draws < share
    chosen[block.indptr[:-1][block.row_counts > 0]] = False
    return chosen


def _of_each_user(block: Block, draws: np.ndarray, share: float, stride: int = 1) -> np.ndarray:
    """At least one rating of everyone who has two, or of every `stride`-th such user."""
    counts, rows = block.row_counts, block.entry_rows
    quotas = np.where(
        (counts > 1) & (np.arange(len(counts)) % stride == 0), np.maximum(np.round(share * counts), 1), 0
    )
    chosen = np.empty(len(draws), bool)
    chosen[np.argsort(rows + draws / 2, kind="stable")] = (
        np.arange(len(draws)) - block.indptr[rows] < quotas[rows]
    )
    return chosen
