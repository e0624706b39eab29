"""What every benchmark needs: the real data, a clock, a cluster and a table."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def data_folder() -> Path:
    folder = os.environ.get("PVDASK_TEST_DATA", "")
    if not folder or not Path(folder).is_dir():
        sys.exit("Set PVDASK_TEST_DATA to the folder of real data sets; see docs/architecture.md.")
    return Path(folder)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def median_seconds(*works: Callable[[], Any], runs: int = 3) -> list[float]:
    """Warm each up, then take turns, so that a busy moment hits all alike."""
    for work in works:
        work()
    rounds = [[timed(work)[0] for work in works] for _ in range(runs)]
    return [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


@contextmanager
def local_workers(count: int, memory_limit: str = "4GB") -> Iterator[Any]:
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=count,
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )
    with cluster, Client(cluster) as client:
        yield client


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, a row at a time, so that a long benchmark shows its results as they come."""
    print(f"| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
