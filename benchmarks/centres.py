"""What the nystrom solver gives away, beside the exact one with the same kernel: MovieLens 1M, age."""

import warnings

import click

import pvdask
from benchmarks.common import print_table
from benchmarks.datasets import TASKS


@click.command(help=__doc__)
@click.option("--fold", type=click.IntRange(0, 4), default=0)
def main(fold: int) -> None:
    warnings.simplefilter("ignore", pvdask.PvdaskWarning)  # Some films have no training rating.
    [split] = TASKS["movielens-age"](fold)
    exact = pvdask.KarmaSVR(solver="exact").fit(split.X, split.y)
    best = split.score(exact.predict(split.X_test))
    rows = [["exact", f"{best:.3f}", ""]]
    for centres in (250, 1000):
        model = pvdask.KarmaSVR(**exact.chosen_params_ | {"solver": "nystrom"}, centres=centres)
        score = split.score(model.fit(split.X, split.y).predict(split.X_test))
        rows.append([f"{centres:,} centres", f"{score:.3f}", f"{score / best - 1:.1%}"])
    print_table(["solver", "RMSE", "worse by"], rows)


if __name__ == "__main__":
    main()
