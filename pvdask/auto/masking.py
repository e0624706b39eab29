"""Held-out rows with more of their cells hidden, and the level of loss that any row appears to have."""

from dataclasses import dataclass

import numpy as np

from pvdask.data.block import Block
from pvdask.data.schema import Schema
from pvdask.data.table import Table
from pvdask.io.serialization import saved_as
from pvdask.model_selection.splitters import draw_rows
from pvdask.parallel import tasks
from pvdask.preprocessing.imputation import LEVELS, GapMixture

# The shares of a row's entries that are hidden. One entry always stays, so the last leaves exactly that.
HIDDEN = np.append(LEVELS, 1)
MOST_COLUMNS = 1000
# The folds together mask about this many cells at each level, within these numbers of rows.
_CELLS, _FEWEST_ROWS, _MOST_ROWS = 30_000, 150, 1500
_PATTERN_ROWS = 4096
# An estimated loss below this is taken as none, so that rows as they come keep the ordinary weights.
_USUAL_LOSS = 0.08


def masked_rows(held: np.ndarray, n_columns: int, n_folds: int) -> np.ndarray:
    """Those of a fold's held-out rows that are scored at every level."""
    count = int(np.clip(_CELLS // n_columns, _FEWEST_ROWS, _MOST_ROWS)) // n_folds
    chosen = held.copy()
    chosen[held] = draw_rows(int(held.sum()), count, 0)
    return chosen


def masked_copies(table: Table, chosen: np.ndarray, seed: int) -> Table:
    """The chosen rows at each level but the first in turn. A level hides all that the one before it does."""
    rows = table.take(chosen).collect()
    draws = np.random.default_rng((seed, int(chosen.argmax()))).random(len(rows.values))
    highest = np.zeros(rows.n_rows)
    np.maximum.at(highest, rows.entry_rows, draws)
    draws[draws == highest[rows.entry_rows]] = 1
    return Table.of_block(Block.stack([rows.keep(draws >= share) for share in HIDDEN[1:]]), table.columns)


@saved_as("gap-gauge")
@dataclass(frozen=True, eq=False)
class Gauge:
    """Tells a row's further loss from the gaps that training had anyway. A new category counts as a gap."""

    schema: Schema
    patterns: GapMixture
    # Of a training row, on average.
    entries: float

    @classmethod
    def fit(cls, table: Table, weights: np.ndarray | None) -> "Gauge":
        schema = Schema.learn(table, weights, one_hot=False)
        sample = schema.features(table.take(draw_rows(table.n_rows, _PATTERN_ROWS, 0)), "the model")
        return cls(schema, *tasks.run("find-patterns", _patterns, sample.handles()))

    def nearness(self, table: Table) -> np.ndarray:
        """Shape (rows, levels): weights for interpolating between levels. A row with no entries has none."""
        features = self.schema.features(table, "the model")
        found = features.map("gauge-gaps", _nearness, self.patterns, self.entries)
        return np.vstack([np.empty((0, len(HIDDEN))), *found])


def _patterns(blocks: list[Block]) -> tuple[GapMixture, float]:
    rows = Block.stack(blocks)
    return GapMixture.fit(np.isnan(rows.to_dense())), max(float(rows.row_counts.mean()), 1.0)


def _nearness(block: Block, patterns: GapMixture, entries: float) -> np.ndarray:
    lost, counts = patterns.explain(np.isnan(block.to_dense()))[1], block.row_counts
    # The mixture's estimate stops short of one entry among many columns.
    lost = np.where(lost > 0.8, np.maximum(lost, 1 - (counts - 1) / entries), lost)
    # Rounding keeps a row's weights from depending on the rows beside it.
    lost = np.where(lost < _USUAL_LOSS, 0, lost.round(2))
    nearness = np.column_stack([np.interp(lost, HIDDEN, corner) for corner in np.eye(len(HIDDEN))])
    return nearness * (counts > 0)[:, None]
