"""Users whose events are on record: in a `Recommender`, or in the store beside a run's model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.io.location import Location
from pvdask.io.store.files import read_if_there
from pvdask.io.store.manifest import MANIFEST, Manifest
from pvdask.io.store.store import Store
from pvdask.recommender.attributes import Attributes
from pvdask.recommender.catalogue import Catalogue
from pvdask.recommender.events import Dates, Events, days_of
from pvdask.recommender.histories import Histories
from pvdask.recommender.model import FittedItems


@dataclass(frozen=True, eq=False)
class KnownUsers:
    """Their events have the model's items as columns, and are loaded a block at a time."""

    ids: Catalogue
    # Each block's first row, and a function that gives its histories.
    offsets: np.ndarray
    blocks: Sequence[Callable[[], Histories]]
    n_items: int
    attributes: Attributes | None = None
    # For a model with repeats. A store may have later events than the model has learnt.
    last_day: float = 0.0

    @classmethod
    def of_histories(cls, everyone: Histories, attributes: Attributes | None = None) -> "KnownUsers":
        ids, offsets = Catalogue(tuple(everyone.users.tolist()), ()), np.zeros(1, int)
        return cls(ids, offsets, [partial(_same, everyone)], everyone.block.n_columns, attributes)

    @classmethod
    def of_store(cls, model: FittedItems, store: Store) -> "KnownUsers":
        events = model.aligned(Events.of_store(store))
        blocks = [
            partial(_load, *both) for both in zip(events.table.loaders(), events.date_loaders, strict=True)
        ]
        attributes = Attributes.of_stored(store.users()) if model.user_ridge else None
        ids = Catalogue(tuple(store.row_ids()), ())
        return cls(
            ids,
            events.table.offsets[:-1],
            blocks,
            len(model.items),
            attributes,
            events.last_day() if model.repeats else 0.0,
        )

    def histories(self, users: np.ndarray) -> Histories:
        """An unknown user has no events."""
        return self._source(self.ids.places(users))(users)

    def before(self, model: FittedItems, events: Events) -> Events:
        """These `aligned` events, each user's after those on record. Workers join them, block by block."""
        today, loaders = model.today, []
        for load_ids, load, dates in zip(
            events.ids, events.table.loaders(), events.date_loaders, strict=True
        ):
            source = self._source(self.ids.places(load_ids().to_pylist()))
            loaders.append(partial(_joined, source, load_ids, partial(_load, load, dates), today))

        table, days = (
            events.table.with_blocks(partial(load, field) for load in loaders) for field in ("block", "dates")
        )
        return replace(events, table=table, dates=days)

    def _source(self, rows: np.ndarray) -> Callable[[np.ndarray], Histories]:
        """It holds only the blocks that these rows need, and so can go into a task."""
        numbers = np.searchsorted(self.offsets, rows, "right") - 1
        needed = {n: self.blocks[n] for n in np.unique(numbers[rows >= 0]).tolist()}
        return partial(_gathered, needed, numbers, rows - self.offsets[numbers], self.n_items)


class StoredUsers:
    """A store is read as it is now: new events count, and erased ones do not."""

    def __init__(self, model: FittedItems, location: Location, held_blocks: int = 8) -> None:
        """Workers can be sent the users only if no blocks are held."""
        self._model, self._location, self._held_blocks = model, location, held_blocks
        self._opened: tuple[bytes, KnownUsers | None] | None = None

    def __call__(self) -> KnownUsers | None:
        if (text := read_if_there(self._location / MANIFEST)) is None:
            return None
        if (opened := self._opened) is None or opened[0] != text:
            store = Store(self._location, Manifest.from_bytes(text, self._location))
            opened = self._opened = text, self._cached(store) if store.manifest.ratings else None
        return opened[1]

    def _cached(self, store: Store) -> KnownUsers:
        known = KnownUsers.of_store(self._model, store)
        if not self._held_blocks:
            return known
        load = lru_cache(self._held_blocks)(lambda number: known.blocks[number]())
        return replace(known, blocks=[partial(load, number) for number in range(len(known.blocks))])


def _same(histories: Histories) -> Histories:
    return histories


def _load(load: Callable[[], Block], dates: Dates) -> Histories:
    block = load()
    return Histories(np.arange(block.n_rows), block, days_of(block, dates))


def _gathered(
    blocks: dict[int, Callable[[], Histories]],
    numbers: np.ndarray,
    rows: np.ndarray,
    n_items: int,
    users: np.ndarray,
) -> Histories:
    """Each user's row in the block of that number."""
    if not blocks:
        return Histories.empty(users, n_items)
    asked = [np.flatnonzero(numbers == number) for number in blocks]
    parts = [load().take(rows[own]) for load, own in zip(blocks.values(), asked, strict=True)]
    days = [part.days for part in parts if part.days is not None]
    order, places = np.concatenate(asked), np.full(len(users), -1)
    places[order] = np.arange(len(order))
    block = replace(Block.stack([part.block for part in parts]), n_columns=n_items)
    found = Histories(order, block, np.concatenate(days) if days else None)
    return found.spread(places, users)


def _joined(
    source: Callable[[np.ndarray], Histories],
    load_ids: Callable[[], pa.Array],
    load: Callable[[], Histories],
    today: float | None,
    field: str,
) -> Block:
    both = source(load_ids().to_numpy(zero_copy_only=False)).followed_by(load(), today)
    if field == "block":
        return both.block
    return replace(both.block, values=np.zeros(len(both.block.values)) if both.days is None else both.days)
