"""What models' outputs on held-out rows tell: a target's part of metrics.json, and prediction intervals."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pvdask.model_selection.metrics import Metric

INTERVAL_LEVEL = 0.9
_MOST_POINTS = 1500
_BANDS = 6


@dataclass(frozen=True, eq=False)
class HeldOut:
    # By model, the constant among them.
    outputs: dict[str, np.ndarray]
    chosen: str
    truth: np.ndarray
    # How many entries each row has.
    observed: np.ndarray
    classes: np.ndarray | None = None

    def residual_interval(self) -> tuple[float, float]:
        """What to add to a prediction for its interval: the conformal quantiles of the residuals."""
        residuals = np.sort((self.truth - self.outputs[self.chosen])[:, 0])
        outside = max(int((len(residuals) + 1) * (1 - INTERVAL_LEVEL) / 2 + 1e-9) - 1, 0)
        return min(float(residuals[outside]), 0.0), max(float(residuals[-1 - outside]), 0.0)

    def summary(self, metric: Metric, interval: tuple[float, float] | None) -> dict[str, Any]:
        summary: dict[str, Any] = {
            "title": None,
            "task": "regression" if self.classes is None else "classification",
            "measure": metric.name,
            "held_out": len(self.truth),
            "chosen": self.chosen,
            "models": {
                name: metric.with_interval(own, self.truth) | {"parameters": {}}
                for name, own in self.outputs.items()
            },
            "columns": [],
            "by_observed": self._by_observed(metric),
        }
        if interval:
            summary["interval"] = {"level": INTERVAL_LEVEL, "lower": interval[0], "upper": interval[1]}
        outputs = self.outputs[self.chosen]
        if self.classes is None:
            shown = slice(None, None, -(-len(outputs) // _MOST_POINTS))
            points = {"actual": self.truth[shown, 0].tolist(), "predicted": outputs[shown, 0].tolist()}
            return summary | {"predicted_vs_actual": points}
        counts = np.zeros((len(self.classes), len(self.classes)), int)
        np.add.at(counts, (self.truth.argmax(axis=1), outputs.argmax(axis=1)), 1)
        return summary | {"confusion": {"classes": list(map(str, self.classes)), "counts": counts.tolist()}}

    def _by_observed(self, metric: Metric) -> list[dict[str, Any]]:
        edges = np.unique(np.quantile(self.observed, np.arange(_BANDS) / _BANDS, method="lower"))
        bands = np.searchsorted(edges, self.observed, "right")
        return [
            {
                "from": int(self.observed[rows].min()),
                "to": int(self.observed[rows].max()),
                "rows": int(rows.sum()),
                "score": metric.score(self.outputs[self.chosen][rows], self.truth[rows]),
                "constant": metric.score(self.outputs["constant"][rows], self.truth[rows]),
            }
            for rows in (bands == band for band in np.unique(bands))
        ]
