"""Which data the learnt kernel is for."""

import numpy as np

from pvdask.data.block import Block
from pvdask.data.dataset import Dataset
from pvdask.exceptions import InputError
from pvdask.karma.kernel import Kernel
from pvdask.karma.linear_systems import Cholesky
from pvdask.karma.params import KernelParams
from pvdask.karma.scaling import Scaling
from pvdask.model_selection.splitters import draw_rows
from pvdask.parallel import tasks
from pvdask.preprocessing.moments import ColumnMoments

# Conditioning on a row's entries costs the cube of the columns.
_MOST_COLUMNS = 400
_FEWEST_ROWS = 50
_PROBED_ROWS = 768
# The leave-one-out error, as a share of the variance, below which the paper's kernel is as good as exact.
_EXACT = 0.002


def suits_learning(data: Dataset, seed: int) -> bool:
    """It is for tables. Sparse ratings, images and noiseless low-rank rows are better served by overlaps."""
    table = data.table
    if table.columns.ratings or table.n_columns > _MOST_COLUMNS or len(data) < _FEWEST_ROWS:
        return False
    moments = ColumnMoments.of(table)
    if not moments.varies.any() or (moments.is_sparse and table.n_columns > 50):
        return False
    if data.n_classes or table.columns.categories:
        return True
    rows = draw_rows(len(data), _PROBED_ROWS, seed)
    return not tasks.run("probe-kernel", _is_exact, table.take(rows).handles(), data.y[rows], moments)


def check_learnable(data: Dataset) -> None:
    if len(data) < 10 or data.table.n_columns > 5 * _MOST_COLUMNS:
        raise InputError(
            f"The learnt kernel needs at least 10 rows and at most {5 * _MOST_COLUMNS:,} columns, "
            f"and the data has {len(data):,} and {data.table.n_columns:,}.",
            "Use kernel='auto'.",
            "Leave out --kernel.",
        )


def _is_exact(blocks: list[Block], y: np.ndarray, moments: ColumnMoments) -> bool:
    rows, params = Block.stack(blocks), KernelParams(3, "standard")
    scaling = Scaling.of(params, moments)
    kernel = Kernel.fit(params, scaling, scaling.apply(rows, "float64")[1], "float64")
    panel, centred = kernel.panel(rows), y - y.mean()
    scores = Cholesky(kernel.matrix(panel, panel)).leave_one_out(centred[None], 1e-6)
    return bool(np.mean((scores - centred) ** 2) <= _EXACT * y.var())
