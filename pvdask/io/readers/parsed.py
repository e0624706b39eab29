"""What a reader hands to the store."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pyarrow as pa

from pvdask.data.table import Columns
from pvdask.io.store.shuffle import Spill


@dataclass(frozen=True)
class FoundRatings:
    spills: list[Spill]
    # Where a user rates an item, for the message about a repeated rating.
    places: Callable[[str, str], list[str]]
    fields: tuple[str, ...] = ()  # asking for one of these names would have made the file a table
    titles: dict[str, str] = field(default_factory=dict)
    users: pa.Table | None = None  # the ids first, then the attributes


@dataclass(frozen=True)
class FoundTable:
    """In its spills, rows and columns are known by their positions."""

    spills: list[Spill]
    columns: Columns
    n_rows: int
    row_ids: pa.Array | None
