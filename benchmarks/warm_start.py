"""Retraining on a twentieth more simulated rows, from the current model and from nothing."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.common import print_table
from benchmarks.kernel_blocks import netflix_shaped


def retrain(source: Path, registry: Path, film: int) -> list[str]:
    flags = f"{source} --target={film} --registry={registry} --out={registry}-out --quiet"
    subprocess.run([sys.executable, "-m", "pvdask", "fit", *flags.split()], check=True)
    metrics = json.loads(Path(f"{registry}-out/metrics.json").read_text())
    seconds = sum(t["seconds"] for t in metrics["timings"] if t["stage"].startswith(("compare", "refit")))
    return [f"{seconds:.1f}", f"{metrics['retraining']['history'][-1]['scores'][str(film)]['candidate']:.4f}"]


if __name__ == "__main__":
    stars = netflix_shaped(2100).tocoo()
    ratings = pd.DataFrame({"user": stars.row, "item": stars.col, "rating": stars.data})
    film = ratings["item"].mode()[0]
    with tempfile.TemporaryDirectory() as scratch:
        before, after = Path(scratch, "before.csv"), Path(scratch, "after.csv")
        ratings[ratings.user < 2000].to_csv(before, index=False)
        ratings.to_csv(after, index=False)
        retrain(before, Path(scratch, "warm"), film)
        rows = ([start, *retrain(after, Path(scratch, start), film)] for start in ("warm", "cold"))
        print_table(["start", "seconds of learning", "RMSE in the gate"], rows)
