"""Which solver runs, on what groups of rows, and whether the workers can hold it."""

from dataclasses import dataclass

import numpy as np

from pvdask.core.table import block_sizes
from pvdask.kernels.panels import TILE_ROWS
from pvdask.solvers.karma import sizing
from pvdask.solvers.karma.scaling import Scaling

_MOST_GROUP_ROWS = 32_768


@dataclass(frozen=True)
class Plan:
    solver: str
    centres: int
    tol: float
    max_iter: int
    seed: int

    def in_one_task(self, n_rows: int) -> bool:
        return self.solver == "exact" and n_rows <= sizing.ONE_TASK_ROWS

    def group_sizes(self, n_rows: int) -> tuple[int, ...]:
        """Whole tiles, and about 16 groups until those would grow too large."""
        size = np.clip(-(-n_rows // (16 * TILE_ROWS)) * TILE_ROWS, 4 * TILE_ROWS, _MOST_GROUP_ROWS)
        return block_sizes(n_rows, int(size))

    def check_room(self, n_rows: int, scaling: Scaling) -> None:
        rows = sizing.row_bytes(n_rows, scaling)
        if self.in_one_task(n_rows):
            sizing.require_room("exact", 2 * 8 * n_rows**2 + rows)
        elif self.solver == "nystrom":
            scratch = 8 * self.centres * (self.group_sizes(n_rows)[0] + 3 * min(n_rows, self.centres))
            sizing.require_room("nystrom", scratch, rows, ", or more --workers")
        else:
            sizing.require_room(self.solver, rows, 0, ", or --solver nystrom")
