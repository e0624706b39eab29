"""A stack for each level of loss, the constant included, fitted on masked copies of held-out rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pvdask.auto.calibration import recalibrated
from pvdask.auto.comparison import Comparison
from pvdask.auto.cross_validation import CrossValidation
from pvdask.auto.learners import CONSTANT
from pvdask.auto.masking import HIDDEN, Gauge, masked_copies, masked_rows
from pvdask.auto.stacking import CrossFit, stack
from pvdask.data.table import Table
from pvdask.io.serialization import saved_as
from pvdask.model_selection.metrics import LOG_LOSS, Metric, Scorer

# A level with fewer rows near it takes the stack of the one before.
_FEWEST_ROWS = 20
# Stands among the models' names for the one that is kept.
_KEPT = "kept"


@saved_as("level-stacks")
@dataclass(frozen=True, eq=False)
class LevelStacks:
    gauge: Gauge
    # For each level, by the model's name.
    weights: tuple[dict[str, float], ...]
    # On the target's own scale.
    constant: np.ndarray
    # Only a regression without `Ensemble.widths` has these, with the shape (levels after the first, 2).
    intervals: np.ndarray | None = None

    @property
    def names(self) -> set[str]:
        """The learners that any level needs."""
        return {name for level in self.weights for name in level} - {CONSTANT}

    def shares(self, nearness: np.ndarray, names: list[str]) -> np.ndarray:
        """Shape (rows, names). What is left of a row's weight goes to the constant."""
        return nearness @ [[level.get(name, 0.0) for name in names] for level in self.weights]

    def ends(self, nearness: np.ndarray, ordinary: tuple[float, float]) -> np.ndarray:
        """Shape (rows, 2): what to add to each row's prediction for its interval."""
        if self.intervals is None:
            return np.array([ordinary])
        return (
            nearness @ np.vstack([ordinary, self.intervals])
            + ~nearness.any(axis=1, keepdims=True) * self.intervals[-1]
        )


@dataclass(frozen=True, eq=False)
class MaskedRows:
    """Masked copies of held-out rows, each with its original's place among those and its outputs."""

    table: Table
    originals: np.ndarray
    outputs: np.ndarray

    @classmethod
    def of(cls, rows: Table, outputs_of: Callable[[Table], np.ndarray]) -> "MaskedRows":
        chosen = masked_rows(np.ones(rows.n_rows, bool), rows.n_columns, 1)
        table = masked_copies(rows, chosen, 0)
        return cls(table, np.tile(np.flatnonzero(chosen), len(HIDDEN) - 1), outputs_of(table))


def stack_levels(
    validation: CrossValidation, comparison: Comparison, metric: Metric, gauge: Gauge, constant: np.ndarray
) -> tuple[LevelStacks, list[dict[str, Any]], MaskedRows]:
    """And the scores at each level, for metrics.json, and the rows behind them."""
    data, done = validation.data, range(len(validation.results))
    chosen = [validation.masked(number) for number in done]
    copies = [masked_copies(data.table, own, validation.learners[0].seed) for own in chosen]
    table = Table(tuple(part for own in copies for part in own.parts), data.table.columns)
    # For each masked copy: its original among the rows and among the held-out ones, and its level.
    rows = np.concatenate([np.tile(np.flatnonzero(own), len(HIDDEN) - 1) for own in chosen])
    levels = np.concatenate([np.repeat(np.arange(1, len(HIDDEN)), own.sum()) for own in chosen])
    held = np.concatenate([np.flatnonzero(validation.folds[number][1]) for number in done])
    order = np.argsort(held)
    originals = order[np.searchsorted(held, rows, sorter=order)]

    outputs = _masked_outputs(validation, comparison) | {CONSTANT: comparison.outputs[CONSTANT][originals]}
    scorer, nearness = comparison.scorer.take(originals), gauge.nearness(table)
    parts = CrossFit.of(data, held).take(originals)
    rivals = {name: outputs[name] for name in (*comparison.stackable, CONSTANT)}
    weights = [comparison.weights]
    kept = nearness[:, :1] * _blend(outputs, weights[0])
    kept += ~nearness.any(axis=1, keepdims=True) * outputs[CONSTANT]
    for near in nearness.T[1:]:
        if (own := near > 0).sum() < _FEWEST_ROWS or comparison.chosen == CONSTANT:
            shares, blended = weights[-1], _blend(outputs, weights[-1])[own]
        else:
            shares, blended = _stack_level(rivals, scorer, metric, parts, near)
        weights.append(shares)
        kept[own] += near[own, None] * blended

    def point(level: int, own: Scorer, found: dict[str, np.ndarray], counts: np.ndarray) -> dict[str, Any]:
        # The folds' constants differ a little, which is no ranking of rows.
        found = found | {CONSTANT: np.tile(constant, (len(counts), 1))}
        scores = {name: own.score(metric, values) for name, values in found.items()}
        about = {"hidden": float(HIDDEN[level]), "entries": float(counts.mean()), "rows": len(counts)}
        return about | {"score": scores.pop(_KEPT), "models": scores, "weights": weights[level]}

    first, counts = originals[levels == 1], table.row_counts()
    whole = {name: comparison.outputs[name][first] for name in outputs}
    whole[_KEPT] = comparison.outputs[comparison.chosen][first]
    curve = [point(0, comparison.scorer.take(first), whole, data.table.row_counts()[held[first]])]
    for level in range(1, len(HIDDEN)):
        own = levels == level
        found = {name: values[own] for name, values in (outputs | {_KEPT: kept}).items()}
        curve.append(point(level, scorer.take(own), found, counts[own]))
    return LevelStacks(gauge, tuple(weights), constant), curve, MaskedRows(table, originals, kept)


def _masked_outputs(validation: CrossValidation, comparison: Comparison) -> dict[str, np.ndarray]:
    """On the target's own scale, and calibrated as the members will be."""
    outputs = {}
    for folds in zip(*validation.results, strict=True):
        name, raw = folds[0].member.name, np.vstack([fold.masked for fold in folds])
        outputs[name] = (
            recalibrated(raw, comparison.links[name])
            if name in comparison.links
            else validation.transform.restore(raw, comparison.corrections[name])
        )
    return outputs


def _blend(outputs: dict[str, np.ndarray], weights: dict[str, float]) -> np.ndarray:
    return np.sum([weight * outputs[name] for name, weight in weights.items()], axis=0)


def _stack_level(
    outputs: dict[str, np.ndarray], scorer: Scorer, metric: Metric, parts: CrossFit, near: np.ndarray
) -> tuple[dict[str, float], np.ndarray]:
    """From the rows that appear to be near the level, as rows to predict will. See `stack`."""
    rows = near > 0
    outputs = {name: own[rows] for name, own in outputs.items()}
    scorer = Scorer(scorer.truth[rows], scorer.weights[rows] * near[rows])
    weights, blended = stack(outputs, scorer, metric, parts.take(rows))
    judge = LOG_LOSS if metric.for_classes else metric
    if scorer.loss(judge, blended) < scorer.loss(judge, outputs[CONSTANT]):
        return weights, blended
    return {CONSTANT: 1.0}, outputs[CONSTANT]
