"""Ingest of simulated ratings in the Prize's format, against pandas `read_csv` and a SciPy CSR matrix.

    python -m benchmarks.ingest [--share 0.1] [--per-film] [--folder DIR]

Each side runs once, in processes of its own, on the same cores and with the files in the page cache. pandas
leaves the dates as categories and keeps its matrix in memory. pvdask also converts the dates, checks
for repeated ratings and writes a checksummed store; its workers are started and warmed up beforehand.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

from benchmarks.common import local_workers, print_table, timed
from pvdask.datasets.simulate import simulate
from pvdask.io.location import Location
from pvdask.io.readers.ingest import ingest
from pvdask.io.store.options import ReadOptions

CUSTOMERS, FILMS, RATINGS = 480_189, 17_770, 100_480_507


def with_pandas(folder: Path) -> tuple[np.ndarray, scipy.sparse.csr_array]:
    """The customers' ids, and their ratings with a column for each film's number."""
    customers, films, ratings = [], [], []
    for file in sorted([*folder.glob("combined_data_*.txt"), *folder.glob("training_set/mv_*.txt")]):
        # With the colon as a comment, a film's line is a number without a rating, and no column is text.
        types = {"id": "int32", "rating": "float32", "date": "category"}
        frame = pd.read_csv(file, header=None, names=list(types), dtype=types, comment=":")
        numbers, values = frame["id"].to_numpy(), frame["rating"].to_numpy()
        heads = np.isnan(values)
        starts = np.flatnonzero(heads)
        films.append(np.repeat(numbers[starts], np.diff(starts, append=len(heads)) - 1))
        customers.append(numbers[~heads])
        ratings.append(values[~heads])
    rows, ids = pd.factorize(np.concatenate(customers), sort=True)
    return ids, scipy.sparse.csr_array((np.concatenate(ratings), (rows, np.concatenate(films))))


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_pandas(folder: Path) -> tuple[float, int, str]:
    seconds, (_, matrix) = timed(lambda: with_pandas(folder))
    return seconds, matrix.nnz, f"{peak_bytes() / 1e9:.2f} GB"


def run_pvdask(folder: Path, scratch: Path, n_workers: int) -> tuple[float, int, str]:
    def read(source: Path, name: str) -> int:
        return ingest(Location.of(source), Location.of(scratch / name), ReadOptions()).n_entries

    simulate(Location.of(scratch / "warm"), rows=20_000, columns=200, ratings=200_000)
    with local_workers(n_workers, "4GB") as client:
        for turn in range(2 * n_workers):
            read(scratch / "warm", f"warm-{turn}")
        seconds, count = timed(lambda: read(folder, "store"))
        worker = max(client.run(peak_bytes).values())
    return seconds, count, f"{worker / 1e9:.2f} GB a worker, {peak_bytes() / 1e9:.2f} GB the driver"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--share", type=float, default=1.0, help="of the Prize's customers and ratings")
    parser.add_argument("--per-film", action="store_true", help="17,770 small files, not four large ones")
    parser.add_argument("--folder", type=Path, help="where the ratings are, or are to be simulated and kept")
    parser.add_argument("--workers", type=int, default=2)
    settings = parser.parse_args()
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as scratch, fresh:
        folder = settings.folder or Path(scratch, "ratings")
        if not folder.exists():
            rows, ratings = int(CUSTOMERS * settings.share), int(RATINGS * settings.share)
            write = partial(simulate, rows=rows, columns=FILMS, ratings=ratings, per_film=settings.per_film)
            fresh.submit(write, Location.of(folder)).result()
        for file in folder.rglob("*.txt"):
            with file.open("rb") as stream:
                while stream.read(2**24):
                    pass
        peer = fresh.submit(run_pandas, folder).result()
        ours = run_pvdask(folder, Path(scratch), settings.workers)
    assert ours[1] == peer[1], "the two sides read different numbers of ratings"
    sides = {"pandas and SciPy": peer, f"pvdask, {settings.workers} workers": ours}
    print_table(
        ["reader", "ratings", "seconds", "speed", "peak memory"],
        [
            (name, f"{count:,}", f"{seconds:.1f}", f"{peer[0] / seconds:.1f}×", memory)
            for name, (seconds, count, memory) in sides.items()
        ],
    )


if __name__ == "__main__":
    main()
