"""What every benchmark needs: the real data, a clock, a cluster and a table."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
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

    def rested(work: Callable[[], Any]) -> float:
        time.sleep(0.25)  # OpenBLAS's threads spin for a while after a product, on the next one's cores.
        return timed(work)[0]

    rounds = [[rested(work) for work in works] for _ in range(runs)]
    return [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def local_workers(count: int, memory_limit: str = "4GB") -> AbstractContextManager[Any]:
    """A client on a cluster like the one that the commands start."""
    from pvdask.parallel.cluster.connect import connect
    from pvdask.parallel.cluster.settings import ClusterSettings, parse_memory

    memory = parse_memory(memory_limit)
    return connect(ClusterSettings(workers=count, memory_limit=memory, dashboard_address="127.0.0.1:0"))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, a row at a time, so that a long benchmark shows its results as they come."""
    print(f"| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
