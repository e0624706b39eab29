"""The part of metrics.json for every item at once. Its counts are of ratings."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pvdask.data.table import Table
from pvdask.model_selection import metrics
from pvdask.recommender.fitting import Fitted, RatedPairs
from pvdask.recommender.predictor import BLEND, CONSTANT, FACTORS, KARMA, UNKNOWN, Predictor
from pvdask.workflow.run_model import row_counts
from pvdask.workflow.settings import REGRESSION


@dataclass(frozen=True, eq=False)
class Predicted:
    """Some pairs with every model's predictions. A pair's rating is NaN where it is not known."""

    pairs: RatedPairs
    by_model: dict[str, np.ndarray]
    chosen: str
    fallback: np.ndarray
    # How many ratings of the pair's user the models saw.
    observed: np.ndarray

    @classmethod
    def of(cls, predictor: Predictor, table: Table, pairs: RatedPairs) -> "Predicted":
        scores = predictor.pair_scores(table, pairs.rows, pairs.items)
        observed = np.where(pairs.rows == UNKNOWN, 0, row_counts(table)[pairs.rows])
        return cls(pairs, scores.predictions(predictor), predictor.chosen, scores.fallback, observed)

    @property
    def predictions(self) -> np.ndarray:
        return self.by_model[self.chosen]

    @property
    def rated(self) -> np.ndarray:
        return ~np.isnan(self.pairs.ratings)

    def interval(self) -> tuple[float, float]:
        return metrics.residual_interval(self.predictions[:, None], self.pairs.ratings[:, None])


def describe(scored: Predicted, fitted: Fitted, interval: tuple[float, float]) -> dict[str, Any]:
    rated, parameters = scored.rated, _parameters(fitted.predictor)
    truth, outputs = (
        scored.pairs.ratings[rated, None],
        {name: own[rated, None] for name, own in scored.by_model.items()},
    )
    models = {
        name: metrics.score_with_interval(own, truth) | {"parameters": parameters.get(name, {})}
        for name, own in outputs.items()
    }
    for name, seconds in fitted.seconds.items():
        models[name]["seconds"] = seconds
    return {
        "title": None,
        "task": REGRESSION,
        "measure": "rmse",
        "held_out": len(truth),
        "chosen": scored.chosen,
        "models": models,
        "columns": [],
        **metrics.details(outputs[scored.chosen], outputs[CONSTANT], truth, scored.observed[rated], None),
        "interval": {"level": metrics.INTERVAL_LEVEL, "lower": interval[0], "upper": interval[1]},
    }


def _parameters(predictor: Predictor) -> dict[str, dict[str, Any]]:
    setting = predictor.ridges.setting
    karma = {"degree": setting.degree, "alpha": setting.alpha, "centres": predictor.pool.users.n_rows}
    others = {FACTORS: predictor.factors.parameters, BLEND: predictor.weights} if predictor.factors else {}
    return {KARMA: karma, **others}  # type: ignore[dict-item]
