"""A kernel whose products cost time linear in the rows.

Its linear part is kept whole, since on ratings no few centres can stand for it. Centres carry the rest,
and what they miss of a row's diagonal is kept too, so that C and alpha keep their meaning.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from pvdask.core import tasks
from pvdask.core.block import Block
from pvdask.core.table import Table
from pvdask.kernels.panels import Panel
from pvdask.solvers.karma.centres import whiten, whitened
from pvdask.solvers.karma.drawing import draw_rows
from pvdask.solvers.karma.expansion import Expansion
from pvdask.solvers.karma.kernel import Kernel
from pvdask.solvers.karma.linear_part import LinearRows
from pvdask.solvers.karma.problem import Solution
from pvdask.solvers.karma.sizing import spare_bytes

_Centres = tuple[Panel, np.ndarray] | None


@dataclass(frozen=True, eq=False)
class _Group:
    linear: LinearRows
    missed: np.ndarray
    # Entries against the centres or, where there is no room for them, the panel that gives them.
    against: np.ndarray | Panel

    def entries(self, kernel: Kernel, centres: _Centres) -> np.ndarray:
        if isinstance(self.against, Panel) and centres:
            return kernel.matrix(self.against, centres[0], beyond_linear=True)
        return np.asarray(self.against)


sizeof.register(_Group, lambda group: sizeof(group.linear) + group.against.nbytes)


class NystromKernel:
    def __init__(self, table: Table, kernel: Kernel, n_centres: int, seed: int, data_bytes: int) -> None:
        n_centres = 0 if kernel.formula.is_linear else min(n_centres, table.n_rows)
        self._kernel, self._offsets = kernel, table.offsets
        drawn = draw_rows(table.n_rows, n_centres, seed)
        self._rows, self._support = table.take(drawn).collect(), np.flatnonzero(drawn)
        centres, self._triangle = None, np.empty((0, 0))
        if n_centres:
            centres = tasks.submit("whiten-centres", whiten, self._rows, kernel, True)
            self._triangle = tasks.gather([centres])[0][1]
        self._shared = tasks.share(kernel), centres
        workers = tasks.workers()
        room = sum(spare_bytes(worker, data_bytes // len(workers)) for worker in workers)
        self.kept_share = min(room / (table.n_rows * n_centres * 4), 1.0) if n_centres else 1.0
        # Evenly spread, so that every worker has its share to recompute.
        kept = np.diff(np.floor(np.arange(len(table.parts) + 1) * self.kept_share)) > 0
        self._groups = table.submit("compare-with-centres", _prepare, *self._shared, each=kept.tolist())

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        weights = tasks.share(self._weights(vectors))
        return np.concatenate(self._each("multiply-kernel", _multiply, vectors, weights), axis=1, dtype=float)

    def expansion(self, solution: Solution) -> Expansion:
        linear, coefficients = self._weights(solution.coefficients)
        rows = Table.of_block(self._rows)
        return Expansion(self._kernel, rows, self._support, coefficients, solution.intercepts, linear)

    def _weights(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        linear, by_centre = zip(*self._each("sum-kernel-weights", _accumulate, vectors), strict=True)
        totals = np.sum(by_centre, axis=0, dtype=float)
        return np.sum(linear, axis=0, dtype=float), totals @ self._triangle.T @ self._triangle

    def _each(
        self, name: str, function: Callable[..., Any], vectors: np.ndarray, *more: tasks.Handle
    ) -> list:
        pieces = np.split(vectors.astype(self._kernel.dtype), self._offsets[1:-1], axis=1)
        calls = zip(self._groups, map(np.ascontiguousarray, pieces), strict=True)
        return tasks.gather([tasks.submit(name, function, *call, *self._shared, *more) for call in calls])


def _prepare(block: Block, keep: bool, kernel: Kernel, centres: _Centres) -> _Group:
    linear = LinearRows.of(block, kernel)
    if centres is None:
        return _Group(linear, np.zeros(block.n_rows), np.empty((block.n_rows, 0), kernel.dtype))
    panel = kernel.panel(block)
    entries = kernel.matrix(panel, centres[0], beyond_linear=True)
    slabs = (whitened(entries[start : start + 2048], centres[1]) for start in range(0, len(entries), 2048))
    explained = np.concatenate([np.vecdot(slab, slab) for slab in slabs])
    return _Group(linear, np.maximum(linear.rest_diagonal - explained, 0), entries if keep else panel)


def _accumulate(
    group: _Group, vectors: np.ndarray, kernel: Kernel, centres: _Centres
) -> tuple[np.ndarray, ...]:
    return group.linear.accumulate(vectors), vectors @ group.entries(kernel, centres)


def _multiply(
    group: _Group,
    vectors: np.ndarray,
    kernel: Kernel,
    centres: _Centres,
    weights: tuple[np.ndarray, np.ndarray],
) -> np.ndarray:
    from_centres = weights[1].astype(kernel.dtype) @ group.entries(kernel, centres).T
    return group.linear.multiply(weights[0]) + from_centres + group.missed * vectors
