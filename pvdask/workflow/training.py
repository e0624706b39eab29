"""One target, from its labelled rows to its model and the account of how that was chosen."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pvdask.auto.comparison import BLEND, compare
from pvdask.auto.learners import (
    BUDGETED,
    CONSTANT,
    Examples,
    Member,
    constant_member,
    fit_members,
    outputs_of,
)
from pvdask.karma.base import STALE_FACTOR
from pvdask.karma.selection import limits_of
from pvdask.karma.sizing import sample_rows
from pvdask.model_selection import metrics as scoring
from pvdask.parallel import progress
from pvdask.workflow.dataset import Dataset
from pvdask.workflow.run_model import TargetModel, row_counts
from pvdask.workflow.settings import CLASSIFICATION, REGRESSION, ModelSettings
from pvdask.workflow.targets import Target

_ALL_ROWS = "all rows"
_COLUMNS_NAMED = 20
# With fewer rows in the gate, the earlier model's interval is the better estimate.
_LEAST_INTERVAL_ROWS = 200


@dataclass(frozen=True, eq=False)
class Trained:
    model: TargetModel
    # The target's part of metrics.json.
    metrics: dict[str, Any]


def examples_of(target: Target, rows: np.ndarray) -> Examples:
    n_classes = 0 if target.classes is None else len(target.classes)
    return Examples(target.features.take(rows).persist(), target.y[rows], n_classes, target.split_ids[rows])


def train(dataset: Dataset, target: Target, examples: Examples, settings: ModelSettings) -> Trained:
    """Compare the models on held-out rows, then refit the best on all."""
    with progress.stage(f"compare models for {target.name}"):
        comparison = compare(target.name, examples, settings)
    # A search that saw a full sample would only repeat itself. On fewer rows, the held-out ones add much.
    warm = len(examples.y) * 0.8 >= sample_rows(settings.effort)
    with progress.stage(f"refit {target.name}"):
        if comparison.chosen == BUDGETED:  # Its training rows have had their budget spent.
            members: tuple[Member, ...] = (comparison.members[BUDGETED],)
        else:
            earlier = comparison.members if warm else None
            members = tuple(fit_members(list(comparison.weights), examples, settings, _ALL_ROWS, earlier))
    truth, outputs = examples.truth[comparison.held_out], comparison.outputs
    kept = set(target.features.columns.names or ())
    model = TargetModel(
        target.name,
        target.classes,
        members,
        tuple(comparison.weights.values()),
        None if examples.n_classes else scoring.residual_interval(outputs[comparison.chosen], truth),
        limits_of(examples.y) if settings.kernel != "paper" else (-np.inf, np.inf),
        len(examples.y),
        tuple(name for name in dataset.names if name not in kept),
    )
    observed = row_counts(examples.table)[comparison.held_out]
    metrics = _metrics(dataset, target, model, outputs, comparison.chosen, truth, observed)
    for name, member in (comparison.members | {member.name: member for member in members}).items():
        metrics["models"][name] |= {"parameters": member.parameters, "seconds": comparison.seconds[name]}
    if BLEND in outputs:
        metrics["models"][BLEND]["parameters"] = comparison.blend
    return Trained(model, metrics | {"compared_on": comparison.n_rows})


def can_continue(earlier: TargetModel, target: Target, n_rows: int) -> bool:
    """Whether an earlier comparison of models still stands."""
    same_classes = np.array_equal(earlier.classes, target.classes)  # type: ignore[arg-type]
    learnt = all(member.estimator is not None for member in earlier.members)
    return same_classes and learnt and 1 / STALE_FACTOR <= n_rows / earlier.compared_rows <= STALE_FACTOR


def continue_from(
    earlier: TargetModel,
    dataset: Dataset,
    target: Target,
    examples: Examples,
    gate: Examples,
    settings: ModelSettings,
) -> Trained:
    """Refit an earlier model's members from where they stand, and score the result on the gate."""
    with progress.stage(f"refit {target.name}"):
        progress.note(f"Warm start for {target.name!r} from the current model")
        by_name = {member.name: member for member in earlier.members}
        members = tuple(fit_members(list(by_name), examples, settings, _ALL_ROWS, by_name))
    limits = limits_of(examples.y) if settings.kernel != "paper" else earlier.limits
    model = replace(earlier, members=members, limits=limits)
    chosen = BLEND if len(members) > 1 else members[0].name
    outputs = {
        chosen: model.outputs(gate.table),
        CONSTANT: outputs_of([constant_member(examples)], gate.table)[0],
    }
    if model.interval and len(gate.y) >= _LEAST_INTERVAL_ROWS:
        model = replace(model, interval=scoring.residual_interval(outputs[chosen], gate.truth))
    metrics = _metrics(dataset, target, model, outputs, chosen, gate.truth, row_counts(gate.table))
    blend = dict(zip(by_name, model.weights, strict=True))
    metrics["models"][chosen]["parameters"] = blend if chosen == BLEND else members[0].parameters
    return Trained(model, metrics | {"warm_start": True})


def _metrics(
    dataset: Dataset,
    target: Target,
    model: TargetModel,
    outputs: dict[str, np.ndarray],
    chosen: str,
    truth: np.ndarray,
    observed: np.ndarray,
) -> dict[str, Any]:
    metrics = {
        "title": dataset.store.titles.get(target.name),
        "task": REGRESSION if target.classes is None else CLASSIFICATION,
        "measure": "rmse" if target.classes is None else "error",
        "labelled": int(target.labelled.sum()),
        "held_out": len(truth),
        "chosen": chosen,
        "models": {
            name: scoring.score_with_interval(own, truth) | {"parameters": {}}
            for name, own in outputs.items()
        },
        "columns": _important_columns(dataset, target, model),
        **scoring.details(outputs[chosen], outputs[CONSTANT], truth, observed, target.classes),
    }
    if model.interval:
        metrics["interval"] = {
            "level": scoring.INTERVAL_LEVEL,
            "lower": model.interval[0],
            "upper": model.interval[1],
        }
    return metrics


def _important_columns(dataset: Dataset, target: Target, model: TargetModel) -> list[dict[str, Any]]:
    shares = np.zeros(target.features.n_columns)
    for weight, member in zip(model.weights, model.members, strict=True):
        shares += weight * getattr(member.estimator, "column_importances_", 0)
    ranked = [
        (target.features.columns.name(p), shares[p])
        for p in np.argsort(-shares, kind="stable")[:_COLUMNS_NAMED]
    ]
    return [
        {"name": name, "title": dataset.store.titles.get(name), "importance": float(share)}
        for name, share in ranked
        if share > 0
    ]
