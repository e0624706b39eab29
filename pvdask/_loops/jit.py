"""The one way this project compiles a loop."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Enough for sums to vectorise. Full fastmath would also make NaN tests find nothing.
_FLOAT_RULES = {"reassoc", "contract", "nsz"}


def jit(function: Function) -> Function:
    """Serial and free of the GIL, since Dask supplies the threads; cached on disk where that is writable."""
    options = {"nogil": True, "fastmath": _FLOAT_RULES, "error_model": "numpy"}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:
        return cast(Function, numba.njit(**options)(function))
