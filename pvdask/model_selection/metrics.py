"""How good outputs are, and how sure that is."""

from typing import Any

import numpy as np
from scipy.stats import binomtest

INTERVAL_LEVEL = 0.9

_MOST_POINTS = 1500
_BANDS = 6


def row_losses(outputs: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Squared errors, or for classes 1 for a wrong one."""
    if truth.shape[1] == 1:
        return (outputs - truth)[:, 0] ** 2
    return (outputs.argmax(axis=1) != truth.argmax(axis=1)).astype(float)


def score(outputs: np.ndarray, truth: np.ndarray) -> float:
    """RMSE, or the share of wrong classes."""
    mean = float(row_losses(outputs, truth).mean())
    return mean**0.5 if truth.shape[1] == 1 else mean


def score_with_interval(outputs: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    """The score, and its 95% confidence interval."""
    losses = row_losses(outputs, truth)
    if truth.shape[1] == 1:
        margin = 1.96 * losses.std() / np.sqrt(len(losses))
        low, high = np.sqrt(np.maximum([losses.mean() - margin, losses.mean() + margin], 0))
    else:
        low, high = binomtest(int(losses.sum()), len(losses)).proportion_ci(method="wilson")
    return {"score": score(outputs, truth), "low": float(low), "high": float(high)}


def residual_interval(outputs: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    """What to add to a prediction for its interval: the conformal quantiles of held-out residuals."""
    residuals = np.sort((truth - outputs)[:, 0])
    outside = max(int((len(residuals) + 1) * (1 - INTERVAL_LEVEL) / 2 + 1e-9) - 1, 0)
    return min(float(residuals[outside]), 0.0), max(float(residuals[-1 - outside]), 0.0)


def details(
    outputs: np.ndarray,
    constant: np.ndarray,
    truth: np.ndarray,
    observed: np.ndarray,
    classes: np.ndarray | None,
) -> dict[str, Any]:
    """What the report draws of held-out rows. `observed` counts each row's entries."""
    edges = np.unique(np.quantile(observed, np.arange(_BANDS) / _BANDS, method="lower"))
    bands = np.searchsorted(edges, observed, "right")
    by_observed = [
        {
            "from": int(observed[rows].min()),
            "to": int(observed[rows].max()),
            "rows": int(rows.sum()),
            "score": score(outputs[rows], truth[rows]),
            "constant": score(constant[rows], truth[rows]),
        }
        for rows in (bands == band for band in np.unique(bands))
    ]
    if classes is None:
        shown = slice(None, None, -(-len(truth) // _MOST_POINTS))
        points = {"actual": truth[shown, 0].tolist(), "predicted": outputs[shown, 0].tolist()}
        return {"by_observed": by_observed, "predicted_vs_actual": points}
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (truth.argmax(axis=1), outputs.argmax(axis=1)), 1)
    return {
        "by_observed": by_observed,
        "confusion": {"classes": list(map(str, classes)), "counts": counts.tolist()},
    }
