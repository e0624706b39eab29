"""From parts of metrics.json to plots. Each function gives None where there is nothing to draw."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

from pvdask.formatting import MEASURES, score_text
from pvdask.report.plot import Axis, Marks, Plot, Point

_MOST_DOTS = 600
_MOST_LEVELS = 12
_MOST_SOLVES = 30
_MOST_ROUNDS = 150
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def score_axis(target: dict[str, Any]) -> Axis | None:
    models = target["models"].values()
    ends = [model[key] for model in models for key in ("low", "score", "high") if model[key] is not None]
    return Axis.linear("", ends) if ends else None


def error_by_observed(target: dict[str, Any]) -> Plot | None:
    groups = [g for g in target.get("by_observed") or [] if None not in (g["score"], g["constant"])]
    if not groups:
        return None
    names = [f"{g['from']:,.0f}" + (f"–{g['to']:,.0f}" if g["to"] != g["from"] else "") for g in groups]
    if groups[-1]["to"] >= 1000:  # It would run into its neighbour.
        names[-1] = f"{groups[-1]['from']:,.0f}+"
    scores = [group[key] for group in groups for key in ("score", "constant")]
    plot = Plot(
        Axis.named("entries observed in the row", names), Axis.linear(MEASURES[target["measure"]], scores)
    )
    for key, style, name in [("constant", "baseline", "constant"), ("score", "model", target["chosen"])]:
        points = [(place, group[key]) for place, group in enumerate(groups)]
        hints = [f"{score_text(group[key], target)} on {group['rows']:,} held out" for group in groups]
        plot.marks.append(Marks(style, points, name, line=True, radius=3.5, hints=hints))
    return plot


def predicted_against_actual(target: dict[str, Any]) -> Plot | None:
    found = target.get("predicted_vs_actual") or {"actual": [], "predicted": []}
    pairs = [pair for pair in zip(found["actual"], found["predicted"], strict=True) if None not in pair]
    if not pairs:
        return None
    by_level = defaultdict(list)
    for actual, predicted in pairs:
        by_level[actual].append(predicted)
    levels = sorted(by_level)
    dots, means = _thinned(pairs, _MOST_DOTS), []
    if 1 < len(levels) <= min(_MOST_LEVELS, len(pairs) / 3):
        # Ratings would fall on a few lines, so they are spread sideways.
        spread = min(high - low for low, high in pairwise(levels)) / 2.5
        dots = [(x + spread * (i * _GOLDEN_RATIO % 1 - 0.5), y) for i, (x, y) in enumerate(dots)]
        means = [(level, fmean(by_level[level])) for level in levels]
    ends = [value for pair in [*dots, *means] for value in pair]
    marks = [
        Marks("baseline", [(min(ends),) * 2, (max(ends),) * 2], "perfect", line=True),
        Marks("cloud", dots, "held out, spread sideways" if means else "held out", radius=2.5),
        Marks("accent", means, "mean", line=True, radius=3.5),
    ]
    return Plot(Axis.linear("actual", ends), Axis.linear("predicted", ends), marks)


@dataclass(frozen=True)
class Solves:
    stage: str
    solver: str
    count: int
    plot: Plot


def convergence(solves: Sequence[dict[str, Any]]) -> list[Solves]:
    """One plot for a solver's solves in an outermost stage. A solve of one round has no curve."""
    groups = defaultdict(list)
    for solve in solves:
        if sum(value is not None for value in solve["values"]) > 1:
            outermost = solve["stage"].partition(": ")[0]
            groups[outermost, solve["solver"], solve["measure"], solve.get("goal")].append(solve)
    return [Solves(key[0], key[1], len(group), _rounds(group)) for key, group in groups.items()]


def goals_met(solves: Sequence[dict[str, Any]]) -> list[bool]:
    """For each solve that has a goal, whether it ended there."""
    ends = [(solve["values"][-1], solve["goal"]) for solve in solves if solve.get("goal") and solve["values"]]
    return [last is not None and last <= goal for last, goal in ends]


def history(versions: Sequence[dict[str, Any]], target: str) -> Plot | None:
    scored = [version for version in versions if target in version["scores"]]
    scores = [version["scores"][target] for version in scored]
    candidate, current = (
        [(place, score[key]) for place, score in enumerate(scores) if score[key] is not None]
        for key in ("candidate", "current")
    )
    if len(candidate) < 2:
        return None
    marks = [
        Marks("baseline", current, "the version then current", line=True, radius=3.5),
        Marks("model", candidate, "the new version", line=True, radius=3.5),
    ]
    y = Axis.linear(MEASURES[scores[-1]["measure"]], [score for _, score in candidate + current])
    return Plot(Axis.named("version", [version["version"] for version in scored]), y, marks)


def _rounds(solves: Sequence[dict[str, Any]]) -> Plot:
    measure, goal = solves[-1]["measure"], solves[-1].get("goal")
    lines = [_curve(solve) for solve in _thinned(solves, _MOST_SOLVES)]
    values, last_round = [value for line in lines for _, value in line], max(line[-1][0] for line in lines)
    x = Axis.linear("round", [0, last_round], whole=True)
    # A gap falls by orders of magnitude, whereas a debiased loss can be negative.
    plot = Plot(x, Axis.log(measure, [*values, goal]) if goal else Axis.linear(measure, values))
    for line in lines[:-1]:
        plot.marks.append(Marks("faint", line, "earlier solves", line=True))
    plot.marks.append(Marks("model", lines[-1], "last solve", line=True, radius=2.5 * (len(lines[-1]) < 40)))
    if goal:
        plot.marks.append(Marks("baseline", [(0, goal), (last_round, goal)], "goal", line=True))
    return plot


def _curve(solve: dict[str, Any]) -> list[Point]:
    """A logarithmic axis has no zero, so what is far below the goal is drawn at a thousandth of it."""
    least = solve["goal"] / 1000 if solve.get("goal") else -math.inf
    points = zip(solve["rounds"], solve["values"], strict=True)
    return _thinned([(x, max(y, least)) for x, y in points if y is not None], _MOST_ROUNDS)


def _thinned(items: Sequence[Any], most: int) -> list[Any]:
    """Evenly spaced, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[place * (len(items) - 1) // (most - 1)] for place in range(most)]
