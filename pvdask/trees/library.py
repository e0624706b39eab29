"""LightGBM, which needs the system's OpenMP runtime and is therefore loaded only on use."""

from importlib import import_module
from types import ModuleType

from pvdask.exceptions import InputError

REMEDY = "Install an OpenMP runtime: libgomp1 on Debian or Ubuntu, libgomp on Red Hat, libomp on macOS."


def lightgbm() -> ModuleType:
    try:
        return import_module("lightgbm")
    except OSError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"Boosted trees need LightGBM, which cannot be loaded ({cause}).", REMEDY) from error
