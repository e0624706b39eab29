"""Every pair of MNIST digits, from 4 pixels of each training image: medians over the 45 pairs."""

from itertools import combinations
from typing import Any

import click
import numpy as np

from benchmarks.common import data_folder, print_table
from pipelines.pixel_budget.experiment import MEASURES, Digits, Peephole, fit_on_all_pixels, scores
from pvdask import BudgetedRegressor
from pvdask.io.location import Location
from pvdask.io.readers.idx import read_mnist
from pvdask.parallel import tasks

PAIRS = list(combinations(range(10), 2))
METHODS: dict[str, dict[str, Any]] = {
    "adaptive": {},
    "aer": {"method": "aer"},
    "adaptive-shuffled": {},
    "aerr": {"method": "aerr"},
    "aerr-two-phase": {"method": "aerr", "two_phase": True},
    "aelr": {"method": "aelr"},
    "aelr-two-phase": {"method": "aelr", "two_phase": True},
    "baseline": {"method": "baseline"},
    "ridge-on-all-pixels": {},
}


def all_images() -> tuple[np.ndarray, np.ndarray]:
    train_images, train_labels, test_images, test_labels = read_mnist(Location.of(data_folder() / "mnist"))
    return np.concatenate([train_images, test_images]), np.concatenate([train_labels, test_labels])


def trial(images: np.ndarray, labels: np.ndarray, pair: tuple[int, int], name: str, seed: int) -> list[float]:
    digits = Digits.of(images, labels, pair)
    if name == "adaptive-shuffled":  # The columns' order then says nothing about which are alike.
        pixels = np.random.default_rng(seed).permutation(digits.pixels, axis=1)
        digits = Digits(digits.numbers, pixels, digits.labels)
    training, test = digits.split(seed)
    if name == "ridge-on-all-pixels":
        model = fit_on_all_pixels("ridge", training)
    else:
        source = Peephole(training)
        model = BudgetedRegressor(4, random_state=seed, **METHODS[name]).fit(source, training.labels)
        assert source.seen.sum(axis=1).max() <= 4
    return [scores(model, test)[measure] for measure in MEASURES]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(METHODS)))
@click.option("--seed", default=0)
@click.option("--pairs", "each_pair", is_flag=True, help="Also print every pair's scores.")
def main(names: tuple[str, ...], seed: int, each_pair: bool) -> None:
    images, labels = all_images()
    results = {}

    def summary(name: str) -> list[str]:
        calls = [(images, labels, pair, name, seed) for pair in PAIRS]
        found = results[name] = np.array(tasks.run_each("fit-pairs", trial, calls))
        clipped, linear, error = np.median(found, axis=0)
        return [
            name,
            f"{linear:.3f}",
            f"{clipped:.3f}",
            f"{error:.1%}",
            f"{found[PAIRS.index((3, 5)), 1]:.3f}",
        ]

    header = ["method", "squared error", "clipped to ±1", "error", "3 against 5, squared error"]
    print_table(header, map(summary, names or METHODS))
    if each_pair:
        print("\nSquared error (error) of each pair:\n")
        cells = [[f"{linear:.3f} ({error:.1%})" for _, linear, error in found] for found in results.values()]
        print_table(["digits", *results], zip((f"{a}, {b}" for a, b in PAIRS), *cells, strict=True))


if __name__ == "__main__":
    main()
