"""The accuracy table: pvdask's defaults beside their peers, on the same splits."""

import warnings

import click
import numpy as np

import pvdask
from benchmarks.common import print_table
from benchmarks.datasets import TASKS, Split
from benchmarks.peers import PEERS


def karma(split: Split) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pvdask.PvdaskWarning)  # Some films have no training rating.
        model = pvdask.KarmaSVC() if split.classes else pvdask.KarmaSVR()
        return model.fit(split.X, split.y).predict(split.X_test)


METHODS = {"pvdask": karma, **PEERS}


def row(task: str, methods: tuple[str, ...], fold: int) -> list[str]:
    splits = list(TASKS[task](fold))
    cells = [task, splits[0].measure]
    for method in methods:
        results = [(split, METHODS[method](split)) for split in splits]
        scores = [split.score(predictions) for split, predictions in results if predictions is not None]
        cells.append(f"{np.mean(scores):.4g}" if scores else "")
    return cells


@click.command(help=__doc__)
@click.option("--task", "tasks", multiple=True, type=click.Choice(list(TASKS)), default=list(TASKS))
@click.option("--method", "methods", multiple=True, type=click.Choice(list(METHODS)), default=list(METHODS))
@click.option(
    "--fold", type=click.IntRange(0, 4), default=0, help="0 is the reported split. Develop on the others."
)
def main(tasks: tuple[str, ...], methods: tuple[str, ...], fold: int) -> None:
    print_table(["task", "measure", *methods], (row(task, methods, fold) for task in tasks))


if __name__ == "__main__":
    main()
