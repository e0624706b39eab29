"""The columns that a model was fitted on, and how any later table is matched to them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from pvdask._loops.rows import column_counts
from pvdask.data.block import Block
from pvdask.data.labelled import Examples, LabelledTable
from pvdask.data.names import match_names, positions
from pvdask.data.table import Columns, Table
from pvdask.exceptions import InputError, name_some, warn

# Each category becomes a feature of every row. Those beyond the most frequent count as missing.
MOST_CATEGORIES = 200
_MOST_CODES = 20_000
_FEWEST_IDS = 30


@dataclass(frozen=True, eq=False)
class Schema:
    columns: Columns
    # Whether training saw any value in a column. The others keep their place and have no influence.
    seen: np.ndarray
    # If false, a category stays one column, which holds its code.
    one_hot: bool = True

    @classmethod
    def learn(
        cls,
        table: Table,
        weights: np.ndarray | None = None,
        one_hot: bool = True,
        population: LabelledTable | None = None,
    ) -> "Schema":
        """The table may be a sample of a `population`, which is read if the sample could have missed much."""
        columns = table.columns
        sizes = {j: len(labels) for j, labels in columns.categories.items()}
        each = [None] * len(table.parts) if weights is None else table.split(weights)
        entries, *counted = table.reduce("count-columns", _count, sizes, each=each)
        if population and (not entries.all() or not all(own.all() for own in counted)):
            entries, *counted = population.reduce("count-columns", _count_examples, sizes)
        seen = entries > 0
        if not seen.all() and not columns.ratings:
            empty = name_some(map(columns.name, np.flatnonzero(~seen).tolist()))
            warn(f"No training row has a value in column {empty}, which will have no influence.")
        categories = {}
        for (position, labels), counts in zip(columns.categories.items(), counted, strict=True):
            ranked = sorted((-count, label) for count, label in zip(counts, labels, strict=True) if count)
            categories[position] = tuple(
                sorted(label for _, label in ranked[: MOST_CATEGORIES if one_hot else _MOST_CODES])
            )
            if len(ranked) > max(0.9 * entries[position], _FEWEST_IDS):
                seen[position], categories[position] = False, ()
                warn(
                    f"Column {columns.name(position)!r} has a different text in nearly every row, as ids and "
                    "free text do, so it is left out."
                )
        return cls(replace(columns, categories=categories), seen, one_hot)

    @property
    def widths(self) -> np.ndarray:
        """How many features each column becomes: one a category, and one for a number."""
        widths = np.ones(self.columns.count, np.int64)
        for position, labels in self.columns.categories.items():
            widths[position] = max(len(labels), 1) if self.one_hot else 1
        return widths

    def features(self, table: Table, owner: str) -> Table:
        """The table in this schema's order, with its categories one-hot and a missing category missing."""
        table = align(table, self.columns, owner, exact=self.columns.ratings)
        numbers = np.where(self.seen, np.arange(self.columns.count), -1)
        codes = self._category_codes(table.columns)
        if not self.seen.all():
            table = table.then(partial(Block.renumber, numbers=numbers, n_columns=self.columns.count))
        if not self.one_hot:
            table = table.then(partial(_recode, codes=codes)) if codes else table
            return Table(table.parts, self.columns)
        if codes:
            table = table.then(partial(_one_hot, codes=codes, widths=self.widths))
        return Table(table.parts, Columns(int(self.widths.sum()), ratings=self.columns.ratings))

    def _category_codes(self, given: Columns) -> dict[int, dict[float, int]]:
        """For each categorical column here, what the given values stand for."""
        codes: dict[int, dict[float, int]] = {place: {} for place in self.columns.categories}
        for position in sorted({*given.categories, *codes}):
            labels, known = given.categories.get(position), self.columns.categories.get(position)
            if not self.seen[position]:
                continue
            if known is None:
                if labels:
                    raise InputError(
                        f"Column {given.name(position)!r} held numbers in training, but now holds text: "
                        f"{name_some(labels)}. Correct those values or make them missing."
                    )
            elif labels is None:  # Categories such as "1" and "2" may come back as numbers.
                values = pd.to_numeric(pd.Series(known, dtype=object), errors="coerce").dropna()
                codes[position] = {float(value): code for code, value in values.items()}
            else:
                found = match_names(labels, known)  # A spreadsheet saves True as TRUE.
                codes[position] = {
                    float(old): found[label] for old, label in enumerate(labels) if label in found
                }
        return codes


def align(table: Table, known: Columns, owner: str, *, exact: bool = False) -> Table:
    """The table with the known columns in their order, and no others. Its values and categories stay.

    Names match regardless of case and stray spaces, unless `exact`. Ratings may lack some items.
    """
    given = table.columns
    if given.names is None or known.names is None:
        if given.count != known.count:
            raise InputError(
                f"X has {given.count} features, but {owner} is expecting {known.count} features as input."
            )
        return Table(table.parts, replace(given, names=known.names or given.names))
    if given.names == known.names:
        return table
    numbers = positions(given.names, known.names)
    if not exact:
        left = {known.name(place): place for place in np.setdiff1d(np.arange(known.count), numbers).tolist()}
        spare = np.flatnonzero(numbers < 0).tolist()
        for name, place in match_names(left, [given.name(own) for own in spare]).items():
            numbers[spare[place]] = left[name]
    absent = np.setdiff1d(np.arange(known.count), numbers)
    if len(absent) and not (given.ratings or known.ratings):
        raise InputError(
            f"The data has no column {name_some(map(known.name, absent))}, which the model was fitted on. "
            "Add it, empty if its values are unknown."
        )
    categories = {int(numbers[old]): labels for old, labels in given.categories.items() if numbers[old] >= 0}
    step = partial(Block.renumber, numbers=numbers, n_columns=known.count)
    return table.then(step, Columns(known.count, known.names, categories, given.ratings or known.ratings))


def name_columns(table: Table, *candidates: Sequence[str]) -> Table:
    """Give unnamed columns the first of these lists of names that has their length."""
    if table.columns.names is not None:
        return table
    for names in candidates:
        if len(names) == table.n_columns:
            return Table(table.parts, replace(table.columns, names=tuple(names)))
    expected = " or ".join(dict.fromkeys(f"{len(names):,}" for names in candidates))
    raise InputError(
        f"X has {table.n_columns:,} unnamed columns, and the model expects {expected}. "
        "Give that many, or a data frame with their names."
    )


def _count(block: Block, weights: np.ndarray | None, sizes: dict[int, int]) -> tuple[np.ndarray, ...]:
    """The columns' entries, then the weight of each category for each column that has them."""
    by_category = []
    for position, size in sizes.items():
        codes = block.column(position)
        known = ~np.isnan(codes)
        own = None if weights is None else weights[known]
        by_category.append(np.bincount(codes[known].astype(np.int64), own, size))
    return column_counts(block.indices, block.n_columns), *by_category


def _count_examples(examples: Examples, sizes: dict[int, int]) -> tuple[np.ndarray, ...]:
    return _count(examples.block, examples.weights, sizes)


def _recode(block: Block, codes: dict[int, dict[float, int]]) -> Block:
    """A category that training did not show becomes a gap."""
    meanings = [(position, *pair) for position, meaning in codes.items() for pair in meaning.items()]
    columns, given, meant = np.array(meanings, float).reshape(-1, 3).T
    values, own = block.values.copy(), _is_coded(block, codes)
    distinct = np.append(np.unique(given), np.inf)
    lookup = np.full((len(codes), len(distinct)), np.nan)
    rows = np.searchsorted(sorted(codes), np.arange(block.n_columns))
    lookup[rows[columns.astype(int)], np.searchsorted(distinct, given)] = meant
    places = np.searchsorted(distinct, values[own])
    values[own] = np.where(distinct[places] == values[own], lookup[rows[block.indices[own]], places], np.nan)
    return replace(block, values=values).keep(~np.isnan(values))


def _is_coded(block: Block, codes: dict[int, dict[float, int]]) -> np.ndarray:
    """For each entry."""
    coded = np.zeros(block.n_columns, bool)
    coded[list(codes)] = True
    return coded[block.indices]


def _one_hot(block: Block, codes: dict[int, dict[float, int]], widths: np.ndarray) -> Block:
    block = _recode(block, codes)
    counts = widths[block.indices]
    firsts = np.concatenate([[0], np.cumsum(counts)])
    sources = np.repeat(np.arange(len(counts)), counts)
    categories, values = np.arange(len(sources)) - firsts[sources], block.values[sources]
    values = np.where(_is_coded(block, codes)[sources], values == categories, values)
    indices = (np.cumsum(widths) - widths)[block.indices][sources] + categories
    return Block(firsts[block.indptr], indices.astype(np.int32), values, int(widths.sum()))


def feature_columns(schema: Schema) -> Columns:
    """The features by name: a number column's own, and "column=category" for the others."""
    names: list[str] = []
    for position in range(schema.columns.count):
        name, labels = schema.columns.name(position), schema.columns.categories.get(position)
        names.extend([f"{name}={label}" for label in labels] if labels else [name])
    return Columns(len(names), tuple(names))


def column_shares(schema: Schema, amounts: np.ndarray) -> np.ndarray:
    """Add up an amount for each feature into one for each column, as shares of the whole."""
    sums = np.add.reduceat(amounts, np.cumsum(schema.widths) - schema.widths)
    return sums / (sums.sum() or 1)
