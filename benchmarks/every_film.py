"""`--target all` beside Surprise's SVD and myFM, and on a simulated Netflix set.

python -m benchmarks.every_film accuracy [--fold N] [--no-peers]
python -m benchmarks.every_film scale [--scale X] [--folder KEPT]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import numpy as np
import pandas as pd
import psutil
from distributed.comm import tcp
from distributed.utils import nbytes
from sklearn.preprocessing import OneHotEncoder

from benchmarks.common import data_folder, print_table, timed
from benchmarks.datasets import movielens_ratings
from pipelines.netflix import netflix
from pvdask.parallel import progress

_COLUMNS = ["user", "film", "rating"]
_NETFLIX = {"rows": 480_189, "columns": 17_770, "ratings": 100_480_507}
_WORKERS = ("--workers", 2, "--memory-limit", "4GB")


def splits(fold: int) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    if fold == 0:
        files = (data_folder() / "movielens-100k" / name for name in ("u1.base", "u1.test"))
        train, test = (pd.read_csv(file, sep="\t", names=_COLUMNS, usecols=[0, 1, 2]) for file in files)
        yield "MovieLens 100K, u1", train, test
    ratings = movielens_ratings()
    tested = (31 * ratings.user + 17 * ratings.film) % 10 == fold
    yield "MovieLens 1M", ratings[~tested], ratings[tested]


def command(module: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", module, *map(str, arguments), "--quiet"], check=True)


def processor_seconds() -> float:
    """Of this process and of the commands that it has run, with their workers."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def with_pvdask(train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    """The whole command, from CSV files that hold no test rating."""
    with tempfile.TemporaryDirectory() as scratch:
        source, probe, out = (Path(scratch) / name for name in ("ratings.csv", "probe.csv", "out"))
        train.to_csv(source, index=False, header=["user", "item", "rating"])
        test[["user", "film"]].to_csv(probe, index=False, header=["user", "item"])
        command("pvdask", "fit", source, "--target", "all", "--probe", probe, "--out", out, *_WORKERS)
        models = json.loads((out / "metrics.json").read_text())["targets"]["all"]["models"]
        print({name: own["parameters"] for name, own in models.items() if own["parameters"]}, file=sys.stderr)
        return pd.read_parquet(out / "predictions.parquet").prediction.to_numpy()


def with_svd(train: pd.DataFrame, test: pd.DataFrame, **settings: float) -> np.ndarray:
    from surprise import SVD, Dataset, Reader

    model = SVD(random_state=0, **settings).fit(Dataset.load_from_df(train, Reader()).build_full_trainset())
    return np.array([model.predict(user, film).est for user, film in zip(test.user, test.film, strict=True)])


def with_tuned_svd(train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    fit = partial(with_svd, n_factors=64, n_epochs=40, lr_all=0.01, init_std_dev=0.03)
    held = np.random.default_rng(0).random(len(train)) < 0.1
    errors = {
        reg: rmse(fit(train[~held], train[held], reg_all=reg), train[held]) for reg in (0.04, 0.07, 0.11)
    }
    return fit(train, test, reg_all=min(errors, key=errors.__getitem__))


def with_myfm(train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    """At pvdask's rank, on users' and films' ids. Its sampler sets its own regularisation."""
    from myfm import MyFMRegressor

    encoder = OneHotEncoder(handle_unknown="ignore")
    X = encoder.fit_transform(train[["user", "film"]])
    groups = [len(ids) for ids in encoder.categories_]
    model = MyFMRegressor(rank=30, random_seed=0)
    model.fit(X, train.rating.to_numpy(float), n_iter=200, n_kept_samples=180, group_shapes=groups)
    return np.clip(model.predict(encoder.transform(test[["user", "film"]])), 1, 5)


def rmse(predictions: np.ndarray, test: pd.DataFrame) -> float:
    return float(np.sqrt(np.mean((predictions - test.rating.to_numpy()) ** 2)))


_METHODS: list[tuple[str, str, Callable[..., np.ndarray]]] = [
    ("pvdask", "pvdask", with_pvdask),
    ("Surprise SVD, defaults", "surprise", with_svd),
    ("Surprise SVD, searched", "surprise", with_tuned_svd),
    ("myFM", "myfm", with_myfm),
]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option(
    "--fold", type=click.IntRange(0, 9), default=0, help="0 is the reported split. Develop on others."
)
@click.option("--peers/--no-peers", default=True)
def accuracy(fold: int, peers: bool) -> None:
    def rows() -> Iterator[list[Any]]:
        for data, train, test in splits(fold):
            for name, package, method in _METHODS if peers else _METHODS[:1]:
                if find_spec(package) is None:
                    yield [data, name, "not installed", "", ""]
                    continue
                before = processor_seconds()
                seconds, predictions = timed(partial(method, train, test))
                used = processor_seconds() - before
                yield [data, name, f"{rmse(predictions, test):.4f}", f"{seconds:.0f}", f"{used:.0f}"]

    print_table(["data", "method", "RMSE", "seconds", "processor seconds"], rows())


class Meter(progress.Listener):
    """By stage: processor seconds, and bytes through the sockets of this process and its local scheduler."""

    def __init__(self) -> None:
        self.stages: dict[str, Counter[str]] = defaultdict(Counter)
        self.traffic: Counter[str] = Counter()
        self._before: list[dict[str, float]] = []

    @contextmanager
    def counting(self) -> Iterator[None]:
        pack, unpack = tcp.to_frames, tcp.from_frames

        async def sent(*arguments: Any, **options: Any) -> Any:
            frames = await pack(*arguments, **options)
            self.traffic["sent"] += sum(map(nbytes, frames))
            return frames

        async def received(frames: Any, **options: Any) -> Any:
            self.traffic["received"] += sum(map(nbytes, frames))
            return await unpack(frames, **options)

        with patch.multiple(tcp, to_frames=sent, from_frames=received), progress.listening(self):
            yield

    def stage_started(self, name: str) -> None:
        self._before.append(self._totals())

    def stage_ended(self, name: str, seconds: float) -> None:
        before = self._before.pop()
        if not self._before:
            self.stages[name].update({key: now - before.get(key, 0) for key, now in self._totals().items()})

    def _totals(self) -> dict[str, float]:
        workers = sum(sum(own.cpu_times()[:2]) for own in psutil.Process().children(recursive=True))
        return {"driver": time.process_time(), "workers": workers, **self.traffic}


@main.command()
@click.option(
    "--scale",
    "--share",
    "share",
    type=click.FloatRange(0.001, 1),
    default=0.1,
    help="Of the Prize's customers and ratings.",
)
@click.option("--folder", type=Path, help="Keep the simulated files here, or use those of an earlier run.")
def scale(share: float, folder: Path | None) -> None:
    sizes = _NETFLIX | {name: round(_NETFLIX[name] * share) for name in ("rows", "ratings")}
    with tempfile.TemporaryDirectory() as scratch:
        source, out = (folder or Path(scratch)) / f"simulated-{share:g}", Path(scratch) / "out"
        if not source.exists():
            command("pvdask", "simulate", source, *(f"--{name}={size}" for name, size in sizes.items()))
        flags = "--source", source, "--target", "all", "--top", 10, "--out", out, *_WORKERS, "--quiet"
        meter, before = Meter(), processor_seconds()
        with meter.counting():
            netflix.main(list(map(str, flags)), standalone_mode=False)
        used = processor_seconds() - before
        metrics = json.loads((out / "metrics.json").read_text())
        saved = sum(file.stat().st_size for file in (out / "model").rglob("*"))

    def row(stage: dict[str, Any]) -> list[str]:
        own = meter.stages[stage["stage"]]
        peaks = stage["driver_peak_bytes"], stage["worker_peak_bytes"]
        return [
            stage["stage"],
            *(f"{seconds:.0f}" for seconds in (stage["seconds"], own["driver"], own["workers"])),
            *(f"{size / 1e6:.0f}" for size in (*peaks, own["sent"], own["received"])),
        ]

    times = "seconds", "driver's processor seconds", "workers' processor seconds"
    sizes_in_mb = "driver's peak, MB", "a worker's peak, MB", "driver sent, MB", "driver received, MB"
    print_table(["stage", *times, *sizes_in_mb], map(row, metrics["timings"]))
    models = metrics["targets"]["all"]["models"]
    print(f"\nSimulated: {sizes}. The model takes {saved / 1e6:.0f} MB.")
    print("Holdout RMSE:", ", ".join(f"{name} {own['score']:.4f}" for name, own in models.items()))
    print("Weights:", models["blend"]["parameters"])
    print("The driver", " and ".join(f"{way} {size / 1e6:.0f} MB" for way, size in meter.traffic.items()))
    print(f"Processor time of driver and workers: {used / 60:.1f} min.")
    if share < 1:
        print(f"Projected for the whole set, as if no cost were fixed: {used / share / 60:.0f} min.")


if __name__ == "__main__":
    main()
