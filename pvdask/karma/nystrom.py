"""A kernel whose products cost time linear in the rows.

Its linear part is kept whole, since on ratings no few centres can stand for it. Centres carry the rest,
and what they miss of a row's diagonal is kept too, so that C and alpha keep their meaning.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
from dask.sizeof import sizeof

from pvdask._loops.panels import Panel
from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.karma.kernel import Kernel, whitened
from pvdask.karma.linear_part import LinearRows
from pvdask.karma.linear_systems import Preconditioner
from pvdask.karma.predictor import KernelPredictor
from pvdask.karma.problem import Solution
from pvdask.karma.sizing import spare_bytes
from pvdask.model_selection.splitters import draw_rows
from pvdask.parallel import tasks
from pvdask.preprocessing.weights import (
    weights_by_block,
)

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
        self._shared = tasks.broadcast(kernel), centres
        workers = tasks.workers()
        room = sum(spare_bytes(worker, data_bytes // len(workers)) for worker in workers)
        self.kept_share = min(room / (table.n_rows * n_centres * 4), 1.0) if n_centres else 1.0
        # Evenly spread, so that every worker has its share to recompute.
        kept = np.diff(np.floor(np.arange(len(table.parts) + 1) * self.kept_share)) > 0
        self._groups = table.submit("compare-with-centres", _prepare, *self._shared, each=kept.tolist())

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        weights = tasks.broadcast(self._weights(vectors))
        return np.concatenate(
            tasks.gather(self._submit("multiply-kernel", _multiply, vectors, weights)), axis=1, dtype=float
        )

    def expansion(self, solution: Solution) -> KernelPredictor:
        linear, coefficients = self._weights(solution.coefficients)
        rows = Table.of_block(self._rows)
        return KernelPredictor(self._kernel, rows, self._support, coefficients, solution.intercepts, linear)

    def _weights(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        linear, by_centre = tasks.reduce(self._submit("sum-kernel-weights", _accumulate, vectors))
        return linear, by_centre @ self._triangle.T @ self._triangle

    def _submit(
        self, name: str, function: Callable[..., Any], vectors: np.ndarray, *more: tasks.Handle
    ) -> list[tasks.Handle]:
        pieces = np.split(vectors.astype(self._kernel.dtype), self._offsets[1:-1], axis=1)
        calls = zip(self._groups, map(np.ascontiguousarray, pieces), strict=True)
        return [tasks.submit(name, function, *call, *self._shared, *more) for call in calls]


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


_SKETCH_BYTES = 2**27
_MOST_SKETCH_RANK = 512


def whiten(rows: Block, kernel: Kernel, beyond_linear: bool) -> tuple[Panel, np.ndarray]:
    """The centres' panel, and the lower triangle T for which TᵀT inverts the kernel among them."""
    panel = kernel.panel(rows)
    gram = kernel.matrix(panel, panel, beyond_linear=beyond_linear).astype(float)
    # Centres may repeat, and the entries carry float32's rounding.
    gram[np.diag_indices(len(gram))] += 1e-4 * (1 + gram.diagonal())
    factor = scipy.linalg.cholesky(gram, lower=True, check_finite=False)
    return panel, scipy.linalg.lapack.dtrtri(factor, lower=True)[0]


def sketch(
    table: Table, kernel: Kernel, diagonal: np.ndarray, seed: int, weights: np.ndarray | None
) -> Preconditioner:
    roots = None if weights is None else np.sqrt(weights)
    trace = float((diagonal if weights is None else diagonal * weights).sum())
    rank = int(np.clip(_SKETCH_BYTES // (4 * table.n_rows), 16, _MOST_SKETCH_RANK))
    rows = table.take(draw_rows(table.n_rows, rank, seed)).collect()
    centres = tasks.submit("whiten-centres", whiten, rows, kernel, False)
    handles = table.submit(
        "sketch-kernel", _sketch_block, tasks.broadcast(kernel), centres, each=weights_by_block(table, roots)
    )
    factor, gram = np.empty((table.n_rows, rows.n_rows), kernel.dtype), np.zeros((rows.n_rows, rows.n_rows))
    for piece in table.split(factor):
        # One at a time, so that the driver never holds the sketch twice.
        piece[:], square = tasks.gather([handles.pop(0)])[0]
        gram += square
    return Preconditioner(factor, gram, trace, roots)


def _sketch_block(
    block: Block, roots: np.ndarray | None, kernel: Kernel, centres: tuple[Panel, np.ndarray]
) -> tuple[np.ndarray, ...]:
    return kernel.normal_equations(kernel.panel(block), *centres, roots)
