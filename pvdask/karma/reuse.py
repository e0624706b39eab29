"""Work that several fits on the same rows have in common. Reusing it saves time and changes no result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")

_kept: ContextVar[dict[str, tuple[object, Any]] | None] = ContextVar("reuse", default=None)


@contextmanager
def same_rows() -> Iterator[None]:
    """The caller vouches that every fit inside has the same rows and targets."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def once(name: str, settings: object, compute: Callable[[], Result]) -> Result:
    """`settings` are all else that the result depends on. A name keeps only its latest result."""
    kept = _kept.get()
    if kept is None:
        return compute()
    if name not in kept or kept[name][0] != settings:
        kept.pop(name, None)  # The workers may have no room for both.
        kept[name] = settings, compute()
    return kept[name][1]
