"""Products with the whole kernel. Workers keep the tiles that fit, and compute the others each time.

A strip is one tile of rows against the half of all tiles that follows it in a circle, so strips cost
the same and cover each pair once. Sums are in fixed point, where their order cannot matter: however
the strips are dealt out, the product is the same to the last bit.
"""

import numpy as np
from dask.sizeof import sizeof

from pvdask.core import tasks
from pvdask.core.table import Table
from pvdask.kernels.multiply import MANY_VECTORS, add_fixed_point, multiply_both_ways
from pvdask.kernels.panels import TILE_ROWS, Panel
from pvdask.solvers.karma.kernel import Kernel, submit_panels
from pvdask.solvers.karma.sizing import spare_bytes


class _Shard:
    """Some strips, and those of their tiles that are kept."""

    def __init__(self, kernel: Kernel, panels: list[Panel], strips: range, most_kept: int) -> None:
        self.strips = strips
        self.kept: dict[tuple[int, int], np.ndarray] = {}
        tiles = _tiles(panels)
        for strip in strips:
            partners = _partners(strip, len(tiles))[: most_kept - len(self.kept)]
            if partners:
                index = kernel.index(tiles[strip])
                self.kept.update({(other, strip): kernel.tile(tiles[other], index) for other in partners})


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
        self._shards: list[tuple[tasks.Handle, str]] = []
        self._dtype = kernel.dtype
        self.kept_share = 0.0

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        self._deal()
        shared = self._kernel, self._panels, vectors.astype(self._dtype), 1 / self._unit
        handles = [
            tasks.submit("multiply-kernel", _multiply, shard, *shared, near=address)
            for shard, address in self._shards
        ]
        return sum(tasks.gather(handles)) * self._unit

    def _deal(self) -> None:
        """Share the strips among the workers' threads, anew whenever one has come or gone.

        Not before the first pass: behind other tasks, a shard could be stolen by a worker that has its own.
        """
        workers = tasks.workers()
        if workers == self._workers:
            return
        self._workers, self._shards = workers, []
        seats = [worker for worker in workers for _ in range(worker.threads)]
        kept = 0
        for seat, worker in enumerate(seats[: self._n_tiles]):
            strips = range(seat, self._n_tiles, len(seats))
            room = spare_bytes(worker, self._data_bytes) // worker.threads // self._tile_bytes
            count = min(room, sum(len(_partners(strip, self._n_tiles)) for strip in strips))
            arguments = self._kernel, self._panels, strips, count
            shard = tasks.submit("keep-kernel-blocks", _Shard, *arguments, near=worker.address)
            self._shards.append((shard, worker.address))
            kept += count
        self.kept_share = kept / (self._n_tiles * (self._n_tiles + 1) / 2)


def _tiles(panels: list[Panel]) -> list[Panel]:
    return [tile for panel in panels for _, tile in panel.tiles()]


def _partners(strip: int, n_tiles: int) -> list[int]:
    # With an even count, opposite tiles would meet twice.
    reach = n_tiles // 2 - (n_tiles % 2 == 0 and strip >= n_tiles // 2)
    return [(strip + step) % n_tiles for step in range(reach + 1)]


def _multiply(
    shard: _Shard, kernel: Kernel, panels: list[Panel], vectors: np.ndarray, scale: float
) -> np.ndarray:
    tiles = _tiles(panels)
    pieces = [vectors[:, start : start + TILE_ROWS].copy() for start in range(0, vectors.shape[1], TILE_ROWS)]
    sums = np.zeros(vectors.shape, np.int64)
    for strip in shard.strips:
        index = None
        for other in _partners(strip, len(tiles)):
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
    return sums
