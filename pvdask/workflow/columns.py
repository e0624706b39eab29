"""Learning named targets: one model each, and a prediction wherever a target is missing."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from pvdask.io.readers.pairs import Pairs
from pvdask.io.store.store import Store
from pvdask.model_selection.splitters import in_gate
from pvdask.parallel import checkpoint, progress
from pvdask.workflow import promotion, training
from pvdask.workflow.dataset import Dataset
from pvdask.workflow.outcome import Outcome
from pvdask.workflow.output import PREDICTIONS
from pvdask.workflow.prediction_files import prediction_schema, prediction_slices, write_slices
from pvdask.workflow.probe import Probe
from pvdask.workflow.probed_targets import predict_probe
from pvdask.workflow.run_model import RunModel, TargetModel
from pvdask.workflow.settings import RunSettings
from pvdask.workflow.targets import Target, find_targets


def learn_columns(
    store: Store, settings: RunSettings, pairs: Pairs | None, current: object, warm: bool, folder: Path
) -> Outcome:
    """Writes the predictions into `folder`.

    `pairs` are the probe's. `current` is a registry's model, and `warm` says that its settings are these.
    """
    probe = Probe.hidden_in(store, pairs) if pairs else None
    wanted, hidden = settings.targets + settings.attributes, probe.layers if probe else ()
    dataset = Dataset.of(store, wanted, settings.columns_are_items, hidden)
    targets = find_targets(dataset, settings)
    earlier = {model.name: model for model in current._models} if isinstance(current, RunModel) else {}
    models, metrics, verdicts = [], {}, {}
    for target in targets:
        with checkpoint.within(target.name):
            trained, verdict = _learn(dataset, target, settings, earlier.get(target.name), warm)
        models.append(trained.model)
        metrics[target.name] = trained.metrics | {"predicted": int((~target.labelled).sum())}
        if verdict:
            verdicts[target.name] = verdict
    with progress.stage("predict"):
        schema = prediction_schema(models)

        def slices() -> Iterator[pa.Table]:
            for model, target in zip(models, targets, strict=True):
                if probe and target.name not in dataset.attributes:
                    lines, account = predict_probe(model, dataset, probe, schema)
                    metrics[target.name] |= account
                    yield lines
                else:
                    rows = ~target.labelled
                    yield from prediction_slices(model, dataset.table.take(rows), dataset.ids[rows], schema)

        write_slices(slices(), schema, folder / PREDICTIONS)
    return Outcome(
        RunModel(tuple(models), dataset.table.columns, store.options.to_dict(), store.columns.ratings),
        metrics,
        verdicts,
    )


def _learn(
    dataset: Dataset, target: Target, settings: RunSettings, current: TargetModel | None, warm: bool
) -> tuple[training.Trained, promotion.Verdict | None]:
    gated = in_gate(target.split_ids) if settings.registry else np.zeros(len(target.y), bool)
    examples = training.examples_of(target, target.labelled & ~gated)
    gate_rows = training.examples_of(target, target.labelled & gated)
    if warm and current and len(gate_rows.y) and training.can_continue(current, target, len(examples.y)):
        trained = training.continue_from(current, dataset, target, examples, gate_rows, settings.model)
    else:
        trained = training.train(dataset, target, examples, settings.model)
    return trained, promotion.judge(trained.model, current, gate_rows) if settings.registry else None
