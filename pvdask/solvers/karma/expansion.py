"""A fitted kernel function, and its values on new rows."""

from dataclasses import dataclass, field

import numpy as np

from pvdask.core import tasks
from pvdask.core.block import Block
from pvdask.core.saving import saved_as
from pvdask.core.table import Table
from pvdask.kernels.panels import Panel
from pvdask.solvers.karma.calibration import Link
from pvdask.solvers.karma.kernel import Kernel, submit_panels
from pvdask.solvers.karma.linear_part import LinearRows
from pvdask.solvers.karma.views import Views

# Rows are scored this many at a time, since their views can be several times their size.
_SLAB_ROWS = 8192


@saved_as("karma-expansion")
@dataclass(frozen=True, eq=False)
class Expansion:
    """Σ coefficient·k(row, x) + intercept, for each line of coefficients.

    With `linear` weights, they carry the kernel's linear part, and the rows only the rest of it.
    """

    kernel: Kernel
    rows: Table
    coefficients: np.ndarray
    intercepts: np.ndarray
    linear: np.ndarray | None = None
    # What a row with no entries gets instead.
    baseline: np.ndarray | None = None
    link: Link | None = None
    limits: tuple[float, float] | None = None
    views: Views = field(default_factory=Views)

    def submit(self, table: Table) -> list[tasks.Handle]:
        """For each block, a task that gives its scores, rows × lines."""
        kernel = tasks.share(self.kernel)
        weights = tasks.share(
            (
                self.coefficients,
                self.intercepts,
                self.linear,
                self.baseline,
                self.link,
                self.limits,
                self.views,
            )
        )
        return table.submit("predict-kernel", _scores, kernel, submit_panels(self.rows, kernel), weights)


def weighted_sums(
    panel: Panel, kernel: Kernel, others: list[Panel], coefficients: np.ndarray, beyond_linear: bool = False
) -> np.ndarray:
    """coefficients @ K(others, panel), one tile at a time."""
    sums = np.zeros((len(coefficients), len(panel)))
    tiles = [tile for other in others for _, tile in other.tiles()]
    pieces = np.split(coefficients.astype(kernel.dtype), np.cumsum([len(tile) for tile in tiles]), axis=1)
    for rows, own in panel.tiles():
        index = kernel.index(own)
        for tile, piece in zip(tiles, pieces[:-1], strict=True):
            sums[:, rows] += piece @ kernel.tile(tile, index, beyond_linear=beyond_linear)
    return sums


def _scores(block: Block, kernel: Kernel, others: list[Panel], weights: tuple) -> np.ndarray:
    if block.n_rows > _SLAB_ROWS:
        slabs = np.split(np.arange(block.n_rows), range(_SLAB_ROWS, block.n_rows, _SLAB_ROWS))
        return np.vstack([_scores(block.take(rows), kernel, others, weights) for rows in slabs])
    coefficients, intercepts, linear, baseline, link, limits, views = weights
    empty, block = block.row_counts == 0, views.extend(block)
    scores = np.tile(intercepts, (block.n_rows, 1))
    if others:
        scores += weighted_sums(kernel.panel(block), kernel, others, coefficients, linear is not None).T
    if linear is not None:
        scores += LinearRows.of(block, kernel).multiply(linear).T
    scores = scores if link is None else link(scores)
    if baseline is not None:
        scores[empty] = baseline
    return scores if limits is None else np.clip(scores, *limits)
