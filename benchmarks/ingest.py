"""Ingest of simulated data: the Prize's ratings, or a tall Parquet table and then a batch of it.

    python -m benchmarks.ingest [--share 0.1] [--per-film] [--folder DIR]
    python -m benchmarks.ingest --table [--share 0.1] [--folder DIR]

Each side runs once, in processes of its own, on the same cores and with the files in the page cache as far
as they fit. pvdask's workers are started and warmed up beforehand.

For ratings the peer is pandas `read_csv` and a SciPy CSR matrix. It leaves the dates as categories and keeps
its matrix in memory. pvdask also converts the dates, checks for repeated ratings and writes a checksummed
store.

For the table, of 50 million rows, the peer is pandas `read_parquet` and a zarr array with pvdask's
compressor, a file at a time. pvdask also checks the values, and writes ids, a mask and checksums. A batch of
10,000 rows is then appended, and also to a store of a tenth of the rows. This needs 25 GB of disk.
"""

import argparse
import multiprocessing
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import zarr
from zarr.codecs import BloscCodec

from benchmarks.common import local_workers, print_table, timed
from pvdask.datasets.simulate import simulate, simulate_table
from pvdask.io.location import Location
from pvdask.io.readers.ingest import ingest
from pvdask.io.store.options import ReadOptions
from pvdask.io.store.store import Store

CUSTOMERS, FILMS, RATINGS = 480_189, 17_770, 100_480_507
ROWS, BATCH_ROWS, ROWS_A_CHUNK = 50_000_000, 10_000, 2**16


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


def peaks(client: Any) -> str:
    worker = max(client.run(peak_bytes).values())
    return f"{worker / 1e9:.2f} GB a worker, {peak_bytes() / 1e9:.2f} GB the driver"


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
        return seconds, count, peaks(client)


def copy_to_zarr(parts: list[Path], path: Path) -> int:
    """The number of entries that were copied."""
    array, count = None, 0
    for part in parts:
        values = pd.read_parquet(part).to_numpy()
        if array is None:
            shape, chunks = (0, values.shape[1]), (ROWS_A_CHUNK, values.shape[1])
            codec = BloscCodec(cname="lz4", clevel=1, shuffle="shuffle")
            array = zarr.create_array(path, shape=shape, chunks=chunks, dtype=values.dtype, compressors=codec)
        array.append(values)
        count += np.count_nonzero(values == values)
    return count


def run_zarr(folder: Path, scratch: Path) -> tuple[float, int, str]:
    parts = sorted(folder.glob("part-*.parquet"))
    copy_to_zarr(parts[:1], scratch / "peer" / "warm")
    seconds, count = timed(lambda: copy_to_zarr(parts, scratch / "peer" / "whole"))
    shutil.rmtree(scratch / "peer")
    return seconds, count, f"{peak_bytes() / 1e9:.2f} GB"


def run_table(folder: Path, scratch: Path, n_workers: int) -> tuple[tuple[float, int, str], list[tuple]]:
    """The whole table's figures, and those of appending to each store."""

    def read(source: Path, name: str, **settings: Any) -> Store:
        return ingest(Location.of(source), Location.of(scratch / name), ReadOptions(), **settings)

    with local_workers(n_workers, "4GB") as client:
        for turn in range(2 * n_workers):
            simulate_table(Location.of(scratch / f"batch-{turn}"), rows=BATCH_ROWS, seed=turn)
            read(scratch / f"batch-{turn}", "warm", mode="append")
        seconds, store = timed(lambda: read(folder, "store"))
        whole = seconds, store.n_entries, peaks(client)
        simulate_table(Location.of(scratch / "tenth"), rows=store.n_rows // 10)
        small_seconds, small = timed(lambda: read(scratch / "tenth", "small"))
        appends = []
        for name, n_rows, at_once in ("small", small.n_rows, small_seconds), ("store", store.n_rows, seconds):
            batch_seconds, grown = timed(partial(read, scratch / "batch-0", name, mode="append"))
            assert grown.n_rows == n_rows + BATCH_ROWS, "the batch was not appended"
            appends.append((f"{n_rows:,}", f"{batch_seconds:.2f}", f"{at_once / batch_seconds:.1f}×"))
    return whole, appends


def cache(files: Iterable[Path]) -> None:
    for file in files:
        with file.open("rb") as stream:
            while stream.read(2**24):
                pass


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--share", type=float, default=1.0, help="of the rows, and of the ratings")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--per-film", action="store_true", help="17,770 small files, not four large ones")
    kind.add_argument("--table", action="store_true", help="a tall table, not ratings")
    parser.add_argument("--folder", type=Path, help="where the data is, or is to be simulated and kept")
    parser.add_argument("--workers", type=int, default=2)
    settings = parser.parse_args()
    if settings.table:
        write = partial(simulate_table, rows=int(ROWS * settings.share))
    else:
        rows, ratings = int(CUSTOMERS * settings.share), int(RATINGS * settings.share)
        write = partial(simulate, rows=rows, columns=FILMS, ratings=ratings, per_film=settings.per_film)
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as name, fresh:
        scratch, appends = Path(name), []
        folder = settings.folder or scratch / "source"
        if not folder.exists():
            fresh.submit(write, Location.of(folder)).result()
        cache(folder.rglob("*.parquet" if settings.table else "*.txt"))
        if settings.table:
            peer = fresh.submit(run_zarr, folder, scratch).result()
            ours, appends = run_table(folder, scratch, settings.workers)
        else:
            peer = fresh.submit(run_pandas, folder).result()
            ours = run_pvdask(folder, scratch, settings.workers)
    assert ours[1] == peer[1], "the two sides read different numbers of entries"
    peer_name = "pandas and zarr" if settings.table else "pandas and SciPy"
    sides = {peer_name: peer, f"pvdask, {settings.workers} workers": ours}
    print_table(
        ["reader", "entries", "seconds", "speed", "peak memory"],
        [
            (name, f"{count:,}", f"{seconds:.1f}", f"{peer[0] / seconds:.1f}×", memory)
            for name, (seconds, count, memory) in sides.items()
        ],
    )
    if appends:
        print()
        print_table(["rows in the store", "seconds to append", "speed over ingesting the store"], appends)


if __name__ == "__main__":
    main()
