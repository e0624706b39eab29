"""What a kernel solve costs, which solver that calls for, and whether the workers can hold it."""

from dask.utils import format_bytes

from pvdask.core import tasks
from pvdask.core.errors import InputError
from pvdask.solvers.karma.scaling import Scaling

# Up to here one task holds the kernel, in float64, and factorises it.
ONE_TASK_ROWS = 4096

# At an effort of 1, the exact solver takes on this many rows, and this many core-seconds for one kernel.
_EXACT_ROWS = 32_768
_EXACT_SECONDS = 30
# What an entry costs besides its products and overlap.
_FINISH_NANOSECONDS = 1.5
# A worker with its libraries loaded, and one task's scratch space.
_IDLE_BYTES = 400 * 2**20


def kernel_seconds(n_entries: float, scaling: Scaling) -> float:
    """Core-seconds to compute this many entries of the kernel, on a processor with AVX2."""
    return n_entries * (scaling.tiers.entry_nanoseconds + _FINISH_NANOSECONDS) / 1e9


def exact_rows(effort: float) -> int:
    """The most rows that the exact solver takes on of its own accord."""
    return int(_EXACT_ROWS * effort**0.5)


def choose_solver(n_rows: int, scaling: Scaling, effort: float) -> str:
    affordable = n_rows <= exact_rows(effort)
    quick = kernel_seconds(n_rows**2 / 2, scaling) <= effort * _EXACT_SECONDS
    return "exact" if n_rows <= ONE_TASK_ROWS or (affordable and quick) else "nystrom"


def default_centres(effort: float) -> int:
    return round(1024 * effort**0.5)


def sample_rows(effort: float) -> int:
    """The rows on which settings are tried. A try costs their cube."""
    return min(round(2048 * effort ** (1 / 3)), ONE_TASK_ROWS)


def row_bytes(n_rows: int, scaling: Scaling) -> int:
    """The rows as given, and again as prepared for the kernel."""
    return int(n_rows * (20 * scaling.frequencies.sum() + 64))


def spare_bytes(worker: tasks.Worker, data_bytes: int) -> int:
    """Room for kernel blocks. Dask starts to spill at 60% of the limit in results, or 70% in all."""
    return max(int(min(0.55 * worker.memory, 0.68 * worker.memory - _IDLE_BYTES)) - data_bytes, 0)


def require_room(solver: str, on_each: int, shared: int = 0, otherwise: str = "") -> None:
    """Refuse a solve unless there are `on_each` bytes on every worker and `shared` bytes among them."""
    workers = tasks.workers()
    needed = on_each + shared // len(workers)
    # Dask pauses a worker at 80% of its limit.
    limit, least = min(worker.memory for worker in workers), (needed + _IDLE_BYTES // 2) / 0.8
    if limit < least:
        raise InputError(
            f"The {solver} solver needs about {format_bytes(int(least))} on each of {len(workers)} workers, "
            f"which have {format_bytes(limit)}. "
            f"Use --memory-limit {least * 1.25 / 1e9 + 0.05:.1f}GB{otherwise}."
        )
