"""Predict a column from rows whose entries are mostly missing, costly to read, or noisy.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `pvdask --help` loads neither numba nor Dask.
_HOMES = {
    "AveragedSGDRegressor": "linear.estimator",
    "BudgetedRegressor": "budget.estimator",
    "InputError": "exceptions",
    "KarmaRidge": "karma.estimators",
    "KarmaSVC": "karma.estimators",
    "KarmaSVR": "karma.estimators",
    "NoisyKernelRegressor": "noisy.estimator",
    "PvdaskWarning": "exceptions",
    "RunError": "exceptions",
    "estimate_function_of_mean": "noisy.estimator",
    "karma_kernel": "karma.gram",
    "load_model": "workflow.loading",
    "open_store": "io.store.view",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pvdask' has no attribute {name!r}")
    return getattr(import_module(f"pvdask.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
