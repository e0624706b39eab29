"""Simulated: y = sin 2x₁ + x₁x₂ on [−1, 1]ᵈ, seen through noise of deviation 0.3. MSE on clean rows."""

from typing import Any

import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, ShuffleSplit

from benchmarks.common import print_table, timed
from pvdask import NoisyKernelRegressor

PEER_ROWS = 4000


class NoisyRows:
    def __init__(self, n_rows: int, n_columns: int, seed: int = 0) -> None:
        self._generator = np.random.default_rng(seed)
        self.clean = self._generator.uniform(-1, 1, (n_rows, n_columns))
        self.shape, self.drawn = self.clean.shape, 0
        self.targets = np.sin(2 * self.clean[:, 0]) + self.clean[:, 0] * self.clean[:, 1]

    def sample(self, rows: np.ndarray) -> np.ndarray:
        self.drawn += len(rows)
        return self.clean[rows] + self._generator.normal(0, 0.3, (len(rows), self.shape[1]))


def clean_error(model: Any, n_columns: int) -> float:
    test = NoisyRows(10_000, n_columns, seed=12345)
    return float(np.mean((model.predict(test.clean) - test.targets) ** 2))


def peer_errors(n_columns: int) -> list[str]:
    """Gaussian kernel ridge, tuned on held-out noisy rows: on one copy, and on the mean of 24."""
    source, errors = NoisyRows(PEER_ROWS, n_columns), []
    grid = {"gamma": np.array([0.1, 0.5, 2.5]) / n_columns, "alpha": [0.003, 0.1, 3]}
    for copies in 1, 24:
        rows = np.mean([source.sample(np.arange(PEER_ROWS)) for _ in range(copies)], axis=0)
        search = GridSearchCV(
            KernelRidge(kernel="rbf"), grid, cv=ShuffleSplit(1, test_size=0.4, random_state=0)
        )
        errors.append(f"{clean_error(search.fit(rows, source.targets), n_columns):.2g}")
    return errors


def line(n_columns: int, n_rows: int, settings: dict[str, Any]) -> list[object]:
    source = NoisyRows(n_rows, n_columns)
    seconds, model = timed(lambda: NoisyKernelRegressor(**settings).fit(source, source.targets))
    words = ", ".join(f"{name}={value}" for name, value in settings.items()) or "defaults"
    error = clean_error(model, n_columns)
    return [n_columns, f"{n_rows:,}", words, f"{source.drawn / n_rows:.1f}", f"{error:.2g}", f"{seconds:.1f}"]


def main() -> None:
    cases: list[tuple[int, int, dict[str, Any]]] = [(2, rows, {}) for rows in (2000, 20_000, 200_000)]
    cases += [(2, 200_000, {"kernel": "rbf"}), (2, 200_000, {"estimator": "random"})]
    cases += [(10, 200_000, {}), (50, 200_000, {})]
    print_table(
        ["columns", "rows", "settings", "copies a row", "MSE", "seconds"], (line(*case) for case in cases)
    )
    print(f"\nKernel ridge on {PEER_ROWS:,} rows:\n")
    print_table(["columns", "one copy", "mean of 24 copies"], ([d, *peer_errors(d)] for d in (2, 10, 50)))


if __name__ == "__main__":
    main()
