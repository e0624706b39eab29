"""From a kernel and a problem to a fitted function, by the solver that was asked for."""

from dataclasses import replace

import numpy as np

from pvdask._loops.panels import TILE_ROWS
from pvdask.data.block import Block
from pvdask.data.table import Part, Table, block_sizes
from pvdask.karma import sizing
from pvdask.karma.admm import minimise
from pvdask.karma.exact import ExactKernel
from pvdask.karma.kernel import Kernel, KernelCache
from pvdask.karma.linear_systems import Cholesky, Krylov, Preconditioner
from pvdask.karma.nystrom import NystromKernel, sketch
from pvdask.karma.online import solve_online
from pvdask.karma.predictor import KernelPredictor
from pvdask.karma.prepared import Prepared
from pvdask.karma.problem import Problem, Solution
from pvdask.karma.sizing import SolverPlan
from pvdask.parallel import progress, tasks
from pvdask.parallel.tasks import one_blas_thread

# Rows of a model up to this size come to the driver, so that it outlives its cluster.
_PORTABLE_BYTES = 2**29
# Steps on a factorised kernel are cheap, so they get this many times `max_iter`.
_FACTORISED_ALLOWANCE = 10


def fit_predictor(
    prepared: Prepared, dtype: str, problem: Problem, plan: SolverPlan, cache: KernelCache
) -> tuple[KernelPredictor, Solution]:
    table, kernel = prepared.table, replace(prepared.kernel, dtype=dtype)
    data_bytes = sizing.row_bytes(table.n_rows, kernel.scaling)

    def spread() -> tuple[ExactKernel | NystromKernel, Preconditioner]:
        preconditioner = sketch(table, kernel, prepared.diagonal, plan.seed, prepared.weights)
        if plan.solver == "nystrom":
            return NystromKernel(table, kernel, plan.centres, plan.seed, data_bytes), preconditioner
        return ExactKernel(table, kernel, float(prepared.diagonal.max()) or 1.0, data_bytes), preconditioner

    if plan.in_one_task(table.n_rows):
        solution, rounds = tasks.run("solve-kernel", _solve_whole, table.handles(), kernel, problem, plan)
        for result in rounds:
            progress.end_round(result)
    elif plan.solver == "online":
        solution = solve_online(table, kernel, problem, plan.seed)
    else:
        with one_blas_thread():
            operator, preconditioner = cache.get("kernel blocks", (prepared, dtype, plan), spread)
            system = Krylov(operator, preconditioner, problem.targets.shape, prepared.weights)
            solution = minimise(system, problem, plan.tol, plan.max_iter)
            if isinstance(operator, NystromKernel):
                return operator.expansion(solution), solution
    support = solution.coefficients.any(axis=0)
    rows = table.take(support)
    rows = rows.regroup(block_sizes(rows.n_rows, 8 * TILE_ROWS))
    if data_bytes <= _PORTABLE_BYTES:
        rows = Table(tuple(Part(block, block.n_rows) for block in tasks.gather(rows.handles())), rows.columns)
    coefficients = solution.coefficients[:, support]
    return KernelPredictor(kernel, rows, np.flatnonzero(support), coefficients, solution.intercepts), solution


def _solve_whole(
    blocks: list[Block], kernel: Kernel, problem: Problem, plan: SolverPlan
) -> tuple[Solution, list[progress.Round]]:
    panel, rounds = kernel.panel(Block.stack(blocks)), progress.Rounds()
    system = Cholesky(kernel.matrix(panel, panel), problem.weights)
    with progress.listening(rounds):
        solution = minimise(system, problem, plan.tol, _FACTORISED_ALLOWANCE * plan.max_iter, polish=True)
    return solution, list(rounds)
