"""What is known of items or of users besides their events: a row for each id."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pvdask.data.names import label_text, match_names
from pvdask.exceptions import InputError, name_some
from pvdask.io.polars import as_pandas
from pvdask.io.readers.roles import column_of, title_among
from pvdask.io.store.store import ID, Store
from pvdask.recommender.catalogue import Catalogue
from pvdask.recommender.predictor import UNKNOWN


@dataclass(frozen=True, eq=False)
class Attributes:
    # Its index holds the ids, as text.
    frame: pd.DataFrame

    @classmethod
    def of(cls, given: Any, side: str, column: str | None, what: str | None = None) -> "Attributes":
        """From a user's table. Its ids are in the events' `column`, or else under a usual name, or first."""
        what = what or f"{side}s"
        if not isinstance(frame := as_pandas(given), pd.DataFrame):
            raise InputError(f"{what} is a {type(given).__name__}. Give a data frame, with the {side} first.")
        frame = frame.reset_index(drop=frame.index.name is None or frame.index.name in frame.columns)
        names = [*map(str, frame.columns)]
        if not names or len(set(names)) < len(names):
            raise InputError(f"{what} has the columns {name_some(names) or 'none'}. Give each its own name.")
        key = names[column_of(side, names, column) or 0]
        columns = {name: _lists_as_text(frame.iloc[:, j]) for j, name in enumerate(names)}
        frame = pd.DataFrame(columns).dropna(how="all").drop_duplicates()
        if (ids := frame.pop(key)).isna().any():
            raise InputError(
                f"In {what}, {ids.isna().sum():,} rows have no {side}. Fill it in, or drop them."
            )
        frame.index = pd.Index([*map(label_text, ids)], dtype=object)
        if twice := name_some(frame.index[frame.index.duplicated()].unique()):
            raise InputError(
                f"{what} has several rows for {twice} in its column {key!r}. Keep one row for each {side}, "
                f"with the {side}'s id first."
            )
        return cls(frame)

    @classmethod
    def of_stored(cls, table: pa.Table | None) -> "Attributes | None":
        """From a store's table, in which empty text is missing."""
        if table is None:
            return None
        frame = table.select(range(1, table.num_columns)).to_pandas()
        return cls(frame.mask(frame == "").set_axis(pd.Index(table.column(0).to_pylist(), dtype=object)))

    @classmethod
    def of_texts(cls, texts: dict[str, np.ndarray] | None) -> "Attributes | None":
        return cls.of_stored(
            texts and pa.table({name: pa.array(column, pa.string()) for name, column in texts.items()})
        )

    def as_texts(self) -> dict[str, np.ndarray]:
        """As a store holds them, for a model to save."""
        columns = {
            name: column.map(label_text, na_action="ignore").astype(object).fillna("")
            for name, column in self.frame.items()
        }
        return {ID: np.array(self.frame.index, object)} | {
            name: np.array(column, object) for name, column in columns.items()
        }

    @cached_property
    def ids(self) -> Catalogue:
        return Catalogue(tuple(self.frame.index), ())

    @property
    def titles(self) -> dict[str, str]:
        if (name := title_among(list(self.frame.columns))) is None:
            return {}
        return {item: label_text(title) for item, title in self.frame[name].dropna().items()}

    def rows_of(self, ids: Any) -> np.ndarray:
        """UNKNOWN also where all the attributes are missing."""
        rows = self.ids.places(ids)
        return np.where(self._are_filled[rows], rows, UNKNOWN)

    @cached_property
    def _are_filled(self) -> np.ndarray:
        return np.append(self.frame.notna().any(axis=1).to_numpy(bool), False)

    def over(self, other: "Attributes | None") -> "Attributes":
        """With the other's rows, columns and values wherever these have none."""
        if other is None:
            return self
        places, known = other.ids.places(self.frame.index), np.append(other.frame.index, "")
        index = pd.Index(np.where(places == UNKNOWN, self.frame.index, known[places]), dtype=object)
        own = self.frame.set_axis(index)[~index.duplicated()]
        names = {own.columns[j]: name for name, j in match_names(other.frame.columns, [*own.columns]).items()}
        own, index = own.rename(columns=names), other.frame.index.union(own.index, sort=False)
        columns = dict(other.frame.reindex(index).items())
        for name, column in own.reindex(index).items():
            is_kept = column.isna() & columns.get(name, column).notna()
            columns[name] = column.astype(object).mask(is_kept, columns[name]) if is_kept.any() else column
        return Attributes(pd.DataFrame(columns, index))


def stored_attributes(store: Store) -> dict[str, Attributes]:
    """By side."""
    found = {"item": Attributes.of_stored(store.items()), "user": Attributes.of_stored(store.users())}
    return {side: table for side, table in found.items() if table}


def joined(earlier: Attributes | None, later: Attributes | None) -> Attributes | None:
    return later.over(earlier) if later else earlier


def _lists_as_text(column: pd.Series) -> pd.Series:
    """Tags often come as lists."""
    if column.dtype != object:
        return column
    is_list = column.map(lambda cell: isinstance(cell, list | tuple | set | dict | np.ndarray)).astype(bool)
    return column.mask(
        is_list,
        column[is_list].map(
            lambda cell: "|".join(sorted(map(str, cell.items() if isinstance(cell, dict) else cell)))
        ),
    )
