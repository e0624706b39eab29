"""Fill the report's templates. They escape every value, and the page holds no script and loads nothing."""

import math
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pvdask import formatting
from pvdask.report import wording


def render_report(metrics: dict[str, Any]) -> str:
    return _templates().get_template("page.html").render(_with_nulls(metrics))


@cache
def _templates() -> Environment:
    from pvdask.report import charts  # Matplotlib is slow to import, and only a report needs it.

    templates = Environment(
        loader=PackageLoader("pvdask.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        charts=charts,
        measures=formatting.MEASURES,
        ranked_models=formatting.ranked_models,
        greater_is_better=formatting.GREATER_IS_BETTER,
    )
    templates.filters.update(wording.FILTERS, score=formatting.score_text, interval=formatting.interval_text)
    return templates


def _with_nulls(value: Any) -> Any:
    """Replace NaN and infinity by None, as metrics.json does, so that templates test for one thing."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_nulls(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
