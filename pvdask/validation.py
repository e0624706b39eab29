"""Checks of parameters, and of a user's own source of entries or of noisy copies."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from pvdask.exceptions import InputError


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise InputError(f"{name} is {value!r}. It must be one of {', '.join(map(repr, choices))}.")


def check_number(
    name: str,
    value: Any,
    lowest: float,
    highest: float = np.inf,
    *,
    whole: bool = False,
    strict: bool = False,
) -> None:
    """None passes, since it means searched. `strict` rules out `lowest` itself."""
    if value is None:
        return
    typed = isinstance(value, Integral if whole else Real) and np.isfinite(float(value))
    if not (typed and lowest <= value <= highest and not (strict and value == lowest)):
        bounds = f"{'above' if strict else 'at least'} {lowest:g}" + (
            f" and at most {highest:g}" * (highest < np.inf)
        )
        raise InputError(f"{name} is {value!r}. It must be a {'whole ' * whole}number, {bounds}.")


def checked_shape(source: Any) -> tuple[int, int]:
    shape = getattr(source, "shape", None)
    sizes = np.asarray(shape)
    if sizes.shape != (2,) or sizes.dtype.kind not in "iu" or sizes.min() < 1:
        raise InputError(f"The source's shape is {shape!r}. It must be (rows, columns), each at least 1.")
    return int(source.shape[0]), int(source.shape[1])


def checked_answer(
    answer: Any, call: str, wanted: str, rows: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """A copy as float64, since a source may reuse its buffer. The first axis goes with `rows`."""
    try:
        values = np.ma.filled(np.ma.array(answer, np.float64, copy=True), np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"The source's {call} must return numbers, {wanted} ({error}).") from error
    if values.shape != shape:
        raise InputError(
            f"The source's {call} returned the shape {values.shape} where {shape} was expected. "
            f"It must return {wanted}."
        )
    bad = ~np.isfinite(values.reshape(len(rows), -1)).all(axis=1)
    if bad.any():
        raise InputError(
            f"The source's {call} returned NaN or infinity for row {rows[bad.argmax()]}. "
            "It must return finite numbers. Pass data with gaps as an array or a store instead."
        )
    return values
