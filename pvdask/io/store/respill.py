"""A store's entries as spills again, for its next version or for a copy."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.data.table import Columns, Part
from pvdask.io.location import Location
from pvdask.io.store import ids
from pvdask.io.store.shuffle import Entries, Spill, spill
from pvdask.io.store.store import Store
from pvdask.parallel import tasks


def respill_ratings(store: Store, scratch: Location) -> list[Spill]:
    table, row_ids = store.table(), store.files.texts("row")
    dates = store.table(dates=True).parts if store.has_dates else [None] * len(table.parts)
    each = [
        (row_ids.take(np.arange(start, start + part.n_rows)), dated, scratch / str(start))
        for start, part, dated in zip(table.offsets, table.parts, dates, strict=False)
    ]
    items = tasks.broadcast(ids.encode(store.files.texts("column"))[0])
    return table.map("copy-ratings", _spill_ratings, items, each=each)


def respill_table(store: Store, scratch: Location, kept: np.ndarray, columns: Columns) -> list[Spill]:
    """The rows that are `kept`, with their categories numbered as in `columns`."""
    table = store.table()
    codes = {
        place: np.searchsorted(np.array(columns.categories[place], object), np.array(labels, object))
        for place, labels in store.columns.categories.items()
    }
    each = [
        (int(start), own, scratch / str(start))
        for start, own in zip(table.offsets, table.split(kept), strict=False)
    ]
    return table.map("copy-rows", _spill_rows, tasks.broadcast(codes), each=each)


def _spill_ratings(block: Block, own: tuple[pa.Array, Part | None, Location], items: ids.Ids) -> Spill:
    row_ids, dated, location = own
    days = None if dated is None else dated.source().values.astype(np.int32)
    return spill(
        replace(Entries.of_block(block, ids.encode(row_ids)[0]), column_ids=items, days=days), location
    )


def _spill_rows(block: Block, own: tuple[int, np.ndarray, Location], codes: dict[int, np.ndarray]) -> Spill:
    start, kept, location = own
    block = block.take(np.flatnonzero(kept))
    for place, numbers in codes.items():
        entries = block.indices == place
        block.values[entries] = numbers[block.values[entries].astype(int)]
    return spill(Entries.of_block(block, start + np.flatnonzero(kept)), location)
