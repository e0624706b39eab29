"""Which rows, or which entries, are held out. A hash of their ids decides, so they stay put as data grows."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from pvdask.data.block import Block
from pvdask.data.dataset import Dataset
from pvdask.data.table import Table

N_FOLDS = 5
_GATE_ONE_IN = 10
# Folds are added until this many rows have been held out.
_ENOUGH_HELD_OUT = 900


def hash_ids(ids: np.ndarray, salt: str) -> np.ndarray:
    key = hashlib.sha256(salt.encode()).hexdigest()[:16]
    return pd.util.hash_array(np.asarray(ids, dtype=object), hash_key=key, categorize=False)


@dataclass(frozen=True)
class RowSplitter:
    """Its methods give boolean arrays over the rows."""

    seed: int

    def gate(self, data: Dataset) -> np.ndarray:
        """The rows on which a registry's versions are compared. No seed moves them."""
        return hash_ids(data.ids, "gate") % _GATE_ONE_IN == 0

    def sample(self, data: Dataset, count: int) -> np.ndarray:
        sampled = np.zeros(len(data), bool)
        sampled[np.argsort(hash_ids(data.ids, f"sample {self.seed}"), kind="stable")[:count]] = True
        return sampled

    def folds(self, data: Dataset) -> list[np.ndarray]:
        """For each fold, which rows it holds out. Every fold leaves some to train on."""
        numbers = hash_ids(data.ids, f"folds {self.seed}") % N_FOLDS
        folds: list[np.ndarray] = []
        for number in range(N_FOLDS):
            held = numbers == number
            if 0 < held.sum() < len(data) and sum(fold.sum() for fold in folds) < _ENOUGH_HELD_OUT:
                folds.append(held)
        return folds


def draw_rows(n_rows: int, count: int, seed: int) -> np.ndarray:
    """A boolean array that is true at `count` rows. With one seed, fewer are a subset of more."""
    return np.random.default_rng(seed).permutation(n_rows) < count


_GATE = 0.05
# Each share, and the number of ratings at which it stops growing.
_HOLDOUT, _VALIDATION = (0.1, 1_000_000), (0.05, 200_000)

_Choice = Callable[[Block, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class EntrySplitter:
    """Each method returns the entries that it takes, and the table that is left."""

    users: np.ndarray
    items: np.ndarray
    n_ratings: int

    def gate(self, table: Table) -> tuple[Block, Table]:
        """Neither a seed nor more data moves a pair into it or out."""
        return self._split(table, "gate", partial(_below, share=_GATE))

    def holdout(self, table: Table, seed: int) -> tuple[Block, Table]:
        return self._split(table, f"holdout {seed}", partial(_of_each_user, share=self._share(*_HOLDOUT)))

    def validation(self, table: Table, seed: int) -> tuple[Block, Table]:
        choose = partial(_below_but_one, share=self._share(*_VALIDATION))
        return self._split(table, f"validation {seed}", choose)

    def _share(self, share: float, most: int) -> float:
        return min(share, most / max(self.n_ratings, 1))

    def _split(self, table: Table, salt: str, choose: _Choice) -> tuple[Block, Table]:
        users, items = (
            table.split(hash_ids(self.users, f"users {salt}")),
            hash_ids(self.items, f"items {salt}"),
        )

        def side(taken: bool) -> Table:
            steps = (partial(_keep, users=own, items=items, choose=choose, taken=taken) for own in users)
            return table.then_each(steps)

        return side(True).collect(), side(False).persist()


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
