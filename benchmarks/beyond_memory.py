"""Exact SVR on simulated rows whose kernel is four times the workers' memory, on one worker and on two."""

import time

import click
import numpy as np
from distributed import get_task_stream

import pvdask
from benchmarks.common import local_workers, print_table, timed
from pvdask.parallel import progress


def solve(
    X: np.ndarray, y: np.ndarray, strength: float, n_workers: int
) -> tuple[float, np.ndarray, list[object]]:
    C = strength / float(np.mean((1 + (~np.isnan(X)).sum(axis=1)) * np.nansum(X**2, axis=1)))
    model = pvdask.KarmaSVR(C=C, epsilon=0.1, degree=2, kernel="paper", solver="exact")
    memory = len(X) ** 2 * 4 // 4 // n_workers
    with local_workers(n_workers, f"{memory}B") as client:
        model.fit(X[:5000], y[:5000])
        busy = client.run_on_scheduler(_processor_seconds)
        with get_task_stream() as stream, progress.listening(rounds := progress.Rounds()):
            seconds, _ = timed(lambda: model.fit(X, y))
        busy = client.run_on_scheduler(_processor_seconds) - busy
        predictions = model.predict(X[:1000])
    spans = [span for task in stream.data for span in task["startstops"] if span["action"] == "compute"]
    idle = 1 - sum(span["stop"] - span["start"] for span in spans) / (seconds * n_workers)
    figures = [
        f"{memory / 1e9:.1f} GB",
        f"{rounds[-1].kept_share:.0%}",
        model.n_iter_,
        f"{model.duality_gap_:.1e}",
    ]
    return (
        seconds,
        predictions,
        [n_workers, *figures, f"{seconds:.0f}", f"{busy / seconds:.1%}", f"{idle:.1%}"],
    )


def _processor_seconds() -> float:
    """Of the calling thread: on the scheduler, its event loop."""
    return time.thread_time()


@click.command(help=__doc__)
@click.option("--rows", default=60_000)
@click.option("--C", "strength", default=0.1, help="In units of the kernel's mean diagonal.")
def main(rows: int, strength: float) -> None:
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(rows, 10))
    X = (factors @ rng.normal(size=(10, 100))).astype(np.float32)
    X[rng.random(X.shape) < 0.5] = np.nan
    y = factors @ rng.normal(size=10) / 3 + 0.5 * rng.normal(size=rows)
    results = []

    def line(n_workers: int) -> list[object]:
        results.append(solve(X, y, strength, n_workers))
        return results[-1][2]

    header = [
        "workers",
        "memory each",
        "blocks kept",
        "passes",
        "gap",
        "seconds",
        "scheduler busy",
        "workers idle",
    ]
    print_table(header, map(line, (2, 1)))
    two, one = results
    print(
        f"\nTwo workers are {one[0] / two[0]:.2f}× faster. "
        f"Predictions differ by {np.abs(one[1] - two[1]).max():.1g}."
    )


if __name__ == "__main__":
    main()
