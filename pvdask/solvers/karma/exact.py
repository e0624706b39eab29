"""Products with the whole kernel. Workers keep the tiles that fit, and compute the others each time.

Sums are in fixed point, where their order cannot matter: however the strips are dealt out, the product is
the same to the last bit.
"""

import time

import numpy as np
from dask.sizeof import sizeof

from pvdask.core import tasks
from pvdask.core.table import Table
from pvdask.kernels.multiply import MANY_VECTORS, add_fixed_point, multiply_both_ways
from pvdask.kernels.panels import TILE_ROWS, Panel
from pvdask.solvers.karma.kernel import Kernel, submit_panels
from pvdask.solvers.karma.sizing import spare_bytes
from pvdask.solvers.karma.strips import Seat, deal, partners


class _Shard:
    """The tiles that one seat keeps."""

    def __init__(self, kernel: Kernel, panels: list[Panel], strips: list[int], most_kept: int) -> None:
        self.kept: dict[tuple[int, int], np.ndarray] = {}
        tiles = _tiles(panels)
        for strip in strips:
            if others := partners(strip, len(tiles))[: most_kept - len(self.kept)]:
                index = kernel.index(tiles[strip])
                self.kept.update({(other, strip): kernel.tile(tiles[other], index) for other in others})


sizeof.register(_Shard, lambda shard: sum(tile.nbytes for tile in shard.kept.values()))


class ExactKernel:
    def __init__(self, table: Table, kernel: Kernel, largest_entry: float, data_bytes: int) -> None:
        """All of the table's blocks but the last must be whole tiles."""
        self._kernel = tasks.share(kernel)
        self._panels = submit_panels(table, self._kernel)
        self._n_tiles = -(-table.n_rows // TILE_ROWS)
        self._tile_bytes = TILE_ROWS**2 * np.dtype(kernel.dtype).itemsize
        self._data_bytes = data_bytes
        self._unit = largest_entry * np.sqrt(table.n_rows) / 2.0**60
        self._workers: list[tasks.Worker] = []
        self._seats: list[Seat] = []
        self._shards: list[tasks.Handle] = []
        self._dtype = kernel.dtype
        self.kept_share = 0.0

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        self._seat_workers()
        shared = self._kernel, self._panels, vectors.astype(self._dtype), 1 / self._unit
        hands = deal(self._seats, self._n_tiles)
        handles = [
            tasks.submit("multiply-kernel", _multiply, shard, hand, *shared, near=seat.address)
            for seat, shard, hand in zip(self._seats, self._shards, hands, strict=True)
        ]
        sums, times = zip(*tasks.gather(handles), strict=True)
        for seat, hand, seconds in zip(self._seats, hands, times, strict=True):
            seat.paces.append(seconds / seat.load(hand, self._n_tiles))
        return sum(sums) * self._unit

    def _seat_workers(self) -> None:
        """Have each thread keep what it has room for, anew whenever a worker has come or gone.

        Not before the first pass: behind other tasks, a shard could be stolen by a worker that has its own.
        """
        workers = tasks.workers()
        if workers == self._workers:
            return
        self._workers, self._seats, self._shards = workers, [], []
        threads = [worker for worker in workers for _ in range(worker.threads)]
        for number, worker in enumerate(threads[: self._n_tiles]):
            room = spare_bytes(worker, self._data_bytes) // worker.threads // self._tile_bytes
            seat = Seat.of(worker.address, range(number, self._n_tiles, len(threads)), room, self._n_tiles)
            arguments = self._kernel, self._panels, seat.strips, seat.n_kept
            self._seats.append(seat)
            self._shards.append(tasks.submit("keep-kernel-blocks", _Shard, *arguments, near=seat.address))
        self.kept_share = sum(seat.n_kept for seat in self._seats) / (self._n_tiles * (self._n_tiles + 1) / 2)


def _tiles(panels: list[Panel]) -> list[Panel]:
    return [tile for panel in panels for _, tile in panel.tiles()]


def _multiply(
    shard: _Shard, strips: list[int], kernel: Kernel, panels: list[Panel], vectors: np.ndarray, scale: float
) -> tuple[np.ndarray, float]:
    """The strips' part of the product, and the seconds that it took."""
    started, tiles = time.perf_counter(), _tiles(panels)
    pieces = [vectors[:, start : start + TILE_ROWS].copy() for start in range(0, vectors.shape[1], TILE_ROWS)]
    sums = np.zeros(vectors.shape, np.int64)
    for strip in strips:
        index = None
        for other in partners(strip, len(tiles)):
            tile = shard.kept.get((other, strip))
            if tile is None:
                index = index or kernel.index(tiles[strip])
                tile = kernel.tile(tiles[other], index)
            if len(vectors) < MANY_VECTORS:
                by_row, by_column = multiply_both_ways(tile, pieces[other], pieces[strip])
            else:
                by_row, by_column = pieces[strip] @ tile.T, pieces[other] @ tile
            add_fixed_point(by_row, scale, sums, other * TILE_ROWS)
            if other != strip:
                add_fixed_point(by_column, scale, sums, strip * TILE_ROWS)
    return sums, time.perf_counter() - started
