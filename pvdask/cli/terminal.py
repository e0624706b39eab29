"""The table of scores that ends a run."""

from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from pvdask.formatting import MEASURES, interval_text, ranked_models, score_text
from pvdask.parallel.progress_display import make_console, printable


def print_scores(metrics: dict[str, Any]) -> None:
    """Every model's held-out score for each target, from the content of metrics.json."""
    simulated = " on simulated data" if metrics["data"]["simulated"] else ""
    table = Table(
        Column("target", overflow="fold"),
        Column("held out", justify="right", no_wrap=True),
        Column("model", no_wrap=True),
        Column("score", justify="right", no_wrap=True),
        Column("95% interval", no_wrap=True),
        title=f"Held-out scores{simulated} (lower is better; * is the model kept)",
        title_justify="left",
        title_style="bold",
        box=box.HORIZONTALS,
        show_edge=False,
        pad_edge=False,
        min_width=72,
    )
    for name, target in metrics["targets"].items():
        label = f"{name} {target.get('title') or ''}".strip()
        table.add_row(
            Text(printable(label)), f"{target['held_out']:,}", *_score_cells(target), end_section=True
        )
    console = make_console()
    console.line()
    console.print(table)


def _score_cells(target: dict[str, Any]) -> list[Text]:
    """Three cells of one line a model, so that a long title can wrap beside them."""
    lines = []
    for name, model in ranked_models(target):
        mark, style = ("*", "bold green") if name == target["chosen"] else (" ", "")
        score = f"{MEASURES[target['measure']]} {score_text(model['score'], target)}"
        lines.append([Text(cell, style) for cell in (f"{mark} {name}", score, interval_text(model, target))])
    return [Text("\n").join(cells) for cells in zip(*lines, strict=True)]
