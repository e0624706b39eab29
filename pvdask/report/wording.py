"""The templates' filters, which put numbers into words. Each takes None, for what was not measured."""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from dask.utils import format_bytes

from pvdask.formatting import UNMEASURED, duration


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
    """The share of the constant's error that the chosen model removes."""
    score, constant = (target["models"][name]["score"] for name in (target["chosen"], "constant"))
    return None if score is None or not constant else 1 - score / constant


def _or_unmeasured(write: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: UNMEASURED if value is None else write(value)


_WRITERS: dict[str, Callable[[Any], str]] = {
    "whole": "{:,.0f}".format,
    "number": number,
    "percent": percent,
    "moment": moment,
    "duration": duration,
    "bytes": format_bytes,
}
FILTERS: dict[str, Callable[..., Any]] = {
    "gain": gain,
    "settings": settings,
    **{name: _or_unmeasured(write) for name, write in _WRITERS.items()},
}
