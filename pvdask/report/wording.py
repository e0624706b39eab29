"""The templates' filters, which put numbers into words. Each takes None, for what was not measured."""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from dask.utils import format_bytes

from pvdask.formatting import (
    GREATER_IS_BETTER,
    MEASURES,
    UNMEASURED,
    chosen_by,
    duration,
    lists_text,
    ranked_models,
    validation_text,
)


def number(value: float) -> str:
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def percent(share: float) -> str:
    """With enough places to tell a little from none, and nearly all from all."""
    margin = min(abs(share), abs(1 - share))
    places = 0 if margin == 0 else min(max(-1 - math.floor(math.log10(margin)), 0), 4)
    return f"{share:.{places}%}"


def moment(stamp: str) -> str:
    try:
        when = datetime.fromisoformat(stamp)
    except ValueError:
        return stamp
    return f"{when.astimezone(UTC):%Y-%m-%d %H:%M} UTC" if when.tzinfo else f"{when:%Y-%m-%d %H:%M}"


def settings(value: Any) -> str:
    """A model's parameters, which may nest."""
    if isinstance(value, dict):
        return ", ".join(
            f"{key} ({settings(item)})" if isinstance(item, dict | list) else f"{key} {settings(item)}"
            for key, item in value.items()
            if item is not None
        )
    if isinstance(value, list):
        return "; ".join(map(settings, value))
    return number(value) if isinstance(value, float) else str(value)


def gain(target: dict[str, Any]) -> float | None:
    """The share of the constant's distance from a perfect score that the chosen model removes."""
    models = dict(ranked_models(target))
    score, constant = (models[name]["score"] for name in (target["chosen"], "constant"))
    perfect = chosen_by(target) in GREATER_IS_BETTER
    if score is None or constant is None or constant == perfect:
        return None
    return 1 - (score - perfect) / (constant - perfect)


def with_article(metric: str) -> str:
    name = MEASURES[metric] + " rate" * metric.endswith("error")
    return f"{'an' if name[0] in 'aeAMR' else 'a'} {name}"


def _or_unmeasured(write: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: UNMEASURED if value is None else write(value)


_WRITERS: dict[str, Callable[[Any], str]] = {
    "whole": "{:,.0f}".format,
    "number": number,
    "percent": percent,
    "per_thousand": lambda share: f"{1000 * share:,.{int(0 < share < 0.01)}f}",
    "moment": moment,
    "duration": duration,
    "bytes": format_bytes,
}
FILTERS: dict[str, Callable[..., Any]] = {
    "gain": gain,
    "chosen_by": chosen_by,
    "validation": validation_text,
    "lists": lists_text,
    "with_article": with_article,
    "settings": settings,
    **{name: _or_unmeasured(write) for name, write in _WRITERS.items()},
}
