"""Run pure tasks on the active Dask client or, with none, on threads in this process.

A handle stands for a task's result, which stays where it was computed for as long as the handle lives.
Handles may be passed to later tasks as arguments, or in a list that is an argument.
"""

import asyncio
import concurrent.futures
import os
import sys
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from threadpoolctl import ThreadpoolController

from pvdask.parallel import compiling, deadline, progress
from pvdask.parallel.roll_call import RollCall, lack_of_memory

Handle = Any

_POLL_SECONDS = 0.25
_FAN_IN, _LARGE_FAN_IN = 16, 2
_ZERO = np.float64(0)
_this_thread = threading.local()
# Warning filters are the whole process's, so threads take turns at changing them.
_submitting = threading.Lock()


@dataclass(frozen=True)
class Worker:
    address: str
    threads: int
    memory: int


def active_client() -> Any:
    """The Dask client that tasks go to. Inside a task there is none: nested work runs in place."""
    distributed = sys.modules.get("distributed")
    if distributed is None or is_in_place():
        return None
    try:
        return distributed.default_client()
    except ValueError:
        return None


def submit(name: str, function: Callable[..., Any], *arguments: Any, near: str | None = None) -> Handle:
    """Start a task. `name` is words-with-hyphens for the dashboard; `near` prefers a worker's address."""
    return submit_each(name, function, [arguments], near)[0]


def submit_each(
    name: str, function: Callable[..., Any], calls: Iterable[Sequence[Any]], near: str | None = None
) -> list[Handle]:
    """One task for each tuple of arguments, sent to the scheduler in one message."""
    deadline.check()
    client, calls = active_client(), list(calls)
    if client is None or not calls:
        return [_submit_here(function, arguments) for arguments in calls]
    compiling.follow(client)
    placement = {"workers": [near], "allow_other_workers": True} if near else {}
    keys = [f"{name}-{uuid.uuid4().hex}" for _ in calls]
    arguments = zip(*calls, strict=True)
    with _submitting, warnings.catch_warnings():
        # Data travels inside its task on purpose: unlike a scatter, it then survives its worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.map(_run, [function] * len(calls), *arguments, key=keys, pure=False, **placement)


def _submit_here(function: Callable[..., Any], arguments: Sequence[Any]) -> Handle:
    if not is_in_place():
        return _pool(os.getpid()).submit(_run_on_thread, function, arguments)
    return _Finished(_run_on_thread(function, arguments))


class _Finished:
    """The handle of a task that ran in place. Unlike a future, it needs no lock."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def result(self) -> Any:
        return self._value

    def done(self) -> bool:
        return True

    def cancel(self) -> None:
        pass


_HANDLES = (_Finished, concurrent.futures.Future)


def broadcast(value: Any) -> Handle:
    """Send a value once, for many tasks to use."""
    return submit("broadcast", _Constant(value))


def gather(handles: Sequence[Handle], label: str | None = None) -> list[Any]:
    """Wait for results, in the order of `handles`. With a `label`, report progress meanwhile."""
    client = active_client()
    try:
        results = _gather_dask(client, handles, label) if client else _gather_threads(handles, label)
    except deadline.OutOfTimeError:
        # Cancelling on Dask would also drop blocks that the run still needs, so its tasks are let go.
        if client is None:
            _cancel(client, handles)
        raise
    except BaseException:
        _cancel(client, handles)
        raise
    if label:
        progress.advance(label, len(handles), len(handles))
    return results


def run(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    return gather([submit(name, function, *arguments)])[0]


def run_each(name: str, function: Callable[..., Any], calls: Iterable[Sequence[Any]]) -> list[Any]:
    """One task for each tuple of arguments, with progress."""
    return gather(submit_each(name, function, calls), name.replace("-", " "))


@dataclass(frozen=True, eq=False)
class Stream:
    """The results of `run_each` one by one. Few are held at a time, and no worker waits for the others."""

    name: str
    function: Callable[..., Any]
    calls: list[Sequence[Any]]

    def __iter__(self) -> Iterator[Any]:
        # Without a cluster, `workers` would import Dask's scheduler, which takes longer than a small job.
        width = 2 * (sum(worker.threads for worker in workers()) if active_client() else CPU_COUNT)
        total, running = len(self.calls), deque[Handle]()
        for done in range(total):
            if len(running) <= width:
                running += submit_each(self.name, self.function, self.calls[done + len(running) :][:width])
            [result] = gather([running.popleft()])
            progress.advance(self.name.replace("-", " "), done + 1, total)
            yield result


def stream(name: str, function: Callable[..., Any], calls: Iterable[Sequence[Any]]) -> Stream:
    """No task starts until the result is iterated."""
    return Stream(name, function, list(calls))


def reduce(handles: Sequence[Handle], combine: Callable[[list[Any]], Any] | None = None) -> Any:
    """Combine results in a tree on the workers, whose shape follows from the number of handles alone.

    `combine` makes one result of a list. By default it adds them in float64, and tuples part by part.
    """
    combine = combine or _add
    return combine(gather(_fewer(handles, combine, _FAN_IN, _FAN_IN)))


def submit_reduce(handles: Sequence[Handle], combine: Callable[[list[Any]], Any]) -> Handle:
    """Like `reduce`, but the last step too is a worker's, and its result stays there."""
    return _fewer(handles, combine, _FAN_IN, 1)[0]


def submit_sum(handles: Sequence[Handle]) -> Handle:
    """The sum of large arrays in their own precision, which stays on the workers. Tuples add part by part."""
    return _fewer(handles, _add_in_kind, _LARGE_FAN_IN, 1)[0]


def _fewer(
    handles: Sequence[Handle], combine: Callable[[list[Any]], Any], fan_in: int, most: int
) -> Sequence[Handle]:
    while len(handles) > most:
        groups = [(list(handles[start : start + fan_in]),) for start in range(0, len(handles), fan_in)]
        handles = submit_each("reduce", combine, groups)
    return handles


def _add_in_kind(results: list[Any]) -> Any:
    if isinstance(results[0], tuple):
        return tuple(_add_in_kind(list(parts)) for parts in zip(*results, strict=True))
    return sum(results[1:], results[0])


def _add(results: list[Any]) -> Any:
    if isinstance(results[0], tuple):
        return tuple(_add(list(parts)) for parts in zip(*results, strict=True))
    return sum(results, _ZERO)


def workers() -> list[Worker]:
    """The workers that are available now. This waits until there is at least one.

    The answer may decide where things run and what is kept, never what is computed.
    """
    from distributed import system

    client, machine = active_client(), system.MEMORY_LIMIT
    if client is None:
        return [Worker("", 1 if is_in_place() else CPU_COUNT, machine // 2)]
    roll_call = RollCall(client)
    while not (found := client.scheduler_info(n_workers=-1)["workers"]):
        roll_call.check()
        time.sleep(_POLL_SECONDS)
    return [
        Worker(address, info["nthreads"], info["memory_limit"] or machine // len(found))
        for address, info in sorted(found.items())
    ]


@dataclass(frozen=True)
class _Constant:
    """Hides a value from Dask, which would otherwise search containers for keys."""

    value: Any

    def __call__(self) -> Any:
        return self.value


@cache
def _pool(process_id: int) -> concurrent.futures.ThreadPoolExecutor:
    """One pool a process: a forked child does not inherit its parent's threads."""
    return concurrent.futures.ThreadPoolExecutor(CPU_COUNT, f"pvdask-{process_id}")


def is_in_place() -> bool:
    """True under `in_place` or in any Dask task, where waiting for more tasks could block every worker."""
    return getattr(_this_thread, "in_task", False) or compiling.this_worker() is not None


@contextmanager
def in_place() -> Iterator[None]:
    """Tasks that start in here run at once, on this thread."""
    outer, _this_thread.in_task = getattr(_this_thread, "in_task", False), True
    try:
        with one_blas_thread():
            yield
    finally:
        _this_thread.in_task = outer


def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    if getattr(_this_thread, "in_task", False):
        return function(*arguments)
    with in_place():
        return function(*arguments)


def _run_on_thread(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    # The pool starts tasks in order, so whatever this one waits for is already running.
    return _run(function, *map(_resolve, arguments))


def _resolve(argument: Any) -> Any:
    if isinstance(argument, _HANDLES):
        return argument.result()
    return [_resolve(item) for item in argument] if type(argument) is list else argument


def _report(handles: Sequence[Handle], label: str | None) -> None:
    if label:
        progress.advance(label, sum(handle.done() for handle in handles), len(handles))


def _gather_threads(handles: Sequence[Handle], label: str | None) -> list[Any]:
    results = []
    for handle in handles:
        while not handle.done() and concurrent.futures.wait([handle], _POLL_SECONDS).not_done:
            _report(handles, label)
            deadline.check()
        results.append(handle.result())
    return results


def _gather_dask(client: Any, handles: Sequence[Handle], label: str | None) -> list[Any]:
    from distributed import KilledWorker

    async def fetch() -> list[Any]:
        return await client.gather(list(handles), asynchronous=True)

    async def event_loop() -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    # A blocking gather could not be watched or given up, so it runs on the client's event loop.
    pending = asyncio.run_coroutine_threadsafe(fetch(), client.sync(event_loop))
    roll_call = RollCall(client)
    try:
        while concurrent.futures.wait([pending], _POLL_SECONDS).not_done:
            _report(handles, label)
            deadline.check()
            roll_call.check(sum(handle.done() for handle in handles))
        return pending.result()
    except KilledWorker as error:
        name = error.task.rpartition("-")[0]
        cause = f"Task {name} lost every worker that tried it, most likely for lack of memory."
        raise lack_of_memory(cause) from error
    finally:
        pending.cancel()


def _cancel(client: Any, handles: Sequence[Handle]) -> None:
    if client is None:
        for handle in handles:
            handle.cancel()
    elif client.status == "running":
        client.cancel(list(handles))


_lock = threading.Lock()
_limited: list[tuple[Any, int]] = []
_holders = 0


@cache
def _blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, which must be loaded to be found.

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(library: Any, count: int) -> None:
    """From threadpoolctl 3.8 on, the public method ignores all threads but the first that called it."""
    getattr(library, "_real_set_num_threads", library.set_num_threads)(count)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is process-wide, so it is lifted only when its last holder leaves."""
    global _holders
    with _lock:
        if _holders == 0:
            # The controller's `limit` first describes every library, which takes as long as a small task.
            counts = ((library, library.get_num_threads()) for library in _blas_libraries())
            _limited[:] = [(library, count) for library, count in counts if count != 1]
            for library, _ in _limited:
                _set_threads(library, 1)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                for library, count in _limited:
                    _set_threads(library, count)
