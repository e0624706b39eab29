"""A model of every item applied to new users' ratings: its share of `pvdask predict`."""

from pathlib import Path

import numpy as np

from pvdask.exceptions import InputError, name_some
from pvdask.io.readers.pairs import Pairs
from pvdask.io.store.store import Store
from pvdask.parallel import progress
from pvdask.recommender.predictor import UNKNOWN
from pvdask.workflow.items.files import PREDICTION_SCHEMA, RECOMMENDATION_SCHEMA
from pvdask.workflow.items.model import ItemsModel
from pvdask.workflow.prediction_files import write_slices
from pvdask.workflow.probe import Probe, positions

_MOST_UNASKED_PAIRS = 2_000_000


def predict_items(model: ItemsModel, store: Store, pairs: Pairs | None, top: int | None, file: Path) -> int:
    """Returns the number of lines written."""
    _account_for_strangers(model, store)
    users = store.row_ids()
    if top:
        table = model._aligned(store.table()).persist()
        return write_slices(model._recommendations(table, table, users, top), RECOMMENDATION_SCHEMA, file)
    if pairs:
        probe = Probe.hidden_in(store, pairs)
        table, rows, ids = store.table(probe.layers), probe.rows, (pairs.users, pairs.items)
    else:
        targets = np.array(model.targets, object)
        if len(users) * len(targets) > _MOST_UNASKED_PAIRS:
            raise InputError(
                f"{len(users):,} users × {len(targets):,} items are too many to write unasked. "
                "Give --top N for each user's best, or --probe FILE for the pairs that you need."
            )
        table, rows = store.table(), np.repeat(np.arange(len(users)), len(targets))
        ids = users[rows], np.tile(targets, len(users))
    predictions, fallback = model._predict_pairs(model._aligned(table), rows, positions(ids[1], model._items))
    return write_slices(model._lines(*ids, predictions, fallback), PREDICTION_SCHEMA, file)


def _account_for_strangers(model: ItemsModel, store: Store) -> None:
    names = store.columns.names or ()
    unknown = positions(names, model.targets) == UNKNOWN
    if unknown.all() and not store.columns.ratings:
        raise InputError(
            f"The source was read as a table with the columns {name_some(names)}, none of which is an "
            "item of the model. If its lines are user,item,rating, add --format ratings."
        )
    if store.columns.ratings and (count := store.column_counts[unknown].sum()):
        progress.note(f"Ignored {count:,} ratings of {unknown.sum():,} items unknown to the model.")
