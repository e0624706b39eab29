"""Many examples make up for seeing little of each: error over budget × rows, and over p × rows."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import print_table
from benchmarks.digit_pairs import all_images
from benchmarks.noisy_copies import NoisyRows, clean_error
from pipelines.pixel_budget.experiment import Digits, Peephole, scores
from pvdask import BudgetedRegressor, NoisyKernelRegressor
from pvdask.parallel import tasks


def grid(
    axes: Any,
    name: str,
    values: Sequence[float],
    sizes: Sequence[int],
    error: Callable[..., float],
    runs: int,
) -> None:
    """Print and draw the median of error(value, rows, seed)."""
    calls = [(value, size, seed) for value in values for size in sizes for seed in range(runs)]
    errors = np.median(np.reshape(tasks.run_each("fit-grid", error, calls), (len(values), -1, runs)), axis=2)
    lines = list(zip(values, errors, strict=True))
    print_table(
        [name, *(f"{size:,} rows" for size in sizes)], ([v, *(f"{e:.3f}" for e in line)] for v, line in lines)
    )
    print()
    for value, line in lines:
        axes.loglog(sizes, line, "o-", label=f"{name} = {value}")
    axes.set(xlabel="training rows", ylabel="test squared error")
    axes.legend(frameon=False)


@click.command(help=__doc__)
@click.option("--out", default="runs/many-examples.png", type=Path, show_default=True)
@click.option("--runs", default=3, show_default=True)
def main(out: Path, runs: int) -> None:
    digits = Digits.of(*all_images(), (3, 5))

    def with_budget(budget: int, n_rows: int, seed: int) -> float:
        training, test = digits.split(seed)
        training = training.take(slice(n_rows))
        model = BudgetedRegressor(budget, random_state=seed).fit(Peephole(training), training.labels)
        return scores(model, test)["linear_squared_error"]

    def with_copies(p: float, n_rows: int, seed: int) -> float:
        source = NoisyRows(n_rows, 2, seed)
        model = NoisyKernelRegressor(estimator="random", p=p, random_state=seed)
        return clean_error(model.fit(source, source.targets), 2)

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    grid(left, "budget", (2, 4, 16), (750, 3000, 12_000), with_budget, runs)
    grid(right, "p", (1.5, 2, 4), (2000, 20_000, 200_000), with_copies, runs)
    left.set_title("MNIST, 3 against 5: pixels read of each image")
    right.set_title("Simulated noisy rows: a larger p takes fewer copies")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=110)
    print(f"Plot: {out}")


if __name__ == "__main__":
    main()
