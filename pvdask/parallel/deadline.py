"""A time by which work must stop. The driver checks it whenever it starts tasks or waits for them."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_end: ContextVar[float] = ContextVar("deadline", default=math.inf)


class OutOfTimeError(Exception):
    """Whoever sets a deadline catches this."""


def now() -> float:
    """The one clock that a result may depend on."""
    return time.monotonic()


@contextmanager
def until(end: float) -> Iterator[None]:
    token = _end.set(min(end, _end.get()))
    try:
        yield
    finally:
        _end.reset(token)


def check() -> None:
    if _end.get() < math.inf and now() > _end.get():
        raise OutOfTimeError
