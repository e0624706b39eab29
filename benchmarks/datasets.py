"""The accuracy tasks. Files are read with pandas, so that peers owe nothing to pvdask's readers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.common import data_folder
from pvdask.io.location import Location
from pvdask.io.readers.idx import read_mnist


@dataclass(frozen=True)
class Split:
    """Dense rows with NaN for gaps."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    measure: str = "RMSE"

    @property
    def classes(self) -> bool:
        return self.measure == "error"

    def score(self, predictions: np.ndarray) -> float:
        if self.classes:
            return float(np.mean(predictions != self.y_test))
        squared = float(np.mean((predictions - self.y_test) ** 2))
        return squared**0.5 if self.measure == "RMSE" else squared / float(self.y_test.var())


def _by_id(X: Any, y: Any, ids: Any, fold: int, measure: str = "RMSE") -> Split:
    X, y = np.asarray(X), np.asarray(y)
    usable = ~pd.isna(y) & ~np.isnan(X).all(axis=1)
    test = np.asarray(ids) % 5 == fold
    return Split(X[usable & ~test], y[usable & ~test], X[usable & test], y[usable & test], measure)


def _by_row_number(X: Any, y: Any, fold: int, measure: str = "RMSE") -> Split:
    return _by_id(X, y, np.arange(1, len(y) + 1), fold, measure)


def _film(ratings: pd.DataFrame, film: int, fold: int) -> Split:
    return _by_id(ratings.drop(columns=film), ratings[film], ratings.index, fold)


@cache
def _netflix_sample() -> pd.DataFrame:
    lines = pd.read_csv(
        data_folder() / "netflix-sample/combined_data_1.txt", names=["user", "rating", "date"]
    )
    lines["film"] = lines.user.where(lines.rating.isna()).str.rstrip(":").ffill().astype(int)
    lines = lines.dropna().astype({"user": int, "rating": np.float32})
    return lines.pivot(index="user", columns="film", values="rating")


def movielens_ratings() -> pd.DataFrame:
    path = data_folder() / "movielens-1m/ratings.dat.gz"
    return pd.read_csv(path, sep=":", header=None, usecols=[0, 2, 4]).set_axis(
        ["user", "film", "rating"], axis=1
    )


@cache
def _movielens() -> pd.DataFrame:
    return movielens_ratings().pivot(index="user", columns="film", values="rating").astype(np.float32)


def netflix_sample(fold: int) -> Iterator[Split]:
    return (_film(_netflix_sample(), film, fold) for film in (1905, 2152, 3860, 4432))


def netflix_dense(fold: int) -> Iterator[Split]:
    folder = data_folder() / "netflix-dense"
    X, y = (np.loadtxt(folder / name) for name in ("train_ratings_all.dat", "train_y_rating.dat"))
    yield _by_row_number(np.where(X == 0, np.nan, X), y, fold)


def movielens_film(fold: int) -> Iterator[Split]:
    yield _film(_movielens(), 2858, fold)


def movielens_user(field: int, measure: str, fold: int) -> Iterator[Split]:
    users = pd.read_csv(data_folder() / "movielens-1m/users.dat", sep=":", header=None, index_col=0)
    yield _by_id(_movielens(), users.loc[_movielens().index, field], _movielens().index, fold, measure)


def jester(fold: int) -> Iterator[Split]:
    jokes = pd.read_csv(data_folder() / "jester/jester-data-1.csv.gz", header=None, nrows=10_000)
    jokes = jokes.drop(columns=0).replace(99, np.nan).set_axis(np.arange(1, 10_001))
    yield _film(jokes, 5, fold)


def mnist_with_gaps(n_rows: int, fold: int = 0) -> Split:
    """Half of all pixels missing. Folds other than 0 test on further training images."""
    images, labels, test_images, test_labels = read_mnist(Location.of(data_folder() / "mnist"))
    if fold:
        test_images, test_labels = images[-10_000:], labels[-10_000:]
    rng = np.random.default_rng(fold)
    X, X_test = (
        np.where(rng.random((len(rows), 784)) < 0.5, np.nan, rows.reshape(-1, 784) / 255).astype(np.float32)
        for rows in (images[:n_rows], test_images)
    )
    return Split(X, labels[:n_rows], X_test, test_labels, "error")


def block_gaps(
    rng: np.random.Generator, shape: tuple[int, int], seen: float, n_groups: int = 3
) -> np.ndarray:
    """Groups of columns come and go together, and every row has at least one."""
    groups = np.zeros((shape[0], n_groups), bool)
    while (empty := ~groups.any(axis=1)).any():
        groups[empty] = rng.random((empty.sum(), n_groups)) < seen
    return groups[:, np.arange(shape[1]) * n_groups // shape[1]]


def random_gaps(rng: np.random.Generator, shape: tuple[int, int], seen: float) -> np.ndarray:
    return rng.random(shape) < seen


def low_rank(
    rank: int, n_columns: int, gaps: Callable[..., np.ndarray], seen: float, fold: int
) -> Iterator[Split]:
    """Simulated, with a linear target."""
    rng = np.random.default_rng(fold)
    complete = rng.normal(size=(3000, rank)) @ rng.normal(size=(rank, n_columns)) / np.sqrt(rank)
    y = complete @ rng.normal(size=n_columns)
    X = np.where(gaps(rng, complete.shape, seen), complete, np.nan)
    yield Split(X[:1500], y[:1500], X[1500:], y[1500:], "MSE ÷ variance")


def small_table(files: tuple[str, ...], label: int, features: list[int], fold: int) -> Iterator[Split]:
    """Five folds by row number, or for a `fold` other than 0 by a shuffle. Columns count from 1."""
    texts = [(data_folder() / "uci" / name).read_text("latin-1").replace(",\n", ",") for name in files]
    records = [
        line.replace(",", " ").split() if "," not in line else line.split(",")
        for text in texts
        for line in text.splitlines()
        if line.strip()
    ]
    frame = pd.DataFrame(records).rename(columns=lambda position: position + 1)
    X, y = (
        frame[features].apply(pd.to_numeric, errors="coerce").to_numpy(float),
        frame[label].str.strip().to_numpy(str),
    )
    order = np.random.default_rng(fold).permutation(len(y)) if fold else np.arange(len(y))
    for part in range(5):
        test = (order + 1) % 5 == part
        yield Split(X[~test], y[~test], X[test], y[test], "error")


def _span(first: int, last: int) -> list[int]:
    return list(range(first, last + 1))


SMALL_TABLES = {
    "mammographic": partial(small_table, ("mammographic_masses.data",), 6, _span(1, 5)),
    "bands": partial(small_table, ("bands.data",), 40, _span(21, 39)),
    "hepatitis": partial(small_table, ("hepatitis.data",), 1, _span(2, 20)),
    "wisconsin": partial(small_table, ("breast-cancer-wisconsin.data",), 11, _span(2, 10)),
    "horse-colic": partial(small_table, ("horse-colic.data", "horse-colic.test"), 24, [1, 2, *_span(4, 22)]),
}
# Each gives the splits whose scores are averaged. Fold 0 is the reported one; develop on 1 to 4.
TASKS: dict[str, Callable[[int], Iterator[Split]]] = {
    "netflix-sample": netflix_sample,
    "netflix-dense": netflix_dense,
    "movielens-film": movielens_film,
    "movielens-age": partial(movielens_user, 4, "RMSE"),
    "movielens-gender": partial(movielens_user, 2, "error"),
    "movielens-occupation": partial(movielens_user, 6, "error"),
    "jester": jester,
    "mnist": lambda fold: iter([mnist_with_gaps(10_000, fold)]),
    "simulated-block-gaps": partial(low_rank, 20, 200, block_gaps, 1 / 3),
    "simulated-random-gaps": partial(low_rank, 10, 20, random_gaps, 0.6),
    **SMALL_TABLES,
}
