"""`--probe` beside named items: the probe's pairs of one item, predicted and scored."""

from typing import Any

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.data.table import Part, Table
from pvdask.model_selection import metrics
from pvdask.parallel import progress
from pvdask.recommender.predictor import UNKNOWN
from pvdask.workflow.dataset import Dataset
from pvdask.workflow.prediction_files import prediction_slices
from pvdask.workflow.probe import Probe
from pvdask.workflow.run_model import TargetModel


def predict_probe(
    model: TargetModel, dataset: Dataset, probe: Probe, schema: pa.Schema
) -> tuple[pa.Table, dict[str, Any]]:
    """The lines, in the probe's order, and what they add to the target's metrics."""
    own = probe.pairs.items == model.name
    rows, truth = probe.rows[own], probe.truth[own]
    asked = np.zeros(dataset.table.n_rows, bool)
    asked[rows[rows != UNKNOWN]] = True
    # A last, empty row stands for every user whom the data lacks.
    nobody = Part(Block.from_dense(np.full((1, dataset.table.n_columns), np.nan)), 1)
    table = Table((*dataset.table.take(asked).parts, nobody), dataset.table.columns)
    lines = pa.concat_tables(prediction_slices(model, table, np.append(dataset.ids[asked], ""), schema))
    lines = lines.take(np.where(rows == UNKNOWN, asked.sum(), np.cumsum(asked)[rows] - 1))
    lines = lines.set_column(0, "row", pa.array(probe.pairs.users[own], pa.string()))

    account: dict[str, Any] = {"predicted": len(rows)}
    told = f"The probe has {len(rows):,} pairs of {model.name!r}"
    if (rated := ~np.isnan(truth)).any():
        predictions, truth = lines["prediction"].cast(pa.float64()).to_numpy()[rated], truth[rated]
        if model.classes is None:
            measure, scores = "RMSE", metrics.score_with_interval(predictions[:, None], truth[:, None])
        else:
            measure, scores = "error", {"score": float(np.mean(predictions != truth))}
        account["probe"] = scores | {"scored": len(truth)}
        told += f", and the {measure} on the {len(truth):,} with a known rating is {scores['score']:.4f}"
    progress.note(f"{told}.")
    return lines, account
