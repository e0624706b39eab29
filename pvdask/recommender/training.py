"""From events to a model of every item: set some aside, tune, score the holdout, and refit."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pvdask.data.names import match_names
from pvdask.data.table import Table
from pvdask.exceptions import InputError, name_some, warn
from pvdask.model_selection.entries import EntrySplitter
from pvdask.parallel import checkpoint, progress, tasks
from pvdask.recommender.attributes import Attributes
from pvdask.recommender.cold_start import UserRidge
from pvdask.recommender.drift import fit_drift
from pvdask.recommender.events import Events, Feedback
from pvdask.recommender.fitting import Options, refit, tune
from pvdask.recommender.habits import LEAST_RETURNS, share_of_returns
from pvdask.recommender.holdout import Holdout
from pvdask.recommender.item_weights import ItemSums, count_items
from pvdask.recommender.list_scores import Judged, ListScores, judged_users
from pvdask.recommender.model import FittedItems
from pvdask.recommender.predictor import UNKNOWN
from pvdask.recommender.ranker import POPULAR, RANKER, Ranker
from pvdask.recommender.ranker_search import tune_ranker
from pvdask.recommender.ratings import Ratings
from pvdask.recommender.repeats import USUAL, Repeats
from pvdask.recommender.scoring import RatedPairs, count_entries
from pvdask.recommender.splits import EventSplitter, as_splittable

# Past this many ratings the holdout stops growing, and the rating model that it scores is the one saved.
_MOST_REFITTED = 10_000_000


@dataclass(frozen=True, eq=False)
class Trained:
    model: FittedItems
    feedback: Feedback
    holdout: Holdout
    # There are lists to score if there is a ranker, or if some are to be written.
    lists: ListScores | None
    popular: Ranker | None
    # By model, the time of its last fit.
    seconds: dict[str, float]
    refits_ratings: bool
    # See `share_of_returns`.
    returns: float


def as_learnt(events: Events, repeats: str, uses_dates: bool = True) -> tuple[Events, float]:
    """A log if lists are to learn repeats from it, and else each pair's total. Also `share_of_returns`."""
    returns = share_of_returns(events) if events.is_log else 0.0
    if events.has_totals and repeats == "auto":
        warn(
            "An earlier release kept only the total of each user's events of an item, so lists leave out "
            "what users have had. For repeats, ingest all the events again, into a new store."
        )
        repeats = "no"
    if repeats != "no" and returns >= (LEAST_RETURNS if repeats == "auto" else np.finfo(float).tiny):
        progress.note(
            f"Lists mix what is due again with what is new, since {returns:.0%} of the events are returns "
            "to an item that the user had. For new items only, give --repeats no."
        )
        return as_splittable(events if uses_dates else replace(events, dates=None)), returns
    if repeats == "yes":
        progress.note(
            "No user has an item on two occasions, so nothing shows what is due. Lists put a user's own "
            "items first, and are scored on new ones."
        )
    else:
        why = f"{returns:.0%} of the events are returns to an item. For repeats, give --repeats yes"
        progress.note(
            "Lists leave out what a user has had" + f": {why}." * (repeats == "auto" and events.is_log)
        )
    return events.merged().persist(), returns


def train(
    events: Events, splitter: EventSplitter, titles: tuple[str | None, ...], options: Options, returns: float
) -> Trained:
    """`events` and `returns` are from `as_learnt`."""
    with progress.stage("hold out"):
        hidden, known = splitter.holdout(events, options.seed)
        if not count_entries(hidden):
            raise InputError(
                "No user has two ratings or events to learn from, so there is nothing to learn. Give more."
            )
        feedback = Feedback.of(events.merged().table, events.is_implicit)
    if feedback.is_implicit and not options.with_ranker:
        raise InputError(
            "--rank-by rating needs ratings that differ, and this feedback is implicit. Drop it."
        )
    refits = splitter.entries.n_ratings <= _MOST_REFITTED
    model = FittedItems(None, tuple(splitter.entries.items), titles, (0.0, 0.0), {})
    seconds: dict[str, float] = {}

    with progress.stage("tune"), checkpoint.within("tune"):
        if not feedback.is_implicit:
            model, seconds = _with_ratings(model, known, splitter.entries, options, final=not refits)
        if options.with_ranker:
            with progress.stage(RANKER):
                tune_lists = partial(_tuned_lists, known, splitter, feedback, options)
                ranker, repeats = checkpoint.step("lists", tune_lists)
            model = replace(model, ranker=ranker, repeats=repeats)
    with progress.stage("score the holdout"):
        holdout, lists, popular = Holdout.of(model, known, hidden), None, None
        if model.ranker or options.top:
            popular = model.ranker.baseline() if model.ranker else count_items(known, feedback)[0]
            listers = {model.ranked_by: model.lister, POPULAR: popular.lists}
            if model.repeats:
                listers[USUAL] = partial(replace(model.repeats, trees=None).lists, popular)
            lists = ListScores.of(listers, known, hidden, feedback, options.list_length)
    del known

    with progress.stage("refit"), checkpoint.within("refit"):
        if model.predictor:
            model = replace(model, interval=holdout.sample.held_out().residual_interval())
        model, latest = refitted(model, events, feedback, options, refits)
        if options.repeats == "yes" and not model.repeats:
            period = float(np.ptp(events.some_days)) / 10 if len(events.some_days) else 0
            model = replace(model, repeats=Repeats.of(events, period or 1.0))
    return Trained(model, feedback, holdout, lists, popular, seconds | latest, refits, returns)


def refitted(
    model: FittedItems, events: Events, feedback: Feedback, options: Options, with_ratings: bool = True
) -> tuple[FittedItems, dict[str, float]]:
    """A tuned model on more events of the same users and items, and the seconds that each part took."""
    seconds: dict[str, float] = {}
    if model.predictor and with_ratings:
        fitted = refit(Ratings.of(events.table), model.predictor, options)
        model, seconds = replace(model, predictor=fitted.predictor), fitted.seconds
    # Refitting the ranker is cheap, and the latest events matter most to a list.
    if model.ranker:
        started = time.perf_counter()
        with progress.stage(RANKER):
            solved = ItemSums.of(events.merged(), feedback, options.head_size).solve(model.ranker.params)
            model = replace(model, ranker=tasks.gather([solved])[0])
            if repeats := model.repeats:
                model = replace(model, repeats=Repeats.of(events, repeats.period, repeats.trees))
        seconds = seconds | {RANKER: time.perf_counter() - started}
    return model, seconds


def _with_ratings(
    model: FittedItems, known: Events, splitter: EntrySplitter, options: Options, final: bool
) -> tuple[FittedItems, dict[str, float]]:
    def split() -> tuple[Table, Table]:
        return splitter.validation(known.table, options.seed)

    def for_tuning(validation: Table, tuning: Table) -> tuple[Ratings, RatedPairs]:
        return Ratings.of(tuning), RatedPairs.collect(validation)

    fitted, drift = tune(*for_tuning(*split()), options, final=final), None
    if known.dates is not None:
        # The split is made again, so that workers need not hold it all through the sampling.
        with progress.stage("drift"):
            validation, tuning = split()
            drift = fit_drift(fitted.predictor, replace(known, table=tuning), validation)
    return replace(model, predictor=fitted.predictor, drift=drift), fitted.seconds


def _tuned_lists(
    known: Events, splitter: EventSplitter, feedback: Feedback, options: Options
) -> tuple[Ranker, Repeats | None]:
    validation, tuning = splitter.list_validation(known, options.seed)
    ranker = tune_ranker(tuning.merged().persist(), validation, feedback, options.head_size, options.metric)
    if not known.is_log:
        return ranker, None
    period = known.last_day() - tuning.last_day() or 1.0
    users = tasks.submit_reduce(judged_users(tuning, validation, feedback), Judged.joined)
    shared = Repeats.of(tuning, period), tasks.broadcast(ranker), users, options.seed
    return ranker, Repeats.of(known, period, tasks.run("learn-repeats", Repeats.learnt, *shared).trees)


def described_by(given: Attributes, known: Attributes | None, ids: Iterable[str], what: str) -> Attributes:
    """A table of attributes over those that the events have. Its columns must describe some of these ids."""
    names = list(given.frame.columns)
    is_known = not names or bool(known and match_names(names, list(known.frame.columns)))
    if not is_known and (given.ids.places(ids) == UNKNOWN).all():
        raise InputError(
            f"None of the ids in {what}, such as {name_some(given.frame.index[:3]) or 'none'}, is in the "
            "events. Describe those that are too, with their ids first and spelt as in the events."
        )
    return given.over(known)


def with_attributes(
    model: FittedItems, events: Events, described: Mapping[str, Attributes], seed: int
) -> FittedItems:
    """Ready for items and users that have no events. `described` is by side."""
    if not described:
        return model
    with progress.stage("attributes"):
        if model.ranker and "user" in described:
            model = replace(
                model, user_ridge=UserRidge.fit(model.ranker, events.merged(), described["user"], seed)
            )
        model = model.with_items(described["item"], seed) if "item" in described else model
    for side, fitted in (("item", model.item_ridge), ("user", model.user_ridge)):
        if fitted:
            progress.note(f"A new {side} is judged by {name_some(fitted.ridge.shares)}")
    return model
