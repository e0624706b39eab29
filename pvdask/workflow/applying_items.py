"""A model of every item applied to new data: lists and pairs for `pvdask predict`, and `pvdask similar`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from pvdask.datasets.catalog import Located
from pvdask.exceptions import InputError, name_some, warn
from pvdask.io.location import Location
from pvdask.io.readers.listings import n_columns_of
from pvdask.io.readers.pairs import Pairs
from pvdask.io.store.forgotten import was_forgotten
from pvdask.io.store.options import ReadOptions
from pvdask.io.store.store import Store
from pvdask.parallel import tasks
from pvdask.preprocessing.moments import ColumnMoments
from pvdask.recommender.attributes import Attributes, joined
from pvdask.recommender.catalogue import Catalogue
from pvdask.recommender.estimator import held_users
from pvdask.recommender.events import Events
from pvdask.recommender.frames import named_columns
from pvdask.recommender.histories import Histories
from pvdask.recommender.known_users import KnownUsers, StoredUsers
from pvdask.recommender.listing import Request, recommendations
from pvdask.recommender.model import SLICE_LINES, FittedItems
from pvdask.recommender.predictor import UNKNOWN
from pvdask.recommender.queries import described_users, known_places, last_day, warn_of_strangers
from pvdask.recommender.ratings import Scale
from pvdask.recommender.ridges import batches
from pvdask.recommender.similar import ranker_for_similarity, similar_lines
from pvdask.workflow.item_files import ItemFiles, read_attributes
from pvdask.workflow.models import store_beside
from pvdask.workflow.probe import Probe
from pvdask.workflow.registry import is_registry
from pvdask.workflow.result_files import Lines
from pvdask.workflow.sources import is_small

_MOST_UNASKED_PAIRS = 2_000_000


@dataclass(frozen=True, eq=False)
class AskedItems:
    # None asks for pairs.
    request: Request | None
    # The users whose events on record count too.
    known: KnownUsers | None
    # False if there is none, or if it only names users.
    reads_source: bool

    @classmethod
    def of(
        cls,
        model: FittedItems,
        saved: Any,
        path: str,
        source: Located | None,
        files: ItemFiles,
        reading: ReadOptions,
        top: int | None,
    ) -> "AskedItems":
        """`saved` is what lies at `path`, and `model` is made from it."""
        on_record = cache(lambda: held_users(saved, model) or StoredUsers(model, store_beside(path), 0)())

        def is_user(text: str) -> bool:
            return bool((known := on_record()) and known.ids.has(text))

        def read(file: str) -> Attributes:
            return read_attributes(file, "user", named_columns(model), reading, is_user)

        users = read(str(source.location)) if top and source and _has_one_column(source, reading) else None
        reads_source = source is not None and users is None
        users = joined(users, described_users(model, read(files.users)) if files.users else None)
        # Outside a registry, a source's users are new ones, whose ids may by chance be those of others.
        known = on_record() if not reads_source or is_registry(Location.of(path)) else None
        if users and not reads_source:
            warn_of_strangers(np.array(users.frame.index, object), known, users if model.user_ridge else None)
        return cls(
            replace(files.request(model, top, reading), users=users) if top else None, known, reads_source
        )

    def lines(self, model: FittedItems, store: Store | None, pairs: Pairs | None) -> Lines:
        if self.request:
            return _list_lines(model, store, self.known, self.request)
        assert store is not None
        return _pair_lines(model, store, self.known, pairs)


def _has_one_column(source: Located, reading: ReadOptions) -> bool:
    file = source.location
    if not isinstance(file, Location) or not file.info() or reading.format == "netflix" or not is_small(file):
        return False
    return n_columns_of(file, reading) == 1


def _list_lines(model: FittedItems, store: Store | None, known: KnownUsers | None, request: Request) -> Lines:
    """For the users of the store, and then the request's others. Events on record come before the store's."""
    groups, described = [], known.attributes if known else None
    if store:
        groups.append(_aligned(model, store, ()))
        described = joined(described, Attributes.of_stored(store.users()) if model.user_ridge else None)
    if request.users and (others := other_users(model, request.users, store)):
        groups.append(others)
    today = max(last_day(model, events, known.last_day if known else 0.0) for events in groups)
    request = replace(request, users=joined(described, request.users), today=today)
    groups = [known.before(model, events) for events in groups] if known else groups
    return [recommendations(model, events.persist(), request) for events in groups]


def other_users(model: FittedItems, users: Attributes, store: Store | None) -> Events | None:
    """Those who are not in the store, with no events. One who was erased from it stays out."""
    ids = np.array(users.frame.index, object)
    if store:
        is_new = Catalogue(tuple(store.row_ids()), ()).places(ids) == UNKNOWN
        ids = ids[is_new & ~was_forgotten(store, ids.tolist())]
    return model.events_of(Histories.empty(ids, len(model.items))) if len(ids) else None


def _pair_lines(model: FittedItems, store: Store, known: KnownUsers | None, pairs: Pairs | None) -> Lines:
    """These pairs from the store's events alone, or else every item for each of its users."""
    probe = Probe.hidden_in(store, pairs) if pairs else None
    events, days = _aligned(model, store, probe.layers if probe else ()), None
    model = model.as_of(last_day(model, events))
    if probe:
        rows, ids, days = probe.rows, (probe.pairs.users, probe.pairs.items), probe.pairs.days
        codes, items = pd.factorize(ids[1])
        places = model.catalogue.places(items)[codes]
    else:
        targets = np.array(model.targets, object)
        if store.n_rows * len(targets) > _MOST_UNASKED_PAIRS:
            raise InputError(
                f"{store.n_rows:,} users × {len(targets):,} items are too many to write unasked. "
                "Give --top N for each user's best, or --probe FILE for the pairs that you need."
            )
        rows, places = np.arange(store.n_rows).repeat(len(targets)), np.flatnonzero(model.counts)
        ids, places = (store.row_ids()[rows], np.tile(targets, store.n_rows)), np.tile(places, store.n_rows)
        events = known.before(model, events) if known else events
        events = replace(events, dates=None) if model.predictor else events
    return model.lines(*ids, model.predict_pairs(events, rows, places, days))


def _aligned(model: FittedItems, store: Store, hide: Sequence[str]) -> Events:
    names = store.columns.names or ()
    unknown = model.catalogue.places(names) == UNKNOWN
    if unknown.all() and not store.columns.ratings:
        raise InputError(
            f"The source was read as a table with the columns {name_some(names)}, "
            "none of which is an item of the model. If its lines are user,item,rating, add --format ratings."
        )
    if store.columns.ratings and (count := store.column_counts[unknown].sum()):
        items = name_some(np.array(names)[unknown])
        warn(f"The model does not know the items {items}, so it ignores {count:,} of the lines.")
    given = Events.of_store(store, hide)
    if given.is_implicit and model.predictor:
        warn(f"The source has no ratings, so each of its events counts as a rating of {model.liked_value:g}.")
    events = model.aligned(given)
    if model.predictor and (moments := ColumnMoments.of(events.table)).counts.any():
        model.check_scale((scale := Scale.of(moments)).low, scale.high)
    return events


def similar_for_all(model: FittedItems, names: Sequence[str], request: Request) -> Lines:
    """For these items, or else for all that the model can list."""
    ranker = ranker_for_similarity(model)
    if request.excluded:
        raise InputError("Similar items are the same for all users. Give --exclude only items.")
    items = known_places(model, names) if names else np.sort(ranker.by_popularity)
    shared, top = (
        tasks.broadcast(replace(model, drift=None)),
        min(request.top, len(model.items)),
    )
    calls = (
        (shared, items[run], top, request.allowed)
        for run in batches(len(items), min(max(SLICE_LINES // top, 1), 8192))
    )
    return [tasks.stream("find-similar", similar_lines, calls)]
