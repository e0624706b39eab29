"""From labelled rows to an ensemble, with the record of how it was chosen."""

from dataclasses import replace
from typing import Any

import numpy as np

from pvdask.auto.comparison import BLEND, compare
from pvdask.auto.ensemble import Ensemble
from pvdask.auto.learners import CONSTANT, fit_constant, fit_learners, outputs_of
from pvdask.data.dataset import Dataset
from pvdask.karma.base import STALE_FACTOR
from pvdask.karma.selection import limits_of
from pvdask.karma.sizing import sample_rows
from pvdask.model_selection.held_out import HeldOut
from pvdask.model_selection.learner import Learner
from pvdask.model_selection.metrics import Metric
from pvdask.model_selection.splitters import RowSplitter
from pvdask.parallel import progress

_ALL_ROWS = "all rows"
_COLUMNS_NAMED = 20
# With fewer rows in the gate, the earlier model's interval is the better estimate.
_LEAST_INTERVAL_ROWS = 200


def train(data: Dataset, learners: list[Learner], metric: Metric, splitter: RowSplitter) -> Ensemble:
    """Compare the learners on held-out rows, then refit the best on all."""
    with progress.stage(f"compare models for {data.name}"):
        comparison = compare(data, learners, metric, splitter)
    kept = [learner for learner in learners if learner.name in comparison.weights]
    # A search that saw a full sample would only repeat itself. On fewer rows, the held-out ones add much.
    warm = len(data) * 0.8 >= sample_rows(learners[0].effort)
    with progress.stage(f"refit {data.name}"):
        if kept[0].can_refit:
            members = tuple(fit_learners(kept, data, _ALL_ROWS, comparison.members if warm else None))
        else:
            members = (comparison.members[comparison.chosen],)

    rows = comparison.held_out
    held_out = HeldOut(
        comparison.outputs, comparison.chosen, data.truth[rows], data.table.row_counts()[rows], data.classes
    )
    interval = None if data.n_classes else held_out.residual_interval()
    weights = tuple(comparison.weights.values())
    ensemble = Ensemble(
        data.name, data.classes, members, weights, interval, _limits(data, learners), len(data)
    )
    metrics: dict[str, Any] = _metrics(ensemble, data, held_out, metric) | {"compared_on": comparison.n_rows}
    for name, member in (comparison.members | {member.name: member for member in members}).items():
        metrics["models"][name] |= {"parameters": member.parameters, "seconds": comparison.seconds[name]}
    if BLEND in comparison.outputs:
        metrics["models"][BLEND]["parameters"] = comparison.blend
    return replace(ensemble, metrics=metrics)


def can_warm_start(earlier: Ensemble, data: Dataset, learners: list[Learner]) -> bool:
    """Whether an earlier comparison of learners still stands."""
    same_classes = np.array_equal(earlier.classes, data.classes)  # type: ignore[arg-type]
    names = {learner.name for learner in learners}
    learnt = all(member.estimator is not None and member.name in names for member in earlier.members)
    return same_classes and learnt and 1 / STALE_FACTOR <= len(data) / earlier.compared_rows <= STALE_FACTOR


def warm_start(
    earlier: Ensemble, data: Dataset, learners: list[Learner], metric: Metric, gate: Dataset
) -> Ensemble:
    """Refit an earlier ensemble's members from where they stand, and score the result on the gate's rows."""
    by_name = {member.name: member for member in earlier.members}
    with progress.stage(f"refit {data.name}"):
        progress.note(f"Warm start for {data.name!r} from the current model")
        members = tuple(
            fit_learners([own for own in learners if own.name in by_name], data, _ALL_ROWS, by_name)
        )
    ensemble = replace(earlier, members=members, limits=_limits(data, learners))
    chosen = BLEND if len(members) > 1 else members[0].name
    outputs = {
        chosen: ensemble.outputs(gate.table),
        CONSTANT: outputs_of([fit_constant(data)], gate.table)[0],
    }
    held_out = HeldOut(outputs, chosen, gate.truth, gate.table.row_counts(), data.classes)
    if ensemble.interval and len(gate) >= _LEAST_INTERVAL_ROWS:
        ensemble = replace(ensemble, interval=held_out.residual_interval())
    metrics: dict[str, Any] = _metrics(ensemble, data, held_out, metric) | {"warm_start": True}
    blend = dict(zip(by_name, ensemble.weights, strict=True))
    metrics["models"][chosen]["parameters"] = blend if chosen == BLEND else members[0].parameters
    return replace(ensemble, metrics=metrics)


def _limits(data: Dataset, learners: list[Learner]) -> tuple[float, float]:
    """The paper's method does not clip its predictions."""
    is_literal = any(learner.params.get("kernel") == "paper" for learner in learners)
    return (-np.inf, np.inf) if is_literal else limits_of(data.y)


def _metrics(ensemble: Ensemble, data: Dataset, held_out: HeldOut, metric: Metric) -> dict[str, Any]:
    shares = ensemble.importances(data.table.n_columns)
    columns = [
        {"name": data.table.columns.name(place), "title": None, "importance": float(shares[place])}
        for place in np.argsort(-shares, kind="stable")[:_COLUMNS_NAMED].tolist()
        if shares[place] > 0
    ]
    counts = {"labelled": len(data), "predicted": 0}
    return held_out.summary(metric, ensemble.interval) | counts | {"columns": columns}
