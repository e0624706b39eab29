"""A run on named targets: an Auto estimator for each, and a prediction wherever a target is missing."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pvdask.auto.annotations import Annotation, annotated
from pvdask.auto.ensemble import Ensemble
from pvdask.auto.learners import AUTO, LEARNERS, make_learners
from pvdask.auto.objective import Objective, pose
from pvdask.auto.time_limit import TimeLimit
from pvdask.auto.training import can_warm_start, train, warm_start
from pvdask.data.block import Block
from pvdask.data.dataset import Dataset
from pvdask.data.table import Part, Table
from pvdask.exceptions import InputError
from pvdask.io.predictions import write_slices
from pvdask.io.readers.pairs import Pairs
from pvdask.io.store.store import Store
from pvdask.model_selection.learner import Learner
from pvdask.model_selection.metrics import ERROR, RMSE, Scorer
from pvdask.model_selection.splitters import RowSplitter
from pvdask.parallel import checkpoint, deadline, progress
from pvdask.recommender.predictor import UNKNOWN
from pvdask.workflow.models import FittedRun
from pvdask.workflow.output import PREDICTIONS, Outcome
from pvdask.workflow.probe import Probe
from pvdask.workflow.promotion import Verdict, judge
from pvdask.workflow.settings import ModelSettings, RunSettings
from pvdask.workflow.targets import StoredTable, find_annotations, find_targets

# A time limit keeps this much for saving the model and drawing the report.
_OUTPUT_SECONDS = 5.0
# Of a time limit. The rest is for a smaller fit, should the warm start not finish.
_WARM_SHARE = 0.7


def learn_columns(
    store: Store,
    settings: RunSettings,
    pairs: Pairs | None,
    current: object,
    warm: bool,
    folder: Path,
    started: float,
) -> Outcome:
    """Writes the predictions into `folder`.

    `pairs` are the probe's. `current` is a registry's model, and `warm` says that its settings are these.
    A time limit counts from `started`.
    """
    probe = Probe.hidden_in(store, pairs) if pairs else None
    wanted, hidden = settings.targets + settings.attributes, probe.layers if probe else ()
    stored = StoredTable.of(store, wanted, settings.columns_are_items, hidden)
    targets = find_targets(stored, settings)
    earlier = {model.name: model for model in current.models} if isinstance(current, FittedRun) else {}

    # Every target is checked before any is learnt.
    annotations = find_annotations(stored, settings)
    problems = [_pose(target, annotations, settings) for target in targets]

    models, verdicts = [], {}
    for target in targets:
        missing = int(np.isnan(target.y).sum())
        limit = _share_of_time(settings, started, len(problems), missing)
        with checkpoint.within(target.name):
            model, verdict = _learn(*problems.pop(0), settings, earlier.get(target.name), warm, limit)
        features = set(target.table.columns.names or ())
        models.append(replace(model, withheld=tuple(name for name in stored.names if name not in features)))
        model.metrics.update(
            title=store.titles.get(target.name), labelled=len(target) - missing, predicted=missing
        )
        for column in model.metrics["columns"]:
            column["title"] = store.titles.get(column["name"])
        if verdict:
            verdicts[target.name] = verdict
    run = FittedRun(tuple(models), stored.table.columns, store.options.to_dict(), store.columns.ratings)

    def slices() -> Iterator[pa.Table]:
        for model, target in zip(models, targets, strict=True):
            if probe and target.name not in stored.attributes:
                yield _predict_probe(run, model, stored, probe)
            else:
                rows = np.isnan(target.y)
                yield from run.lines(model, stored.table.take(rows), stored.ids[rows])

    with progress.stage("predict"):
        write_slices(slices(), run.schema, folder / PREDICTIONS)
    return Outcome(run, {model.name: model.metrics for model in models}, verdicts)


def _pose(
    target: Dataset, annotations: list[Annotation | None], settings: RunSettings
) -> tuple[Dataset, list[Learner], Objective]:
    flags, judging, labelled = settings.model, settings.judging, ~np.isnan(target.y)
    if flags.copies and judging.group:
        raise InputError("--copies and --group each say which rows belong together. Give one of them.")
    data = annotated(target.take(labelled), labelled, *annotations)
    learners = make_learners(_models(flags, data), data, flags.effort, flags.seed)
    posed, objective = pose(data, learners, judging.metric, judging.class_weight, judging.threshold)
    if posed.classes is not None and objective.threshold:
        progress.note(
            f"Rows are predicted to be {str(posed.classes[1])!r} from a probability of "
            f"{objective.threshold:.3g} up."
        )
    # Workers hold one target's rows at a time.
    rows = data.row_weights > 0
    return replace(posed, table=data.table.take(rows)), learners, objective


def _share_of_time(settings: RunSettings, started: float, n_targets: int, missing: int) -> TimeLimit | None:
    """For the first of the targets that are left."""
    if (seconds := settings.judging.time_limit) is None:
        return None
    left = started + seconds - min(_OUTPUT_SECONDS, seconds / 8) - deadline.now()
    return TimeLimit(seconds, deadline.now() + left / n_targets, missing)


def _learn(
    labelled: Dataset,
    learners: list[Learner],
    objective: Objective,
    settings: RunSettings,
    current: Ensemble | None,
    warm: bool,
    limit: TimeLimit | None,
) -> tuple[Ensemble, Verdict | None]:
    splitter = RowSplitter(settings.model.seed)
    gated = splitter.gate(labelled) if settings.registry else np.zeros(len(labelled), bool)
    data, gate = labelled.take(splitter.training(labelled, gated)).persist(), labelled.take(gated).persist()
    model = None
    if warm and current and len(gate) and can_warm_start(current, data, learners):
        refit = partial(warm_start, current, data, learners, objective, gate)
        model = limit.attempt(refit, _WARM_SHARE) if limit else refit()
        if limit and not model:
            limit.cuts.append("gave up a warm start")
    model = model or train(data, learners, objective, splitter, limit)
    return model, judge(model, current, gate, objective.metric) if settings.registry else None


def _models(flags: ModelSettings, data: Dataset) -> dict[str, dict[str, Any]]:
    """The flags, as the `models` of an Auto estimator."""
    machine = "karma-svc" if data.n_classes else "karma-svr"
    asked = {machine if name.startswith("karma-sv") else name for name in flags.models} - {AUTO}
    special = ["budgeted"] * (flags.budget is not None) + ["noisy-kernel"] * (flags.copies is not None)
    if len(special) + bool(asked) > 1:
        raise InputError("--budget, --copies and --model each choose the model. Give one of them.")
    if special:
        return {special[0]: {"budget": flags.budget} if flags.budget is not None else {}}
    models = {
        name: {key: getattr(flags, key) for key in kind.hyperparameters if hasattr(flags, key)}
        for name, kind in LEARNERS.items()
        if (name in asked if asked else kind.is_default and kind.hyperparameters)
    }
    if "sgd" in models and asked != {"sgd"}:
        del models["sgd"]["alpha"]  # Beside a kernel, --alpha is the kernel's.
    return models if asked else models | {AUTO: {}}


def _predict_probe(run: FittedRun, model: Ensemble, stored: StoredTable, probe: Probe) -> pa.Table:
    """The probe's pairs of one item, in the probe's order. Their score joins the model's metrics."""
    own = probe.pairs.items == model.name
    rows, truth = probe.rows[own], probe.truth[own]
    asked = np.zeros(stored.table.n_rows, bool)
    asked[rows[rows != UNKNOWN]] = True
    # A last, empty row stands for every user whom the data lacks.
    nobody = Part(Block.from_dense(np.full((1, stored.table.n_columns), np.nan)), 1)
    table = Table((*stored.table.take(asked).parts, nobody), stored.table.columns)
    lines = pa.concat_tables(run.lines(model, table, np.append(stored.ids[asked], "")))
    lines = lines.take(np.where(rows == UNKNOWN, asked.sum(), np.cumsum(asked)[rows] - 1))

    model.metrics["predicted"] = len(rows)
    told = f"The probe has {len(rows):,} pairs of {model.name!r}"
    if (rated := ~np.isnan(truth)).any():
        predictions, truth = lines["prediction"].cast(pa.float64()).to_numpy()[rated], truth[rated]
        if model.classes is None:
            measure, scores = (
                "RMSE",
                Scorer.unweighted(truth[:, None]).with_interval(RMSE, predictions[:, None]),
            )
        else:
            measure, scores = ERROR.name, {"score": float(np.mean(predictions != truth))}
        model.metrics["probe"] = scores | {"scored": len(truth)}
        told += f", and the {measure} on the {len(truth):,} with a known rating is {scores['score']:.4f}"
    progress.note(f"{told}.")
    return lines.set_column(0, "row", pa.array(probe.pairs.users[own], pa.string()))
