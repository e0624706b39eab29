"""Opening what an estimator or a run saved."""

import os
from typing import Any

# Importing them tells `saving` of their classes.
import pvdask.workflow.items.model
import pvdask.workflow.run_model  # noqa: F401
from pvdask.exceptions import InputError
from pvdask.io import serialization
from pvdask.io.location import Location
from pvdask.workflow.output import MODEL
from pvdask.workflow.registry import Registry, is_registry


def load_model(path: str | os.PathLike[str]) -> Any:
    """The model in a folder, in a run's output, or current in a registry. Loading runs no code from it."""
    folder = Location.of(path)
    if is_registry(folder):
        version = Registry(folder).current()
        if version is None:
            raise InputError(f"The registry {folder} has no current model. Run a fit with --registry first.")
        folder = version.location
    inside = folder / MODEL
    return serialization.load(inside if (inside / serialization.MANIFEST).info() else folder)
