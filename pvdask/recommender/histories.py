"""Some users' events, all in this process."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.data.log import are_first, merged_with_days
from pvdask.data.table import Columns, Table
from pvdask.recommender.events import Events, IdLoaders, last_credible

_SECONDS = 86_400


@dataclass(frozen=True, eq=False)
class Histories:
    users: np.ndarray
    # It may be a log.
    block: Block
    # For each entry.
    days: np.ndarray | None = None

    @classmethod
    def of_entries(
        cls,
        users: np.ndarray,
        n_items: int,
        rows: np.ndarray,
        items: np.ndarray,
        values: np.ndarray,
        days: Any,
    ) -> "Histories":
        """A log, in which a pair's entries keep their order."""
        order = np.argsort(rows * n_items + items, kind="stable")
        indptr = np.searchsorted(rows[order], np.arange(len(users) + 1))
        block = Block(indptr, items[order].astype(np.int32), values[order].astype(np.float32), n_items)
        return cls(users, block, None if days is None else days[order])

    @classmethod
    def empty(cls, users: np.ndarray, n_items: int) -> "Histories":
        return cls(users, Block.empty(len(users), n_items))

    def take(self, rows: np.ndarray) -> "Histories":
        dates = None if self.days is None else self.dates.take(rows).values
        return Histories(self.users[rows], self.block.take(rows), dates)

    def spread(self, rows: np.ndarray, users: np.ndarray) -> "Histories":
        """For each of these users, one of the rows here, or nothing where that is negative."""
        found = self.take(rows[rows >= 0])
        indptr = found.block.indptr[np.append(0, np.cumsum(rows >= 0))]
        return Histories(users, replace(found.block, indptr=indptr), found.days)

    def keep(self, entries: np.ndarray) -> "Histories":
        return Histories(
            self.users, self.block.keep(entries), None if self.days is None else self.days[entries]
        )

    def merged(self) -> "Histories":
        """With each pair's total."""
        return Histories(self.users, *merged_with_days(self.block, self.days))

    def last_of_each(self) -> "Histories":
        """With each pair's last entry."""
        return self.keep(np.roll(are_first(self.block), -1))

    def followed_by(self, more: "Histories", today: float | None) -> "Histories":
        """Of the same users. Given `today` it is a log, and otherwise a pair's entry in `more` counts alone.

        Events with no date are the latest. One that is here already, at the same time, counts once.
        """
        days, rows = None, more.block.entry_rows
        if self.days is not None or more.days is not None:
            own = np.zeros(len(self.block.values)) if self.days is None else self.days
            now = np.full(len(self.users), today or 0.0)
            np.maximum.at(now, self.block.entry_rows, own + (today is None))
            theirs = now[rows] if more.days is None else np.where(more.days != 0, more.days, now[rows])
            if today is not None and self.days is not None and more.days is not None:
                is_new = ~np.isin(more._moments, self._moments) | (more.days == 0)  # noqa: SLF001
                more, theirs = more.keep(is_new), theirs[is_new]
            days = np.append(own, theirs)
        parts = [(one.entry_rows, one.indices, one.values) for one in (self.block, more.block)]
        entries = map(np.concatenate, zip(*parts, strict=True))
        both = self.of_entries(self.users, self.block.n_columns, *entries, days=days)  # type: ignore[misc]
        return both.last_of_each() if today is None else both

    @property
    def _moments(self) -> np.ndarray:
        """Each entry's pair, its second and whether it is a refund, as one number that can be sorted."""
        pairs = self.block.entry_rows * self.block.n_columns + self.block.indices
        return pairs + 1j * (
            np.rint(self.dates.values.astype(float) * _SECONDS) + (self.block.values <= 0) / 2
        )

    def last_day(self, known: float) -> float:
        return known if self.days is None else last_credible(self.days[self.days != 0], known)

    @property
    def dates(self) -> Block:
        assert self.days is not None
        return replace(self.block, values=self.days)

    def events(self, items: tuple[str, ...], is_implicit: bool = False, is_log: bool = False) -> Events:
        columns = Columns(len(items), items, ratings=True)
        table = Table.of_block(self.block, columns)
        dates = None if self.days is None else Table.of_block(self.dates, columns)
        return Events(table, id_loaders(table, self.users), dates, is_implicit, is_log)


def id_loaders(table: Table, users: np.ndarray) -> IdLoaders:
    return [partial(pa.array, block_users, pa.string()) for block_users in table.split(users)]
