"""What a run predicts, and from which columns."""

from dataclasses import dataclass

import numpy as np

from pvdask.data.table import Table
from pvdask.exceptions import InputError
from pvdask.karma.estimators import MOST_CLASSES
from pvdask.parallel import progress
from pvdask.workflow.dataset import Dataset
from pvdask.workflow.settings import CLASSIFICATION, REGRESSION, RunSettings

_DEFAULT_TARGETS = 2


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    # For each row a number, or a position in `classes`. NaN is unlabelled.
    y: np.ndarray
    classes: np.ndarray | None
    features: Table
    # What splits go by: the row's id or, with copies, that of its example.
    split_ids: np.ndarray

    @property
    def labelled(self) -> np.ndarray:
        return ~np.isnan(self.y)


def find_targets(dataset: Dataset, settings: RunSettings) -> list[Target]:
    names = settings.targets or dataset.most_rated(_DEFAULT_TARGETS)
    positions = list(dict.fromkeys(dataset.position(name, "--target") for name in names))
    # An item helps to predict another. Other targets will be as unknown as the one at hand.
    wanted = {dataset.position(name, "--feature") for name in settings.attributes}
    withheld = {
        p
        for p in positions
        if not dataset.table.columns.ratings or (dataset.names[p] in dataset.attributes and p not in wanted)
    }
    split_ids = dataset.ids
    if settings.model.copies:
        grouping = dataset.position(settings.model.copies, "--copies")
        withheld.add(grouping)
        split_ids = _example_ids(dataset, grouping)
    return [_target(dataset, position, withheld, split_ids, settings) for position in positions]


def _target(
    dataset: Dataset, position: int, withheld: set[int], split_ids: np.ndarray, settings: RunSettings
) -> Target:
    name, table = dataset.names[position], dataset.table
    kept = [other for other in range(table.n_columns) if other != position and other not in withheld]
    if not kept:
        raise InputError(f"There is no column but {name!r} to predict it from. Give data with more columns.")
    y, labels = table.column(position), table.columns.categories.get(position)
    labelled = ~np.isnan(y)
    if not labelled.any():
        raise InputError(
            f"The target {name!r} has no labelled rows: it is missing everywhere. Give another --target."
        )
    values, codes = np.unique(y[labelled], return_inverse=True)
    task = settings.declared_tasks.get(name, settings.task)
    if task == "auto":
        task = CLASSIFICATION if labels is not None or len(values) == 2 else REGRESSION
        reason = "text" if labels is not None else "two values" if len(values) == 2 else "numbers"
        progress.note(f"The target {name!r} holds {reason}, so the task is {task}. --task changes that.")
    if task == REGRESSION:
        if labels is not None:
            raise InputError(
                f"The target {name!r} holds categories, such as {labels[0]!r}. Use --task classification."
            )
        return Target(name, y, None, table.select(kept), split_ids)
    classes = np.array(labels)[values.astype(int)] if labels is not None else _plain_numbers(values)
    if len(classes) == 1:
        raise InputError(
            f"The target {name!r} has only one class, {str(classes[0])!r}. Give rows of at least two classes."
        )
    if len(classes) > MOST_CLASSES:
        raise InputError(
            f"The target {name!r} has {len(classes):,} classes, and the limit is {MOST_CLASSES}. "
            "Merge the rare ones, or for numbers use --task regression."
        )
    y[labelled] = codes
    return Target(name, y, classes, table.select(kept), split_ids)


def _plain_numbers(values: np.ndarray) -> np.ndarray:
    whole = np.array_equal(values, np.round(values)) and np.abs(values).max() < 2**53
    return values.astype(np.int64) if whole else values


def _example_ids(dataset: Dataset, position: int) -> np.ndarray:
    """A row that names no example is one of its own."""
    values, labels = dataset.table.column(position), dataset.table.columns.categories.get(position)
    named = ~np.isnan(values)
    ids = "row " + dataset.ids.astype(object)
    ids[named] = values[named].astype(str) if labels is None else np.array(labels)[values[named].astype(int)]
    return ids
