"""What a user waits for on a small job: one row's prediction, `pvdask predict`, and the first run."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import lightgbm
import pandas as pd

import pvdask
from benchmarks.common import data_folder, median_seconds, print_table, timed

TRAINING_ROWS, NEW_ROWS = 2000, 100


def split(name: str, numbers_only: bool = False) -> tuple[pd.DataFrame, pd.Series, pd.DataFrame]:
    """Training rows, their targets and new rows. Text becomes categories, which both sides accept."""
    frame = pd.read_parquet(data_folder() / f"tables/{name}.parquet").sample(frac=1, random_state=0)
    X = frame.drop(columns="target")
    X = X.select_dtypes("number") if numbers_only else X
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    X.columns = [f"column_{place}" for place in range(X.shape[1])]  # LightGBM refuses some characters.
    training = slice(NEW_ROWS, NEW_ROWS + TRAINING_ROWS)
    return X.iloc[training], frame.target.iloc[training], X.iloc[:NEW_ROWS]


def one_row(name: str, numbers_only: bool) -> Iterator[list[str]]:
    X, y, new = split(name, numbers_only)
    rows = [new.iloc[[place]] for place in range(len(new))]
    peer = lightgbm.LGBMRegressor(n_jobs=1, verbose=-1).fit(X, y)

    def predict_each(model: Any) -> None:
        for row in rows:
            model.predict(row)

    for model in (pvdask.AutoRegressor(), pvdask.KarmaSVR()):
        seconds = median_seconds(partial(predict_each, model.fit(X, y)), partial(predict_each, peer), runs=5)
        work = f"one row of {name}{', numbers only' * numbers_only}: {type(model).__name__}"
        yield _line(work, "one LightGBM model of 100 trees", *(own / len(rows) for own in seconds))


def predict_command(folder: Path) -> list[str]:
    X, y, new = split("life_expectancy")
    X.assign(target=y).to_csv(folder / "known.csv", index=False)
    new.to_csv(folder / "new.csv", index=False)
    _python("-m", "pvdask", "fit", folder / "known.csv", "--target=target", f"--out={folder}/run")
    command = "-m", "pvdask", "predict", folder / "run", folder / "new.csv", f"--out={folder}/predicted.csv"
    seconds = median_seconds(
        partial(_python, *command), partial(_python, "-c", "import pandas, sklearn"), runs=5
    )
    return _line(f"pvdask predict of {NEW_ROWS} rows", "importing pandas and scikit-learn", *seconds)


def first_run(folder: Path) -> list[str]:
    """An empty cache of compiled loops stands for a new installation."""
    command = "-m", "pipelines.netflix", f"--source={data_folder()}/netflix-sample", "--dashboard-address=0"
    first, *later = (
        timed(partial(_python, *command, f"--out={folder}/{run}", NUMBA_CACHE_DIR=f"{folder}/numba"))[0]
        for run in range(3)
    )
    return _line("the first run on netflix-sample", "the next two", first, statistics.mean(later))


def _python(*arguments: object, **environment: str) -> None:
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.DEVNULL)


def _line(work: str, peer: str, ours: float, theirs: float) -> list[str]:
    return [work, peer, f"{1000 * ours:,.2f}", f"{1000 * theirs:,.2f}", f"{ours / theirs:.2f}×"]


def results(parts: tuple[str, ...], folder: Path) -> Iterator[list[str]]:
    if "row" in parts:
        for name, numbers_only in [("life_expectancy", False), ("life_expectancy", True), ("ames", False)]:
            yield from one_row(name, numbers_only)
    if "predict" in parts:
        yield predict_command(folder)
    if "first-run" in parts:
        yield first_run(folder)


_PARTS = ("row", "predict", "first-run")


@click.command(help=__doc__)
@click.option("--part", "parts", type=click.Choice(_PARTS), multiple=True, default=_PARTS)
def main(parts: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_table(["work", "peer", "pvdask, ms", "peer, ms", "ratio"], results(parts, Path(folder)))


if __name__ == "__main__":
    main()
