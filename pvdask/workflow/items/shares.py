"""Ratings that are set aside, chosen by a hash of the user's and the item's ids and never by their values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.model_selection.splitters import hash_ids
from pvdask.recommender.fitting import RatedPairs

_GATE = 0.05
# Each share, and the number of ratings at which it stops growing.
_HOLDOUT, _VALIDATION = (0.1, 1_000_000), (0.05, 200_000)

_Choice = Callable[[Block, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Splitter:
    """Each method returns the pairs that it takes, and the table that is left."""

    users: np.ndarray
    items: np.ndarray
    n_ratings: int

    def gate(self, table: Table) -> tuple[RatedPairs, Table]:
        """Neither a seed nor more data moves a pair into it or out."""
        return self._split(table, "gate", partial(_below, share=_GATE))

    def holdout(self, table: Table, seed: int) -> tuple[RatedPairs, Table]:
        return self._split(table, f"holdout {seed}", partial(_of_each_user, share=self._share(*_HOLDOUT)))

    def validation(self, table: Table, seed: int) -> tuple[RatedPairs, Table]:
        choose = partial(_below_but_one, share=self._share(*_VALIDATION))
        return self._split(table, f"validation {seed}", choose)

    def _share(self, share: float, most: int) -> float:
        return min(share, most / max(self.n_ratings, 1))

    def _split(self, table: Table, salt: str, choose: _Choice) -> tuple[RatedPairs, Table]:
        users, items = (
            table.split(hash_ids(self.users, f"users {salt}")),
            hash_ids(self.items, f"items {salt}"),
        )

        def side(taken: bool) -> Table:
            steps = (partial(_keep, users=own, items=items, choose=choose, taken=taken) for own in users)
            parts = (
                replace(part, steps=(*part.steps, step))
                for part, step in zip(table.parts, steps, strict=True)
            )
            return Table(tuple(parts), table.columns)

        block = side(True).collect()
        pairs = RatedPairs(block.entry_rows, block.indices.astype(np.int64), block.values.astype(float))
        return pairs, side(False).persist()


def _keep(block: Block, users: np.ndarray, items: np.ndarray, choose: _Choice, taken: bool) -> Block:
    mixed = np.repeat(users, block.row_counts) ^ items[block.indices]
    # Two rounds of multiplying and folding, so that two users' orders of the items are unrelated.
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed *= np.uint64(multiplier)
        mixed ^= mixed >> np.uint64(29)
    return block.keep(choose(block, (mixed >> np.uint64(11)) / 2.0**53) == taken)


def _below(block: Block, draws: np.ndarray, share: float) -> np.ndarray:
    return draws < share


def _below_but_one(block: Block, draws: np.ndarray, share: float) -> np.ndarray:
    """A user's first rating stays, so that no one is left with none."""
    chosen = draws < share
    chosen[block.indptr[:-1][block.row_counts > 0]] = False
    return chosen


def _of_each_user(block: Block, draws: np.ndarray, share: float) -> np.ndarray:
    """At least one rating of everyone who has two."""
    counts, rows = block.row_counts, block.entry_rows
    quotas = np.where(counts > 1, np.maximum(np.round(share * counts), 1), 0)
    chosen = np.empty(len(draws), bool)
    chosen[np.argsort(rows + draws / 2, kind="stable")] = (
        np.arange(len(draws)) - block.indptr[rows] < quotas[rows]
    )
    return chosen
