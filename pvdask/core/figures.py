"""How times and scores are written for people, alike in the terminal and in the report."""

import math
from typing import Any

MEASURES = {"rmse": "RMSE", "error": "error"}


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2g} s" if seconds >= 0.01 else "0 s"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def score_digits(target: dict[str, Any]) -> int:
    """Decimal places for all of a target's scores: enough for three figures of the best, four from 1 up."""
    best = min(model["score"] for model in target["models"].values())
    if target["measure"] == "error" or not 0 < best < math.inf:
        return 3
    magnitude = math.floor(math.log10(best))
    return max(3 - magnitude, 0) if magnitude >= 0 else min(2 - magnitude, 12)
