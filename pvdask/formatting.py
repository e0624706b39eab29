"""How times and scores are written for people, alike in the terminal, the dashboard and the report."""

import math
import re
from datetime import date, timedelta
from numbers import Real
from typing import Any

from pvdask.exceptions import InputError

MEASURES = {
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "log_loss": "log loss",
    "brier": "Brier score",
    "auc": "AUC",
    "average_precision": "average precision",
    "error": "error",
    "balanced_error": "balanced error",
    "ndcg": "nDCG",
    "recall": "recall",
    "coverage": "coverage",
}
# What `pvdask evaluate` measures beside the metrics of a named target.
DIAGNOSTICS = {
    "observed": "mean observed",
    "predicted": "mean predicted",
    "intercept": "calibration intercept",
    "slope": "calibration slope",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "precision": "precision",
    "covered": "interval coverage",
    "below": "below the interval",
    "above": "above the interval",
    "width": "interval width",
}
GREATER_IS_BETTER = ("r2", "auc", "average_precision", "ndcg", "recall", "coverage")
_IN_TARGET_UNITS = ("rmse", "mae")
_UNIT_SECONDS = {"d": 86_400, "h": 3600, "min": 60, "m": 60, "s": 1}
UNMEASURED = "n/a"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2g} s" if seconds >= 0.01 else "0 s"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def as_seconds(limit: Any, name: str) -> float:
    """From seconds, a timedelta, or text such as "90", "10m" or "1h30m"."""
    seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
    if isinstance(limit, str):
        part = rf"(\d+(?:\.\d+)?) *({'|'.join(_UNIT_SECONDS)}|$) *"
        if re.fullmatch(f"(?:{part})+", limit):
            seconds = sum(float(n) * _UNIT_SECONDS.get(unit, 1) for n, unit in re.findall(part, limit))
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        raise InputError(
            f"{name} is {limit!r}. Give seconds above zero, or a time such as 90s, 10m or 1h30m."
        )
    return float(seconds)


def is_measured(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def chosen_by(target: dict[str, Any]) -> str:
    """The metric that chose the model, which is `measure` unless the target names another."""
    return target.get("chosen_by", target["measure"])


def ranked_models(target: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """A target's models from metrics.json, best first, each with its score by the metric that chose.

    Those that were dropped early come last, since their scores are of fewer rows.
    """
    metric = chosen_by(target)
    sign = -1 if metric in GREATER_IS_BETTER else 1
    models = [
        (name, model | model.get("scores", {}).get(metric, {})) for name, model in target["models"].items()
    ]

    def rank(model: dict[str, Any]) -> tuple[bool, float]:
        return "dropped_after" in model, sign * model["score"] if is_measured(model["score"]) else math.inf

    return sorted(models, key=lambda pair: rank(pair[1]))


def score_text(value: float | None, target: dict[str, Any], metric: str | None = None) -> str:
    """Scores in a target's units get the same places: three figures of the best, or four from 1 up."""
    if value is None or not is_measured(value):
        return UNMEASURED
    metric, model = metric or chosen_by(target), ranked_models(target)[0][1]
    best = model.get("scores", {}).get(metric, model)["score"]
    if metric not in _IN_TARGET_UNITS or not is_measured(best) or best <= 0:
        return f"{value:,.3f}"
    magnitude = math.floor(math.log10(best))
    if not -6 <= magnitude < 12:
        return f"{value:.3g}"
    return f"{value:,.{max(3 - magnitude, 0) if magnitude >= 0 else 2 - magnitude}f}"


def interval_text(model: dict[str, Any], target: dict[str, Any], metric: str | None = None) -> str:
    if not (is_measured(model["low"]) and is_measured(model["high"])):
        return UNMEASURED
    return f"{score_text(model['low'], target, metric)} to {score_text(model['high'], target, metric)}"


def result_texts(name: str, result: dict[str, Any], target: dict[str, Any]) -> tuple[str, str]:
    """A metric's or a diagnostic's score and interval, in the places that suit an evaluated target."""
    scores = target["scores"]
    scale = {"measure": next(iter(scores)), "models": {"": {"scores": scores}}}

    def text(value: float | None) -> str:
        if value is None or not is_measured(value):
            return UNMEASURED
        if name not in DIAGNOSTICS:
            return score_text(value, scale, name)
        if name in ("observed", "predicted") and target.get("dates"):
            return str(date(1970, 1, 1) + timedelta(round(value)))
        if "rmse" in scores and name in ("observed", "predicted", "intercept", "width"):
            return score_text(value, scale, "rmse")
        if name in ("intercept", "slope"):
            return f"{value:,.2f}"
        return f"{value:.{2 if 0 < (result['score'] or 0) < 0.05 else 1}%}"

    low, high = text(result["low"]), text(result["high"])
    return text(result["score"]), UNMEASURED if UNMEASURED in (low, high) else f"{low} to {high}"


def counts_text(found: dict[str, Any]) -> str:
    """An evaluation's rows, and their groups if those are fewer."""
    rows, groups = found["rows"], found.get("groups", found["rows"])
    about = "about " * found.get("groups_are_estimated", False)
    return f"{rows:,} row{'s' * (rows != 1)}" + f" in {about}{groups:,} group{'s' * (groups != 1)}" * (
        groups < rows
    )


def validation_text(target: dict[str, Any]) -> str:
    """What the held-out rows were, unless they were plain rows drawn at random."""
    how = target.get("validation") or {}
    sentences = {
        "Models were judged on later rows than they were fitted on.": how.get("time"),
        f"No split parted any of the {how.get('groups') or 0:,} groups.": how.get("groups"),
        "Each user's latest ratings were held out.": how.get("latest"),
        "Scores are weighted.": how.get("weighted"),
        "Errors are in days.": target.get("dates"),
        f"The positive class is {target.get('positive')!r}.": target.get("positive"),
    }
    if (score := target.get("without_outliers")) is not None:
        sentences[f"Without the rows that were not learnt, the score is {score:.4g}."] = True
    if (new := target.get("new_subjects")) and is_measured(new["score"]):
        sentences[
            f"The rows come in {new['clusters']:,} clusters, as if each subject had several. On new subjects "
            f"the {MEASURES[chosen_by(target)]} is {score_text(new['score'], target)} "
            f"({interval_text(new, target)})."
        ] = True
    return " ".join(sentence for sentence, holds in sentences.items() if holds)


def lists_text(lists: dict[str, Any]) -> str:
    """What the scores of lists are of."""
    liked = "" if lists["liked_from"] is None else f" rated at least {lists['liked_from']:.3g}"
    which = "each user's latest tenth" if lists["holdout"] == "latest" else "a random tenth"
    if days := lists.get("period_days"):
        which = f"the latest tenth, of about {days:.2g} days" if days < 100 else "the latest tenth"
    again = ", even one that the user had before" * lists.get("scores_repeats", False)
    usual = " Usual is each user's own items, the latest counting most." * ("usual" in lists["models"])
    return (
        f"Lists of {lists['top']:,} for {lists['held_out']:,} users. A hit is an item{liked} among the "
        f"held-out events, {which}{again}.{usual} Coverage is the share of all items that are in some list."
    )
