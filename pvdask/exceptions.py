"""The errors that reach users as one message, with no traceback."""

import warnings
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """The data or a setting is wrong. The message names the cause and the remedy. Exit status 2."""


class RunError(RuntimeError):
    """The input is fine but the run could not finish: a full disk, no workers, divergence. Exit status 1."""


class PvdaskWarning(UserWarning):
    """The result stands, but something in the data deserves a look."""


def warn(message: str) -> None:
    warnings.warn(message, PvdaskWarning, stacklevel=3)


def name_some(names: Iterable[object], most: int = 6) -> str:
    """Quote the first few names and count the rest."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs pvdask's {extra!r} extra, but {module} cannot be imported. "
            f'In the pvdask checkout, run: pip install ".[{extra}]"'
        ) from error
