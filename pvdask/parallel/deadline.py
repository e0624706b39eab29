"""A time by which work must stop. The driver checks it whenever it starts tasks or waits for them."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_end: ContextVar[float] = ContextVar("deadline", default=math.inf)
_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())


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


@contextmanager
def unless(stop: threading.Event) -> Iterator[None]:
    """Time is also up once another thread sets `stop`."""
    token = _stops.set((*_stops.get(), stop))
    try:
        yield
    finally:
        _stops.reset(token)


def is_set() -> bool:
    return _end.get() < math.inf


def check() -> None:
    if (is_set() and now() > _end.get()) or any(stop.is_set() for stop in _stops.get()):
        raise OutOfTimeError
