"""Target encoding: for a column of many categories, each category's mean target as one more number."""

from dataclasses import dataclass, field

import numpy as np

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.io.serialization import saved_as

_FOLDS = 5
# With no more categories than this, their indicators serve alone.
FEW_CATEGORIES = 32
_MOST_OUTPUTS = 3
_PRIOR_ROWS = 10


def statistic_folds(n_rows: int, groups: np.ndarray | None, seed: int) -> np.ndarray:
    """A training row's statistics come from the other folds, or they would give its own target away."""
    units = np.arange(n_rows) if groups is None else np.unique(groups, return_inverse=True)[1]
    return (np.random.default_rng((seed, 3)).permutation(units.max() + 1) % _FOLDS).astype(np.int8)[units]


@saved_as("target-statistics")
@dataclass(frozen=True, eq=False)
class TargetStatistics:
    # By column, with the shape (folds + 1, categories, outputs). The last are from all rows.
    tables: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        table: Table,
        targets: np.ndarray,
        weights: np.ndarray,
        folds: np.ndarray,
        few: int = FEW_CATEGORIES,
    ) -> "TargetStatistics":
        """`table` holds categories' codes, and `targets` have the shape (rows, outputs)."""
        sizes = {j: len(labels) for j, labels in table.columns.categories.items() if len(labels) > few}
        if not sizes:
            return cls()
        # Of many classes, the commonest stand for the rest.
        targets = targets[:, np.argsort(-targets.mean(axis=0), kind="stable")[:_MOST_OUTPUTS]]
        values = (
            np.column_stack([np.ones(len(targets)), targets - np.average(targets, 0, weights)])
            * weights[:, None]
        )
        each = list(zip(table.split(values), table.split(folds), strict=True))
        tables = {}
        for column, sums in zip(sizes, table.reduce("sum-categories", _sums, sizes, each=each), strict=True):
            others = np.concatenate([sums.sum(axis=0) - sums, sums.sum(axis=0, keepdims=True)])
            # Each fold's own mean is taken out, since it would mirror the targets that were left out.
            totals = others.sum(axis=1, keepdims=True)
            centred = others[..., 1:] - others[..., :1] * totals[..., 1:] / np.maximum(
                totals[..., :1], 1e-300
            )
            tables[column] = centred / (others[..., :1] + _PRIOR_ROWS)
        return cls(tables)

    @property
    def sources(self) -> list[int]:
        """The column behind each of the added ones."""
        return [column for column, own in self.tables.items() for _ in range(own.shape[2])]

    def hide(self, X: np.ndarray, rates: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """A masked copy of extended rows. Statistics go with their categories. `rates` is a column."""
        sources = self.sources
        hidden = generator.random((len(X), X.shape[1] - len(sources))) < rates
        return np.where(np.hstack([hidden, hidden[:, sources]]), np.nan, X)

    def extend(self, X: np.ndarray, folds: np.ndarray | None = None) -> np.ndarray:
        """X with the added columns. Training rows give their `folds`."""
        added = []
        for column, own in self.tables.items():
            found = own[-1 if folds is None else folds, np.nan_to_num(X[:, column]).astype(int)]
            added.append(found + 0 * X[:, [column]])
        return np.hstack([X, *added])


def _sums(block: Block, own: tuple[np.ndarray, np.ndarray], sizes: dict[int, int]) -> tuple[np.ndarray, ...]:
    (values, folds), found = own, []
    for column, size in sizes.items():
        codes = block.column(column)
        seen = ~np.isnan(codes)
        found.append(np.zeros((_FOLDS, size, values.shape[1])))
        np.add.at(found[-1], (folds[seen], codes[seen].astype(int)), values[seen])
    return tuple(found)
