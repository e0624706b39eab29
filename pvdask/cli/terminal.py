"""The tables of scores that end a command."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from pvdask.formatting import (
    DIAGNOSTICS,
    GREATER_IS_BETTER,
    MEASURES,
    chosen_by,
    counts_text,
    interval_text,
    lists_text,
    ranked_models,
    result_texts,
    score_text,
    validation_text,
)
from pvdask.parallel.progress_display import make_console, printable


def print_scores(metrics: dict[str, Any]) -> None:
    """Every model's held-out score for each target, from the content of metrics.json."""
    simulated = " on simulated data" if metrics["data"]["simulated"] else ""
    if targets := {
        name: target for name, target in metrics["targets"].items() if target.get("task") != "ranking"
    }:
        _print_targets(targets, simulated)
    for lists in filter(None, (target.get("lists") for target in metrics["targets"].values())):
        _print_lists(lists, simulated)


def _print_lists(lists: dict[str, Any], simulated: str) -> None:
    baselines = {name: model["scores"] for name, model in lists["models"].items() if name != lists["chosen"]}
    table = _table(f"Held-out scores of lists{simulated}", "metric", "score", "95% interval", *baselines)
    lines = [
        [
            *_metric_line(metric, result, lists),
            *(score_text(scores[metric]["score"], lists, metric) for scores in baselines.values()),
        ]
        for metric, result in lists["models"][lists["chosen"]]["scores"].items()
    ]
    table.columns[0].header = "ordered by"
    table.add_row(lists["chosen"], *_cells(lines))
    console = make_console()
    console.line()
    console.print(table)
    console.print(Text(lists_text(lists)))


def _print_targets(targets: dict[str, Any], simulated: str) -> None:
    choosers = " and ".join(dict.fromkeys(_with_direction(chosen_by(target)) for target in targets.values()))
    models = _table(
        f"Held-out scores{simulated} (* is the model kept)", "held out", "model", "score", "95% interval"
    )
    kept = _table("The kept model by every metric", "metric", "score", "95% interval", "constant")
    for name, target in targets.items():
        label = Text(printable(f"{name} {target.get('title') or ''}".strip()))
        models.add_row(label, f"{target['held_out']:,}", *_score_cells(target), end_section=True)
        if scores := target["models"][target["chosen"]].get("scores"):
            constant = target["models"]["constant"]["scores"]
            lines = [
                [*_metric_line(metric, result, target), score_text(constant[metric]["score"], target, metric)]
                for metric, result in scores.items()
            ]
            kept.add_row(label, *_cells(lines), end_section=True)
    console = make_console()
    console.line()
    console.print(models)
    if kept.row_count:
        notes = dict.fromkeys(filter(None, map(validation_text, targets.values())))
        console.print(Text(" ".join([f"Chosen by {choosers}.", *notes])))
        console.line()
        console.print(kept)


def print_evaluation(found: dict[str, dict[str, Any]]) -> None:
    """From what `evaluate_source` returns."""
    console = make_console()
    for name, target in found.items():
        _print_results(console, f"Scores of {name}", "rows", [("all", target)], target)
        for column, subgroups in target.get("subgroups", {}).items():
            _print_results(
                console, f"{name} by {column}", column, [(own["value"], own) for own in subgroups], target
            )
        if account := target.get("recalibration"):
            title = (
                f"{name} on held-out rows, before and after recalibrating on {account['fitted_on']:,} others"
            )
            _print_results(
                console, title, "model", [(when, account[when]) for when in ("before", "after")], target
            )
        notes = {
            f"The positive class is {target.get('positive')!r}.": target.get("positive"),
            "Errors are in days.": target.get("dates"),
            f"Intervals are meant to cover {target.get('level', 0):.0%}.": "covered" in target["scores"],
        }
        console.print(Text(printable(" ".join(note for note, holds in notes.items() if holds))))


def _print_results(
    console: Console,
    title: str,
    heading: str,
    parts: list[tuple[str, dict[str, Any]]],
    target: dict[str, Any],
) -> None:
    table = _table(Text(printable(title), "bold"), "metric", "score", "95% interval")
    table.columns[0].header = Text(printable(heading))
    for label, part in parts:
        lines = [
            [(MEASURES | DIAGNOSTICS)[name], *result_texts(name, result, target)]
            for name, result in part["scores"].items()
        ]
        few = ["too few to trust" if lines else "too few to score"] if part.get("few") else []
        about = Text("\n".join([printable(label), counts_text(part), *few]))
        table.add_row(about, *_cells(lines), end_section=True)
    console.line()
    console.print(table)


def _table(title: str | Text, *headings: str) -> Table:
    numeric = ("held out", "rows", "score", "constant", "popular")
    return Table(
        Column("target", overflow="fold"),
        *(
            Column(heading, justify="right" if heading in numeric else "left", no_wrap=True)
            for heading in headings
        ),
        title=title,
        title_justify="left",
        title_style="bold",
        box=box.HORIZONTALS,
        show_edge=False,
        pad_edge=False,
        min_width=72,
    )


def _with_direction(metric: str) -> str:
    return f"{MEASURES[metric]} ({'higher' if metric in GREATER_IS_BETTER else 'lower'} is better)"


def _metric_line(metric: str, scores: dict[str, Any], target: dict[str, Any]) -> list[str]:
    return [
        MEASURES[metric],
        score_text(scores["score"], target, metric),
        interval_text(scores, target, metric),
    ]


def _cells(lines: list[list[str]]) -> list[str]:
    return ["\n".join(cells) for cells in zip(*lines, strict=True)]


def _score_cells(target: dict[str, Any]) -> list[Text]:
    """Three cells of one line a model, so that a long title can wrap beside them."""
    lines = []
    for name, model in ranked_models(target):
        mark, style = ("*", "bold green") if name == target["chosen"] else (" ", "")
        name += " (dropped)" * ("dropped_after" in model)
        score = f"{MEASURES[chosen_by(target)]} {score_text(model['score'], target)}"
        lines.append([Text(cell, style) for cell in (f"{mark} {name}", score, interval_text(model, target))])
    return [Text("\n").join(cells) for cells in zip(*lines, strict=True)]
