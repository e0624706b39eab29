"""The one way this project compiles a loop.

Processes that share numba's cache share the compiling too. One that needs a loop which another is compiling
compiles one of the `usual` loops meanwhile, and then reads the first from the cache.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import locket
import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher
from numba.core.runtime import rtsys

from pvdask._loops.usual import usual_loops

Function = TypeVar("Function", bound=Callable[..., Any])

# Enough for sums to vectorise. Full fastmath would also make NaN tests find nothing.
_FLOAT_RULES = {"reassoc", "contract", "nsz"}
# A process that holds a loop's lock for longer is compiling it, and not only reading it from the cache.
_READING_SECONDS = 0.1


def jit(function: Function) -> Function:
    """Serial and free of the GIL, since Dask supplies the threads; cached on disk where that is writable."""
    options = {"nogil": True, "fastmath": _FLOAT_RULES, "error_model": "numpy", "no_cfunc_wrapper": True}
    loop = numba.njit(**options)(function)
    with suppress(RuntimeError):
        loop._cache = _Cache(function)  # noqa: SLF001
        loop.compile = partial(_compile_in_turn, loop)
    return cast(Function, loop)


class _Cache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        """numba would first import all that it can compile, which takes longer than a small job's work."""
        return self._load_overload(signature, context)


def _compile_in_turn(loop: Any, signature: Any) -> Any:
    # A loop that another calls takes no lock. With one lock at most, no two processes wait for each other.
    is_called = global_compiler_lock.is_locked()
    with global_compiler_lock:
        rtsys.initialize(loop.targetctx)
        patience: float | None = _READING_SECONDS
        while not is_called and not _try_compiling(loop, signature, patience):
            patience = 0 if any(_try_compiling(*other, 0) for other in _untried()) else None
        return Dispatcher.compile(loop, signature)


def _try_compiling(loop: Any, signature: Any, seconds: float | None) -> bool:
    """False if another process keeps the loop's lock for so long."""
    path = Path(loop.stats.cache_path, f"{loop.__module__}.{loop.__name__}.lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(locket.lock_file(path, timeout=seconds))
        except locket.LockError:
            return False
        except OSError:  # The lock may be another user's. It only saves time.
            pass
        Dispatcher.compile(loop, signature)
        return True


@cache
def _untried() -> Iterator[tuple[Any, Any]]:
    return usual_loops()
