"""Which events are held out: some of each user's or, of a dated log, all those of its latest period."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pvdask.data.block import Block
from pvdask.data.log import merged
from pvdask.data.table import Table
from pvdask.model_selection.entries import TUNED_USERS, EntrySplitter
from pvdask.model_selection.folds import periods
from pvdask.recommender.events import Dates, Events, days_of

# The gate, and any other part, is the latest of this many periods with equally many events.
_GATE_PERIODS, _PERIODS = 20, 10
LATEST_PERIOD = "period"


@dataclass(frozen=True, eq=False)
class EventSplitter:
    """Its methods return a table of the pairs that they take, and the events that are left."""

    entries: EntrySplitter
    # What is held out: "random", each user's "latest", or the LATEST_PERIOD.
    kind: str

    @classmethod
    def of(cls, events: Events, n_events: int, by_time: bool) -> "EventSplitter":
        """What is due depends on the day, so all the users of a log are cut at the same one."""
        dates = events.date_loaders if by_time and not events.is_log else None
        entries = EntrySplitter(events.ids, np.array(events.table.columns.names, object), n_events, dates)
        is_in_periods = events.is_log and events.dates is not None
        return cls(entries, LATEST_PERIOD if is_in_periods else "latest" if dates else "random")

    def gate(self, events: Events) -> tuple[Table, Events]:
        if self.kind == LATEST_PERIOD:
            return _latest_period(events, _GATE_PERIODS)
        return _of_tables(events, *self.entries.gate(events.table))

    def holdout(self, events: Events, seed: int) -> tuple[Table, Events]:
        if self.kind == LATEST_PERIOD:
            return _latest_period(events, _PERIODS)
        return _of_tables(events, *self.entries.holdout(events.table, seed))

    def list_validation(self, events: Events, seed: int) -> tuple[Table, Events]:
        if self.kind == LATEST_PERIOD:
            return _latest_period(events, _PERIODS, -(-events.table.n_rows // TUNED_USERS))
        return _of_tables(events, *self.entries.list_validation(events.table, seed))


def as_splittable(log: Events) -> Events:
    """Without its dates, unless the gate, the holdout and the validation can each have a period."""
    has_periods = len(log.some_days) and len(periods(log.some_days, _GATE_PERIODS)) >= 3
    return log if has_periods else replace(log, dates=None)


def _of_tables(events: Events, taken: Table, left: Table) -> tuple[Table, Events]:
    return taken.then(merged).persist() if events.is_log else taken, replace(events, table=left)


def _latest_period(events: Events, count: int, stride: int = 1) -> tuple[Table, Events]:
    """Only every `stride`-th user's pairs are taken, but everyone's are hidden."""
    assert events.dates is not None
    days, table = events.some_days, events.table.persist()
    cut = float(days[~periods(days, count)[0]].max(initial=days.min()))

    def side(function: Callable[..., Block], *arguments: float) -> Table:
        blocks = table.submit("split-ratings", function, *arguments, each=events.date_loaders)
        return table.with_blocks(blocks)

    dates = events.dates.then(partial(_until, cut=cut))
    return side(_later, cut, stride), replace(events, table=side(_earlier, cut), dates=dates)


def _later(log: Block, dates: Dates, cut: float, stride: int) -> Block:
    return merged(log.keep((np.asarray(days_of(log, dates)) > cut) & (log.entry_rows % stride == 0)))


def _earlier(log: Block, dates: Dates, cut: float) -> Block:
    return log.keep(np.asarray(days_of(log, dates)) <= cut)


def _until(dates: Block, cut: float) -> Block:
    return dates.keep(dates.values <= cut)
