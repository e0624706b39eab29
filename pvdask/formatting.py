"""How times and scores are written for people, alike in the terminal, the dashboard and the report."""

import math
from typing import Any

MEASURES = {"rmse": "RMSE", "error": "error"}
UNMEASURED = "n/a"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2g} s" if seconds >= 0.01 else "0 s"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def is_measured(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def ranked_models(target: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """A target's models from metrics.json, best first."""
    models = target["models"].items()
    return sorted(models, key=lambda item: item[1]["score"] if is_measured(item[1]["score"]) else math.inf)


def score_text(value: float | None, target: dict[str, Any]) -> str:
    """All of a target's scores get the same places: three figures of the best, or four from 1 up."""
    if value is None or not is_measured(value):
        return UNMEASURED
    best = ranked_models(target)[0][1]["score"]
    if target["measure"] == "error" or not is_measured(best) or best <= 0:
        return f"{value:,.3f}"
    magnitude = math.floor(math.log10(best))
    if not -6 <= magnitude < 12:
        return f"{value:.3g}"
    return f"{value:,.{max(3 - magnitude, 0) if magnitude >= 0 else 2 - magnitude}f}"


def interval_text(model: dict[str, Any], target: dict[str, Any]) -> str:
    if not (is_measured(model["low"]) and is_measured(model["high"])):
        return UNMEASURED
    return f"{score_text(model['low'], target)} to {score_text(model['high'], target)}"
