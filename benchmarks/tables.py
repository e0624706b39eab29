"""Real tables with natural gaps: pvdask's loss and processor time over those of bagged LightGBM.

Regimes: "natural" takes the tables as they are; "test" hides half the cells of the test rows, which only
the peers are told of; "both" hides half the cells of the training rows too.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import click
import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.metrics import log_loss, root_mean_squared_error

import pvdask
from benchmarks.common import data_folder, print_table

DEVELOPMENT = [
    *("horse_colic", "arrhythmia", "soybean", "heart_4sites", "life_expectancy", "ames", "thyroid_sick"),
    *("polish_bankruptcy", "hmeq", "nhanes_diabetes", "melbourne_full", "diabetes130", "weather_aus"),
]
# No setting was chosen by looking at these.
KEPT_ASIDE = [
    *("cylinder_bands", "eucalyptus", "pima2", "communities_crime", "physionet2012", "natality_weight"),
]
REGIMES = ("natural", "test", "both")


@dataclass(frozen=True)
class Split:
    X: pd.DataFrame
    y: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray
    # 0 for regression. Classes are numbered.
    n_classes: int
    # Whether the peers should train on masked copies too.
    expect_gaps: bool

    def loss(self, outputs: np.ndarray) -> float:
        if self.n_classes:
            return log_loss(self.y_test, outputs, labels=range(self.n_classes))
        return root_mean_squared_error(self.y_test, outputs)


def masked(X: pd.DataFrame, share: float, rng: np.random.Generator) -> pd.DataFrame:
    return X.mask(rng.random(X.shape) < share)


def splits(name: str, regime: str) -> Iterator[Split]:
    X = pd.read_parquet(data_folder() / f"tables/{name}.parquet")
    target = X.pop("target")
    X.columns = [f"x{place}" for place in range(X.shape[1])]  # LightGBM refuses some names.
    X = X.astype({column: float if pd.api.types.is_numeric_dtype(X[column]) else "category" for column in X})
    is_number = pd.api.types.is_numeric_dtype(target)
    y = target.to_numpy(float) if is_number else pd.factorize(target, sort=True)[0]
    for seed in range(3 if len(X) < 5000 and regime == "natural" else 1):
        rng = np.random.default_rng(seed)
        test, train = np.split(rng.permutation(len(X)), [min(len(X) // 4, 10_000)])
        train = train[: 50_000 if regime == "natural" else 4000]
        X_test = masked(X.iloc[test], 0.5 * (regime != "natural"), rng)
        X_train = masked(X.iloc[train], 0.5 * (regime == "both"), rng)
        yield Split(X_train, y[train], X_test, y[test], 0 if is_number else y.max() + 1, regime == "test")


def _bags(split: Split) -> Iterator[tuple[pd.DataFrame, np.ndarray, pd.DataFrame, np.ndarray]]:
    """Each model's training and stopping rows. A masked copy is in the same fifth as its original."""
    rng, fifths = np.random.default_rng(0), np.arange(len(split.y)) % 5
    shares = (0, 0.25, 0.55) if split.expect_gaps else (0,)
    X = pd.concat([masked(split.X, share, rng) for share in shares])
    y, fifths = np.tile(split.y, len(shares)), np.tile(fifths, len(shares))
    for fifth in range(5 if len(split.y) < 30_000 else 2):
        yield X[fifths != fifth], y[fifths != fifth], X[fifths == fifth], y[fifths == fifth]


def lightgbm(split: Split) -> np.ndarray:
    import lightgbm as lgb

    n_rows, many = len(split.y), split.n_classes > 2
    params = {
        "objective": "multiclass" if many else "binary" if split.n_classes else "l2",
        "num_class": split.n_classes if many else 1,
        "learning_rate": 0.05,
        "feature_fraction": 0.6,
        "bagging_fraction": 0.8,
        "bagging_freq": 1,
        "num_leaves": 15 if n_rows < 5000 else 31 if n_rows < 30_000 else 63,
        "early_stopping_round": 50,
        # More threads would only add the processor time of their waiting.
        "num_threads": 1,
        "verbosity": -1,
    }
    models = (
        lgb.train(params, lgb.Dataset(X, y), 5000, [lgb.Dataset(*stopping)])
        for X, y, *stopping in _bags(split)
    )
    mean = np.mean([model.predict(split.X_test, num_threads=1) for model in models], axis=0)
    return np.column_stack([1 - mean, mean]) if split.n_classes == 2 else mean


def catboost(split: Split) -> np.ndarray:
    """One model with the library's defaults, stopped early on a fifth of the rows."""
    import catboost as cb

    text = list(split.X.select_dtypes("category"))

    def pool(X: pd.DataFrame, y: np.ndarray | None = None) -> cb.Pool:
        return cb.Pool(X.assign(**{column: X[column].cat.codes for column in text}), y, cat_features=text)

    X, y, *stopping = next(_bags(split))
    kind = cb.CatBoostClassifier if split.n_classes else cb.CatBoostRegressor
    model = kind(early_stopping_rounds=50, thread_count=1, verbose=False, allow_writing_files=False)
    model.fit(pool(X, y), eval_set=pool(*stopping))
    return (model.predict_proba if split.n_classes else model.predict)(pool(split.X_test))


def _ours(regressor: str, classifier: str) -> Callable[[Split], np.ndarray]:
    def fit_and_predict(split: Split) -> np.ndarray:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pvdask.PvdaskWarning)
            model = getattr(pvdask, classifier if split.n_classes else regressor)().fit(split.X, split.y)
            return (model.predict_proba if split.n_classes else model.predict)(split.X_test)

    return fit_and_predict


def constant(split: Split) -> np.ndarray:
    if split.n_classes:
        shares = np.bincount(split.y, minlength=split.n_classes) / len(split.y)
        return np.tile(shares, (len(split.y_test), 1))
    return np.full(len(split.y_test), split.y.mean())


METHODS = {
    "kernel": _ours("KarmaSVR", "KarmaSVC"),
    "Auto": _ours("AutoRegressor", "AutoClassifier"),
    "CatBoost": catboost,
    "constant": constant,
}


def measure(method: Callable[[Split], np.ndarray], name: str, regime: str) -> np.ndarray:
    """The mean loss and the mean processor seconds."""
    results = []
    for split in splits(name, regime):
        started = time.process_time()
        outputs = method(split)
        results.append((split.loss(outputs), time.process_time() - started))
    return np.mean(results, axis=0)


def rows(tables: tuple[str, ...], methods: tuple[str, ...], regime: str) -> Iterator[list[str]]:
    ratios = []
    for name in tables:
        loss, seconds = peer = measure(lightgbm, name, regime)
        ratios.append([measure(METHODS[method], name, regime) / peer for method in methods])
        yield [name, f"{loss:.4g} in {seconds:.1f} s", *(f"{a:.3f} ({b:.1f}×)" for a, b in ratios[-1])]
    losses, times = np.moveaxis(ratios, 2, 0)
    yield [
        "geometric mean",
        "",
        *(f"{a:.3f} ({b:.1f}×)" for a, b in zip(gmean(losses), gmean(times), strict=True)),
    ]
    yield ["median", "", *(f"{value:.3f}" for value in np.median(losses, axis=0))]
    yield ["worst", "", *(f"{value:.3f}" for value in losses.max(axis=0))]
    yield ["tables won", "", *map(str, (losses < 1).sum(axis=0))]


@click.command(help=__doc__)
@click.option("--regime", type=click.Choice(REGIMES), default="natural")
@click.option("--table", "tables", multiple=True, type=click.Choice(DEVELOPMENT + KEPT_ASIDE))
@click.option("--method", "methods", multiple=True, type=click.Choice(list(METHODS)), default=list(METHODS))
@click.option("--development", is_flag=True, help="Leave out the tables that are kept aside.")
def main(regime: str, tables: tuple[str, ...], methods: tuple[str, ...], development: bool) -> None:
    tables = tables or (*DEVELOPMENT, *([] if development else KEPT_ASIDE))
    # Compiling and importing happen once, and belong to no table.
    for name in ("heart_4sites", "life_expectancy"):
        for method in {"kernel", "Auto"} & set(methods):
            METHODS[method](next(splits(name, "both")))
    print_table(["table", "LightGBM", *methods], rows(tables, methods, regime))


if __name__ == "__main__":
    main()
