"""Why a staged batch or snapshot should not count. Growth and drift are ordinary, so only gross faults do."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype
from scipy.stats import binom

from pvdask.auto.ensemble import Ensemble
from pvdask.data.block import Block
from pvdask.data.names import match_names, positions
from pvdask.data.table import Columns, Table
from pvdask.exceptions import InputError, fewer_warnings, name_some
from pvdask.io.store.changes import Changes, repeated_rows
from pvdask.io.store.store import Store
from pvdask.model_selection.annotations import column_values
from pvdask.model_selection.metrics import BRIER, RMSE, Scorer
from pvdask.preprocessing.profile import Profile
from pvdask.recommender.events import Events
from pvdask.recommender.model import FittedItems
from pvdask.workflow.event_checks import check_events
from pvdask.workflow.models import FittedRun
from pvdask.workflow.scoring import truth_of
from pvdask.workflow.targets import StoredTable

_SAMPLE_ROWS, _SAMPLE_USERS, _SAMPLE_CELLS = 20_000, 2_000, 2**22
_FEWEST, _FEWEST_STRANGE = 20, 3
# A snapshot may be this much smaller than the store, and lack this share of what the store holds.
_MOST_SHRINKAGE, _MOST_LOST = 0.25, 0.5
# The share of the added rows that may repeat stored ones, beyond twice what chance gives.
_MOST_REPEATED = 0.25
# Kolmogorov-Smirnov distances: one that is a fault, and one that shows that a column moves with time.
_SHIFT, _USUAL_SHIFT = 0.75, 0.4
# Shares of the new rows: with a feature out of range, with an unknown category, and with an unknown item.
_OUTLYING, _UNKNOWN, _UNKNOWN_ITEMS = 0.1, 0.5, 0.9
# Numbers with no more distinct values than this, such as months, may take others of like size.
_MOST_LEVELS, _MOST_GROWTH = 60, 5
# If this share of the new rows has known categories, the others are new ones and not respellings.
_FEWEST_KNOWN = 0.01
# The share of the commonest number in a column that varies, and in one that is stuck.
_VARIED_SHARE, _STUCK_SHARE = 0.1, 0.95

_OUT_OF_RANGE, _UNKNOWN_LABELS = "values far outside the store's range", "mostly unknown categories"
_EMPTIED, _SHIFTED, _STUCK = "hardly any values", "another distribution", "one value throughout"


def check_data(earlier: Store, staged: Store, current: object, targets: Collection[str]) -> list[str]:
    """A sentence for each fault. `current` is the registry's model, if it has one."""
    if _holds(earlier) != _holds(staged):
        return [f"The store holds {_holds(earlier)}, and this source {_holds(staged)}."]
    names, ratings = staged.columns.names or (), staged.columns.ratings
    expected = () if ratings else earlier.columns.names or ()
    if absent := sorted(set(expected) - set(match_names(expected, [*names, *staged.options.drop]))):
        return [f"The source has no column {name_some(absent)}, which the store has."]
    changes = Changes.between(earlier, staged)
    reasons = list(_volume(earlier, staged, changes)) or list(_lost_labels(earlier, staged, targets))
    reasons += check_events(earlier, staged) if ratings else _repeats(earlier, staged)
    if len(changes.rows):
        with fewer_warnings(silent=True):
            old = _sample(earlier.table(), earlier.n_rows)
            if ratings:
                reasons += _ratings(old, staged, changes)
            else:
                new = _without_groups(_sample(staged.table(), changes.rows), current)
                reasons += _columns(earlier, old, new, changes, targets)
            if isinstance(current, FittedRun):
                reasons += _labels_of_columns(current, old, staged, changes)
            elif isinstance(current, FittedItems) and current.predictor and ratings:
                reasons += _labels_of_items(current, old, staged, changes)
    return reasons


def _without_groups(table: Table, current: object) -> Table:
    """New subjects come as a matter of course."""
    if not isinstance(current, FittedRun) or not current.history:
        return table
    return table.select([j for j in range(table.n_columns) if table.columns.name(j) != current.history.group])


def _holds(store: Store) -> str:
    if not store.columns.ratings:
        return "a table"
    return "events" if store.options.feedback == "implicit" else "ratings"


def _draw(rows: np.ndarray | int, count: int) -> np.ndarray:
    """Up to `count` of these rows, or of so many, in order."""
    total = rows if isinstance(rows, int) else len(rows)
    return np.sort(np.random.default_rng(0).choice(rows, min(count, total), replace=False))


def _sample(table: Table, rows: np.ndarray | int, width: int | None = None) -> Table:
    """Tables of one `width` give the same rows."""
    count = max(min(_SAMPLE_ROWS, _SAMPLE_CELLS // (width or table.n_columns)), _SAMPLE_USERS)
    return table.at(_draw(rows, count)).persist()


def _volume(earlier: Store, staged: Store, changes: Changes) -> Iterator[str]:
    ratings = staged.columns.ratings
    before, now = (store.n_entries if ratings else store.n_rows for store in (earlier, staged))
    if now < (1 - _MOST_SHRINKAGE) * before or changes.lost_share > _MOST_LOST:
        lost = np.clip(changes.lost_share, 1 - now / before, 1)
        yield (
            f"It would erase {lost:.0%} of the store's {before:,} "
            f"{'ratings' if ratings else 'rows'}, and leave {now:,}. If it is a batch, give --ingest append."
        )


def _repeats(earlier: Store, staged: Store) -> Iterator[str]:
    """Without ids, a row that is sent again would count twice."""
    added = staged.n_rows - earlier.n_rows
    if staged.has_ids or added <= _FEWEST:
        return
    repeated, chance = repeated_rows(earlier, staged)
    if repeated > max((_MOST_REPEATED + 2 * chance) * added, _FEWEST):
        yield (
            f"It would hold {repeated:,} of the store's {earlier.n_rows:,} rows a second time. If it is a "
            "snapshot, give --ingest replace. Otherwise remove the repeats."
        )


def _lost_labels(earlier: Store, staged: Store, targets: Collection[str]) -> Iterator[str]:
    old, new = (match_names(targets, store.columns.names or ()) for store in (earlier, staged))
    for name, place in old.items():
        before, now = earlier.column_counts[place], staged.column_counts[new[name]] if name in new else 0
        if before - now > max(_MOST_SHRINKAGE * before, _FEWEST):
            yield f"It would leave {now:,} of the store's {before:,} labels of {name!r}."


def _stuck(old: Table, new: Table) -> list[str]:
    """Columns of many numbers that now have one, as when a sensor freezes or gaps are exported as 0."""
    names, places = new.columns.names or (), positions(new.columns.names or (), old.columns.names or ())
    before, now, found = old.collect(), new.collect(), []
    for j in np.flatnonzero(places >= 0).tolist():
        if j not in new.columns.categories and _commonest_share(now.column(j)) > _STUCK_SHARE:
            found += [names[j]] * (_commonest_share(before.column(places[j])) < _VARIED_SHARE)
    return found


def _commonest_share(values: np.ndarray) -> float:
    """The result is NaN if there are too few values."""
    counts = np.unique(values[~np.isnan(values)], return_counts=True)[1]
    return float(counts.max() / counts.sum()) if counts.sum() >= 2 * _FEWEST else np.nan


def _faults(old: Table, new: Table, targets: Collection[str], shift: float) -> set[tuple[str, str]]:
    """Pairs of a fault and a column."""
    drift, count = Profile.of(old, is_sample=True).compare(new, shift), new.n_rows
    found = {
        _OUT_OF_RANGE: [
            n for n, far in drift.outlying.items() if n in targets or far > max(_OUTLYING * count, 2)
        ],
        _UNKNOWN_LABELS: [
            n for n, n_unknown in drift.unknown.items() if n_unknown > max(_UNKNOWN * count, _FEWEST)
        ],
        # Rows may well come before their labels do.
        _EMPTIED: [
            n for n, (was, now) in drift.gaps.items() if was < 0.5 and now > 0.95 and n not in targets
        ],
        _SHIFTED: list(drift.shifted),
        _STUCK: [n for n in _stuck(old, new) if n not in drift.shifted],
    }
    return {(fault, name) for fault, names in found.items() for name in names}


def _columns(earlier: Store, old: Table, new: Table, changes: Changes, targets: Collection[str]) -> list[str]:
    names = old.columns.names or ()
    old = old.select(sorted(match_names(new.columns.names or (), names).values()))
    targets = [names[place] for place in match_names(targets, names).values()]
    try:
        found = _faults(old, new, targets, _SHIFT)
    except InputError as error:  # A column has changed its kind.
        return [str(error)]
    if found and (size := min(changes.count, earlier.n_rows // 2)):
        # A change that the store's latest rows also show is a season or a trend, not a fault.
        table, border = earlier.table(), earlier.n_rows - size
        latest = border + _draw(size, _SAMPLE_ROWS)
        usual = _faults(_sample(table, border), _sample(table, latest), (), _USUAL_SHIFT)
        found -= {(fault, name) for fault, name in usual if name not in targets}
    found = {finding for finding in found if finding[1] in targets or not _is_ordinary(*finding, old, new)}
    return [
        f"The new rows have {fault} in column {name_some(name for _, name in findings)}."
        for fault, findings in groupby(sorted(found), itemgetter(0))
    ] or [reason for name in targets for reason in _new_classes(name, old, new)]


def _values(name: str, *tables: Table) -> Iterator[pd.Series]:
    for table in tables:
        yield pd.Series(column_values(table, match_names([name], table.columns.names or ())[name])).dropna()


def _new_classes(name: str, old: Table, new: Table) -> Iterator[str]:
    """A class may well appear, but not in most rows, nor as another spelling of an old one."""
    if not (known := old.columns.categories.get((old.columns.names or ()).index(name))):
        return
    [now] = _values(name, new)
    if is_numeric_dtype(now):
        return
    strange = now[~now.isin(known)]
    if respelt := sorted(match_names(strange.unique().tolist(), known)):
        yield f"The new rows spell classes of {name!r} in another way: {name_some(respelt)}."
    elif len(strange) > max(_UNKNOWN * len(now), _FEWEST_STRANGE):
        yield f"Most new labels of {name!r} are classes that the store lacks: {name_some(strange.unique())}."


def _is_ordinary(fault: str, name: str, old: Table, new: Table) -> bool:
    """Whether a feature merely has new sites beside the old, counts on as years do, or has few values."""
    before, now = _values(name, old, new)
    if fault == _EMPTIED:
        return False
    if not is_numeric_dtype(before) or not is_numeric_dtype(now):
        return fault != _UNKNOWN_LABELS or bool(now.isin(before).mean() > _FEWEST_KNOWN)
    counts_on = before.max() <= now.min() <= before.max() + max(np.ptp(before), 1)
    is_same_scale = now.abs().max() <= _MOST_GROWTH * before.abs().max()
    return bool(counts_on or (before.nunique() <= _MOST_LEVELS and is_same_scale))


def _ratings(old: Table, staged: Store, changes: Changes) -> Iterator[str]:
    """All items share one scale, so their ratings are profiled as one column."""
    if _holds(staged) == "events":  # Counts have no scale, and new items may get all of them.
        return
    before, now = (
        values[_draw(len(values), _SAMPLE_ROWS)] for values in (old.collect().values, changes.values)
    )
    tables = [
        Table.of_block(Block.from_dense(values[:, None]), Columns(1, ("",))) for values in (before, now)
    ]
    if found := sorted(fault for fault, _ in _faults(tables[0], tables[1], [""], _SHIFT)):
        yield (
            f"The new ratings have {' and '.join(found)}: they run from {_span(now)}, and the "
            f"store's from {_span(before)}."
        )
    unknown = positions(staged.columns.names or (), old.columns.names or ())[changes.columns] < 0
    if unknown.mean() > _UNKNOWN_ITEMS and len(set(changes.columns[unknown])) > _FEWEST:
        yield f"{unknown.mean():.0%} of the new ratings are of items that the store lacks."


def _span(values: np.ndarray) -> str:
    return f"{values.min():g} to {values.max():g} with a mean of {values.mean():.3g}"


def _labels_of_columns(run: FittedRun, old: Table, staged: Store, changes: Changes) -> Iterator[str]:
    stored = StoredTable.of(staged, run.columns.names or ())
    for model in run.models:
        places = [match_names([model.name], source.columns.names or ()) for source in (old, stored.table)]
        if not all(places):
            continue
        old_place, place = (matches[model.name] for matches in places)
        rows = changes.rows[changes.columns == place] if staged.columns.ratings else changes.rows
        if not len(rows):
            continue
        table = _sample(stored.table, rows)
        before, now = column_values(old, old_place), column_values(table, place)
        if pd.isna(before).all() or pd.isna(now).all():
            continue
        try:
            constant, truth = (truth_of(model, labels[~pd.isna(labels)]) for labels in (before, now))
            features = _sample(run.aligned(stored.table, staged), rows, stored.table.n_columns)
            outputs = model.outputs(model.features(features.take(~pd.isna(now))).persist())
        except InputError:  # The checks of columns say what has changed, unless a flag asked for it.
            continue
        yield from _surprises(f"labels of {model.name!r}", model, truth, outputs, constant.mean(axis=0))


def _labels_of_items(model: FittedItems, old: Table, staged: Store, changes: Changes) -> Iterator[str]:
    users = _draw(np.unique(changes.rows), _SAMPLE_USERS)
    asked = np.flatnonzero(np.isin(changes.rows, users))
    rows, columns = np.searchsorted(users, changes.rows[asked]), changes.columns[asked]
    block = staged.table().at(users).collect()
    is_new = np.isin(block.entry_rows * block.n_columns + block.indices, rows * block.n_columns + columns)
    known = model.aligned(Events(Table.of_block(block.keep(~is_new), staged.columns), ()))
    scored = _draw(len(asked), _SAMPLE_ROWS)
    items = model.catalogue.places(staged.columns.names or ())[columns[scored]]
    outputs = model.predict_pairs(known, rows[scored], items).predictions[:, None]
    constant = old.collect().values.mean(keepdims=True)
    yield from _surprises("ratings", model, changes.values[asked[scored], None], outputs, constant)


def _surprises(
    what: str, model: Ensemble | FittedItems, truth: np.ndarray, outputs: np.ndarray, constant: np.ndarray
) -> Iterator[str]:
    if model.interval:
        misses = (truth - outputs < model.interval[0]) | (truth - outputs > model.interval[1])
        if misses.mean() > 0.5 and binom.sf(misses.sum() - 1, len(misses), 0.3) < 1e-4:
            yield f"{misses.mean():.0%} of the new {what} lie outside the current model's 90% intervals."
            return
    scorer, metric = Scorer.unweighted(truth), RMSE if model.interval or truth.shape[1] == 1 else BRIER
    metrics: dict[str, Any] = getattr(model, "metrics", {})
    if metrics.get("validation", {}).get("class_weighted"):
        weights = truth @ (1 / np.maximum(constant, 1e-4)) + 1e-9
        scorer, constant = replace(scorer, weights=weights), np.full_like(constant, 1 / len(constant))
    flat = np.tile(constant, (len(truth), 1))
    if len(truth) >= _FEWEST and scorer.clearly_worse(metric, outputs, flat, 3, 0.05):
        yield (
            f"The current model predicts the new {what} worse than a constant does: {metric.name} "
            f"{scorer.score(metric, outputs):.4g} against {scorer.score(metric, flat):.4g}."
        )
