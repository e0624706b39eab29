"""Rows drawn to stand for the rest, and the low-rank sketch of the kernel that they give."""

import numpy as np
import scipy.linalg

from pvdask.core import tasks
from pvdask.core.block import Block
from pvdask.core.table import Table
from pvdask.kernels.panels import Panel
from pvdask.solvers.karma.drawing import draw_rows
from pvdask.solvers.karma.kernel import Kernel
from pvdask.solvers.karma.krylov import Preconditioner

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


def whitened(entries: np.ndarray, triangle: np.ndarray) -> np.ndarray:
    """entries @ Tᵀ, at half the cost of a general product."""
    (multiply,) = scipy.linalg.get_blas_funcs(("trmm",), (entries,))
    return multiply(1.0, triangle.astype(entries.dtype), entries.T, lower=True).T


def sketch(table: Table, kernel: Kernel, trace: float, seed: int) -> Preconditioner:
    rank = int(np.clip(_SKETCH_BYTES // (4 * table.n_rows), 16, _MOST_SKETCH_RANK))
    rows = table.take(draw_rows(table.n_rows, rank, seed)).collect()
    centres = tasks.submit("whiten-centres", whiten, rows, kernel, False)
    handles = table.submit("sketch-kernel", _sketch_block, tasks.share(kernel), centres)
    factor, gram = np.empty((table.n_rows, rows.n_rows), kernel.dtype), np.zeros((rows.n_rows, rows.n_rows))
    for piece in table.split(factor):
        # One at a time, so that the driver never holds the sketch twice.
        piece[:], square = tasks.gather([handles.pop(0)])[0]
        gram += square
    return Preconditioner(factor, gram, trace)


def _sketch_block(block: Block, kernel: Kernel, centres: tuple[Panel, np.ndarray]) -> tuple[np.ndarray, ...]:
    factor = whitened(kernel.matrix(kernel.panel(block), centres[0]), centres[1])
    return factor, factor.T @ factor
