"""From a kernel and a problem to a fitted function, by the solver that was asked for."""

from dataclasses import dataclass

import numpy as np

from pvdask.core import progress, tasks
from pvdask.core.blas import one_blas_thread
from pvdask.core.block import Block
from pvdask.core.table import Part, Table, block_sizes
from pvdask.kernels.panels import TILE_ROWS
from pvdask.solvers.karma import sizing
from pvdask.solvers.karma.admm import minimise
from pvdask.solvers.karma.centres import sketch
from pvdask.solvers.karma.cholesky import Cholesky
from pvdask.solvers.karma.exact import ExactKernel
from pvdask.solvers.karma.expansion import Expansion
from pvdask.solvers.karma.kernel import Kernel
from pvdask.solvers.karma.krylov import Krylov, Operator
from pvdask.solvers.karma.nystrom import NystromKernel
from pvdask.solvers.karma.online import solve_online
from pvdask.solvers.karma.problem import Problem, Solution
from pvdask.solvers.karma.scaling import Scaling

# Rows of a model up to this size come to the driver, so that it outlives its cluster.
_PORTABLE_BYTES = 2**29
_MOST_GROUP_ROWS = 32_768
# Steps on a factorised kernel are cheap, so they get this many times `max_iter`.
_FACTORISED_ALLOWANCE = 10


@dataclass(frozen=True)
class Plan:
    solver: str
    centres: int
    tol: float
    max_iter: int
    seed: int

    def in_one_task(self, n_rows: int) -> bool:
        return self.solver == "exact" and n_rows <= sizing.ONE_TASK_ROWS

    def check_room(self, n_rows: int, scaling: Scaling) -> None:
        rows = sizing.row_bytes(n_rows, scaling)
        if self.in_one_task(n_rows):
            sizing.require_room("exact", 2 * 8 * n_rows**2 + rows)
        elif self.solver == "nystrom":
            scratch = 8 * self.centres * (min(n_rows, _group_rows(n_rows)) + 3 * min(n_rows, self.centres))
            sizing.require_room("nystrom", scratch, rows, ", or more --workers")
        else:
            sizing.require_room(self.solver, rows, 0, ", or --solver nystrom")


def fit_expansion(
    table: Table,
    kernel: Kernel,
    diagonal: np.ndarray,
    problem: Problem,
    plan: Plan,
) -> tuple[Expansion, Solution]:
    data_bytes = sizing.row_bytes(table.n_rows, kernel.scaling)

    def iterate(operator: Operator, groups: Table) -> Solution:
        with one_blas_thread():
            preconditioner = sketch(groups, kernel, float(diagonal.sum()), plan.seed)
            system = Krylov(operator, preconditioner, problem.targets.shape)
            return minimise(system, problem, plan.tol, plan.max_iter)

    if plan.in_one_task(table.n_rows):
        solution, rounds = tasks.run("solve-kernel", _solve_whole, table.handles(), kernel, problem, plan)
        for result in rounds:
            progress.end_round(result)
    elif plan.solver == "online":
        solution = solve_online(table, kernel, problem, plan.seed)
    else:
        groups = table.regroup(block_sizes(table.n_rows, _group_rows(table.n_rows)))
        if plan.solver == "nystrom":
            nystrom = NystromKernel(groups, kernel, plan.centres, plan.seed, data_bytes)
            solution = iterate(nystrom, groups)
            with one_blas_thread():
                return nystrom.expansion(solution), solution
        solution = iterate(ExactKernel(groups, kernel, float(diagonal.max()) or 1.0, data_bytes), groups)
    support = solution.coefficients.any(axis=0)
    rows = table.take(support)
    rows = rows.regroup(block_sizes(rows.n_rows, 8 * TILE_ROWS))
    if data_bytes <= _PORTABLE_BYTES:
        rows = Table(tuple(Part(block, block.n_rows) for block in tasks.gather(rows.handles())), rows.columns)
    return Expansion(kernel, rows, solution.coefficients[:, support], solution.intercepts), solution


def _group_rows(n_rows: int) -> int:
    """Whole tiles, and about 16 groups until those would grow too large."""
    return int(np.clip(-(-n_rows // (16 * TILE_ROWS)) * TILE_ROWS, 4 * TILE_ROWS, _MOST_GROUP_ROWS))


def _solve_whole(
    blocks: list[Block], kernel: Kernel, problem: Problem, plan: Plan
) -> tuple[Solution, list[progress.Round]]:
    panel, rounds = kernel.panel(Block.stack(blocks)), progress.Rounds()
    system = Cholesky(kernel.matrix(panel, panel))
    with progress.listening(rounds):
        return minimise(system, problem, plan.tol, _FACTORISED_ALLOWANCE * plan.max_iter, polish=True), list(
            rounds
        )
