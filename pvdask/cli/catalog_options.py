"""The flags that say where catalog names lead."""

from collections.abc import Callable
from typing import Any

import click


def catalog_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the keywords `catalog` and `data_dir`."""
    command = click.option(
        "--data-dir",
        metavar="DIR",
        help="Where catalog sets are kept.  [default: $PVDASK_DATA, else your cache folder]",
    )(command)
    return click.option(
        "--catalog",
        metavar="FILE",
        help="Your own catalog of data sets, added to the built-in one.  [default: $PVDASK_CATALOG]",
    )(command)
