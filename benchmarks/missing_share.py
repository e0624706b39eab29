"""Error against the share of missing entries, on simulated rows of rank 10 in 60 columns."""

import click
import numpy as np
from matplotlib.figure import Figure

from benchmarks.accuracy import METHODS
from benchmarks.common import print_table
from benchmarks.datasets import block_gaps, low_rank, random_gaps

SHARES = (0.1, 0.3, 0.5, 0.7, 0.85)
SHOWN = ("pvdask", "LightGBM", "zero-filled", "imputed")
GAPS = {"Random gaps": random_gaps, "Block gaps": lambda rng, shape, seen: block_gaps(rng, shape, seen, 5)}


@click.command(help=__doc__)
@click.option("--out", default="missing-share.png", show_default=True)
def main(out: str) -> None:
    figure, rows = Figure(figsize=(9, 3.6), layout="constrained"), []
    for axes, (title, gaps) in zip(figure.subplots(1, 2, sharey=True), GAPS.items(), strict=True):
        splits = [next(low_rank(10, 60, gaps, 1 - share, fold=0)) for share in SHARES]
        missing = [np.isnan(split.X).mean() for split in splits]
        errors = np.array([[split.score(METHODS[name](split)) for name in SHOWN] for split in splits])
        rows += [
            [title, f"{share:.2f}", *(f"{error:.2g}" for error in own)]
            for share, own in zip(missing, errors, strict=True)
        ]
        axes.semilogy(missing, np.maximum(errors, 1e-4), marker="o", label=SHOWN)
        axes.set(title=f"{title} (simulated)", xlabel="share of entries missing")
    figure.axes[0].set_ylabel("MSE ÷ variance, cut off at 0.0001")
    figure.axes[0].legend(frameon=False)
    figure.savefig(out, dpi=100)
    print_table(["gaps", "missing", *SHOWN], rows)


if __name__ == "__main__":
    main()
