"""A store as a run sees it: its entries, and beside them the attributes of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial

import numpy as np
import pandas as pd

from pvdask.data.block import Block
from pvdask.data.names import match_names
from pvdask.data.table import Columns, Table
from pvdask.exceptions import InputError, name_some
from pvdask.io.store.store import Store

# Attributes that are quantities. The others are categories, also when they are coded as numbers.
_QUANTITIES = ("age",)


@dataclass(frozen=True, eq=False)
class Dataset:
    store: Store
    table: Table
    ids: np.ndarray
    # The table's last columns, which are attributes and not the store's own.
    attributes: tuple[str, ...]

    @classmethod
    def of(
        cls, store: Store, wanted: Sequence[str], columns_are_items: bool = False, hide: Sequence[str] = ()
    ) -> "Dataset":
        """Attributes are added only if they are among the `wanted` names."""
        table, frame = store.table(hide), store.attributes()
        if columns_are_items:
            table = Table(table.parts, replace(table.columns, ratings=True))
        frame = frame.iloc[:, sorted(set(match_names(wanted, list(frame.columns)).values()))]
        if len(frame.columns):
            table = _with_attributes(table, frame)
        return cls(store, table, store.row_ids(), tuple(frame.columns))

    @property
    def names(self) -> tuple[str, ...]:
        return self.table.columns.names or ()

    def position(self, name: str, flag: str) -> int:
        """Of a column, by its name or by its title."""
        titles = self.store.titles
        for candidates in (self.names, [titles.get(own, "") for own in self.names]):
            if name and (found := match_names([name], candidates)):
                return found[name]
        noun = "item" if self.table.columns.ratings else "column"
        known = [*self.store.attributes().columns, *self.names]
        close = get_close_matches(name, known[:20_000]) if not name.isdigit() else []
        if self.table.columns.ratings and not close:
            hint = f"The most rated are {name_some(self.most_rated(5))}"
        else:
            hint = f"Close names: {name_some(close)}" if close else f"It has {name_some(known, 12)}"
        raise InputError(f"The data has no {noun} {name!r}. {hint}. Correct {flag}.")

    def most_rated(self, count: int) -> list[str]:
        order = np.argsort(-self.store.column_counts, kind="stable")[:count]
        return [self.names[position] for position in order if self.store.column_counts[position]]


def _with_attributes(table: Table, frame: pd.DataFrame) -> Table:
    columns, values = table.columns, np.empty(frame.shape, np.float32)
    categories = dict(columns.categories)
    for place, (name, texts) in enumerate(frame.items()):
        texts = texts.where(texts != "")
        if name in _QUANTITIES:
            numbers = pd.to_numeric(texts, errors="coerce")
            if len(words := texts[numbers.isna() & texts.notna()]):
                raise InputError(
                    f"The users' {name} must be a number or empty, but is "
                    f"{name_some(words.unique())}. Correct those users."
                )
            values[:, place] = numbers
        else:
            codes, labels = pd.factorize(texts, sort=True)
            values[:, place], categories[columns.count + place] = (
                np.where(codes < 0, np.nan, codes),
                tuple(labels),
            )
    names = (*(columns.names or ()), *frame.columns)
    parts = (
        replace(part, steps=(*part.steps, partial(Block.beside, more=Block.from_dense(own))))
        for part, own in zip(table.parts, table.split(values), strict=True)
    )
    return Table(tuple(parts), Columns(len(names), names, categories, columns.ratings))
