"""The Netflix pipeline on simulated ratings of the Prize's size, on 2 workers of 4 GB, against LightGBM.

The most rated film is hidden for customers whose id is a multiple of 5, and both sides are scored on them.
Each side's time runs from the text files to its predictions for every customer who lacks the film.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import lightgbm
import numpy as np
import pandas as pd
import scipy.sparse

from benchmarks.common import print_table, timed
from benchmarks.ingest import CUSTOMERS, FILMS, RATINGS, with_pandas
from pvdask.datasets.simulate import simulate
from pvdask.datasets.synthetic_ratings import SyntheticRatings
from pvdask.io.location import Location


def hide_film(folder: Path, film: int) -> pd.Series:
    """Take the test ratings out of the files, and return them by customer."""
    for file in folder.glob("combined_data_*.txt"):
        text = b"\n" + file.read_bytes()
        if (head := text.find(f"\n{film}:\n".encode())) >= 0:
            start, following = text.index(b":", head) + 2, text.find(b":", text.index(b":", head) + 1)
            stop = text.rindex(b"\n", 0, following) + 1 if following > 0 else len(text)
            lines = [line.split(b",") for line in text[start:stop].splitlines()]
            kept = b"".join(b",".join(line) + b"\n" for line in lines if int(line[0]) % 5)
            file.write_bytes(text[1:start] + kept + text[stop:])
            return pd.Series({int(line[0]): float(line[1]) for line in lines if int(line[0]) % 5 == 0})
    raise LookupError(film)


def with_pvdask(folder: Path, film: int, out: Path, workers: int) -> pd.Series:
    flags = f"--source={folder} --target={film} --out={out} --workers={workers} --memory-limit=4GB"
    subprocess.run([sys.executable, "-m", "pipelines.netflix", *flags.split()], check=True, stdout=sys.stderr)
    found = pd.read_parquet(out / "predictions.parquet")
    return pd.Series(found.prediction.to_numpy(), found.row.astype(int))


def with_lightgbm(folder: Path, film: int) -> pd.Series:
    """Its defaults, each row's mean and count as two more columns, and early stopping. It is not refitted."""
    customers, ratings = with_pandas(folder)
    y = ratings[:, [film]].toarray().ravel()
    ratings.data[ratings.indices == film] = 0
    ratings.eliminate_zeros()
    counts = np.diff(ratings.indptr)
    extra = np.column_stack([ratings.sum(axis=1) / np.maximum(counts, 1), counts]).astype(np.float32)
    X = scipy.sparse.hstack([scipy.sparse.csr_matrix(ratings), scipy.sparse.csr_matrix(extra)], format="csr")
    held = np.random.default_rng(0).random(len(y)) < 0.1
    training = lightgbm.Dataset(X[(y > 0) & ~held], y[(y > 0) & ~held])
    validation = training.create_valid(X[(y > 0) & held], y[(y > 0) & held])
    settings, stop = {"objective": "l2", "verbose": -1}, lightgbm.early_stopping(20, verbose=False)
    model = lightgbm.train(settings, training, 5000, [validation], callbacks=[stop])
    print(f"LightGBM stopped at {model.best_iteration} trees.", file=sys.stderr)
    return pd.Series(model.predict(X[y == 0]), customers[y == 0])


@click.command(help=__doc__)
@click.option("--share", default=1.0, help="Of the Prize's customers and ratings.")
@click.option("--folder", type=Path, help="Where the simulated ratings are, or are to be kept.")
@click.option("--workers", default=2)
@click.option("--peer/--no-peer", default=True)
def main(share: float, folder: Path | None, workers: int, peer: bool) -> None:
    size = {"rows": int(CUSTOMERS * share), "columns": FILMS, "ratings": int(RATINGS * share), "seed": 0}
    film = 1 + int(SyntheticRatings(**size).counts.argmax())
    with tempfile.TemporaryDirectory() as scratch:
        folder, out = folder or Path(scratch, "ratings"), Path(scratch, "out")
        truth_file = folder.with_name(f"{folder.name}-hidden.csv")
        if not truth_file.exists():
            simulate(Location.of(folder), **size)
            hide_film(folder, film).to_csv(truth_file)
        truth = pd.read_csv(truth_file, index_col=0).squeeze()
        sides = {
            "pvdask": lambda: with_pvdask(folder, film, out, workers),
            "LightGBM": lambda: with_lightgbm(folder, film),
        }

        def row(name: str) -> list[str]:
            seconds, predictions = timed(sides[name])
            return [name, f"{seconds:.0f}", f"{np.sqrt(((predictions - truth) ** 2).mean()):.4f}"]

        print_table(["", "seconds", "RMSE"], map(row, list(sides)[: 1 + peer]))
        timings = json.loads((out / "metrics.json").read_text())["timings"]
    peaks = "driver_peak_bytes", "worker_peak_bytes"
    rows = (
        [own["stage"], f"{own['seconds']:.0f}", *(f"{own[peak] / 1e9:.2f}" for peak in peaks)]
        for own in timings
    )
    print()
    print_table(["stage", "seconds", "driver, GB", "fullest worker, GB"], rows)


if __name__ == "__main__":
    main()
