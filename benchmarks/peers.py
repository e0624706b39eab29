"""What users would pick instead. Each searches on a fifth of the training rows, then refits on all.

A peer returns its test predictions, or None where it does not apply or would not finish.
"""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import lightgbm
import numpy as np
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.svm import LinearSVC

from benchmarks.datasets import Split

Method = Callable[[Split], np.ndarray]

warnings.filterwarnings("ignore", category=ConvergenceWarning)


def _validation(split: Split) -> Split:
    held = np.random.default_rng(0).permutation(len(split.y)) % 5 == 0
    return Split(split.X[~held], split.y[~held], split.X[held], split.y[held], split.measure)


def _best_of(methods: Iterable[Method], split: Split) -> np.ndarray:
    validation = _validation(split)
    return min(methods, key=lambda method: validation.score(method(validation)))(split)


def _rescaled(split: Split, how: str) -> Split:
    seen = ~np.isnan(split.X)
    count = np.maximum(seen.sum(axis=0), 1)
    mean = np.nansum(split.X, axis=0) / count if how != "raw" else 0
    spread = np.sqrt(np.nansum((split.X - mean) ** 2, axis=0) / count) if how == "standard" else np.ones(1)
    spread = np.where(spread > 0, spread, 1)
    return replace(split, X=(split.X - mean) / spread, X_test=(split.X_test - mean) / spread)


def boosted_trees(split: Split) -> np.ndarray:
    """LightGBM, with gaps as missing values and each row's mean and count as two more columns."""
    # Sparse input is much quicker, and means the same where no entry is zero.
    sparse = bool(np.isnan(split.X).mean() > 0.8 and not (split.X == 0).any())

    def widened(X: np.ndarray) -> Any:
        count = (~np.isnan(X)).sum(axis=1)
        X = np.column_stack([X, np.nansum(X, axis=1) / np.maximum(count, 1), count]).astype(np.float32)
        return scipy.sparse.csr_matrix(np.nan_to_num(X)) if sparse else X

    classes, y = np.unique(split.y, return_inverse=True) if split.classes else ((), split.y)
    settings = {"feature_fraction": 0.3, "max_bin": 63, "zero_as_missing": sparse, "verbose": -1}
    if len(classes) > 2:
        settings |= {"objective": "multiclass", "num_class": len(classes), "learning_rate": 0.1}
    else:
        settings |= {"objective": "binary" if split.classes else "l2", "learning_rate": 0.04}
    inner = _validation(replace(split, y=y))
    training = lightgbm.Dataset(widened(inner.X), inner.y, params=settings)
    validation, found = training.create_valid(widened(inner.X_test), inner.y_test), []
    for leaves in (7, 31):
        stop = lightgbm.early_stopping(15 if len(classes) > 2 else 50, verbose=False)
        model = lightgbm.train(
            settings | {"num_leaves": leaves}, training, 3000, [validation], callbacks=[stop]
        )
        found.append((min(model.best_score["valid_0"].values()), leaves, model.best_iteration))
    _, leaves, rounds = min(found)
    model = lightgbm.train(settings | {"num_leaves": leaves}, lightgbm.Dataset(widened(split.X), y), rounds)
    scores = model.predict(widened(split.X_test))
    if not split.classes:
        return scores
    return classes[scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0.5).astype(int)]


def zero_filled(split: Split) -> np.ndarray:
    """Ridge, or for two classes a linear SVM, on raw, centred or standardised rows."""

    def filled(own: Split, how: str) -> tuple[Any, np.ndarray]:
        own = _rescaled(own, how)
        X = np.nan_to_num(own.X)
        return scipy.sparse.csr_array(X) if np.isnan(own.X).mean() > 0.8 else X, np.nan_to_num(own.X_test)

    def predict(X: Any, X_test: np.ndarray, y: np.ndarray, alpha: float) -> np.ndarray:
        model: Any = Ridge(alpha)
        if split.classes:
            model = LinearSVC(C=1 / alpha, max_iter=100) if len(set(split.y)) == 2 else RidgeClassifier(alpha)
        return model.fit(X, y).predict(X_test)

    inner, found = _validation(split), []
    for how in ("raw", "centred", "standard"):
        rows = filled(inner, how)
        found += [
            (inner.score(predict(*rows, inner.y, alpha)), -alpha, how) for alpha in 10.0 ** np.arange(0, 5)
        ]
    _, alpha, how = min(found)
    return predict(*filled(split, how), split.y, -alpha)


def imputed(split: Split) -> np.ndarray | None:
    if split.X.shape[1] > 100:
        return None
    imputer = IterativeImputer(Ridge(), max_iter=10, random_state=0)
    split = _rescaled(split, "standard")
    return zero_filled(
        replace(split, X=imputer.fit_transform(split.X), X_test=imputer.transform(split.X_test))
    )


def _complete(split: Split, shrinkage: float) -> np.ndarray:
    """Soft-impute, on the training and test rows together, with the labels as further columns."""
    split, classes = _rescaled(split, "standard"), np.unique(split.y)
    labels = (split.y[:, None] == classes).astype(float) if split.classes else split.y[:, None]
    mean, spread = labels.mean(axis=0), labels.std()
    unknown = np.full((len(split.X_test), labels.shape[1]), np.nan)
    matrix = np.block([[split.X, (labels - mean) / spread], [split.X_test, unknown]])
    seen, estimate = ~np.isnan(matrix), np.zeros_like(matrix)
    largest = np.linalg.norm(np.nan_to_num(matrix), 2)
    for threshold in largest * np.maximum(0.9 ** np.arange(1, 81), shrinkage):
        filled = np.where(seen, matrix, estimate)
        squares, axes = np.linalg.eigh(filled.T @ filled)
        kept = np.maximum(1 - threshold / np.sqrt(np.maximum(squares, 1e-12)), 0)
        estimate = filled @ ((axes * kept) @ axes.T)
    scores = estimate[len(split.y) :, -labels.shape[1] :] * spread + mean
    return classes[scores.argmax(axis=1)] if split.classes else scores[:, 0]


def completion(split: Split) -> np.ndarray | None:
    if split.X.shape[1] > 200:
        return None
    return _best_of([partial(_complete, shrinkage=share) for share in (0.5, 0.25, 0.1, 0.03, 0.005)], split)


def _rescaled_margins(split: Split, C: float, rounds: int) -> np.ndarray:
    """Chechik et al.: a row's margin is measured in the subspace of its observed columns."""
    split = _rescaled(split, "standard")

    def stretched(X: np.ndarray, weights: np.ndarray) -> np.ndarray:
        shares = np.sqrt(~np.isnan(X) @ weights**2) / np.linalg.norm(weights)
        return np.nan_to_num(X) / np.maximum(shares, 0.05)[:, None]

    weights = np.ones(split.X.shape[1])
    for _ in range(rounds):
        model = LinearSVC(C=C, max_iter=300).fit(stretched(split.X, weights), split.y)
        weights = model.coef_[0]
    return model.predict(stretched(split.X_test, weights))


def geometric_margin(split: Split) -> np.ndarray | None:
    if not split.classes or len(set(split.y)) > 2 or split.X.shape[1] > 200:
        return None
    grid = product(10.0 ** np.arange(-3, 2), (2, 4))
    return _best_of([partial(_rescaled_margins, C=C, rounds=rounds) for C, rounds in grid], split)


PEERS: dict[str, Callable[[Split], np.ndarray | None]] = {
    "LightGBM": boosted_trees,
    "zero-filled": zero_filled,
    "imputed": imputed,
    "completion": completion,
    "geometric": geometric_margin,
}
