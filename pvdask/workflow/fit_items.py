"""A run on every item: set ratings aside, fit and score, then predict and recommend."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from pvdask.data.names import positions
from pvdask.data.table import Table
from pvdask.exceptions import InputError, name_some
from pvdask.io.predictions import RATING_SCHEMA, RECOMMENDATION_SCHEMA, write_slices, write_submission
from pvdask.io.readers.pairs import Pairs
from pvdask.io.store.store import Store
from pvdask.karma.params import MOST_DEGREE
from pvdask.model_selection.metrics import RMSE, Scorer
from pvdask.model_selection.splitters import EntrySplitter
from pvdask.parallel import checkpoint, progress
from pvdask.recommender.fitting import Fitted, Options, refit, tune
from pvdask.recommender.model import FittedItems
from pvdask.recommender.predictor import BLEND, FACTORS, KARMA, Predictor
from pvdask.recommender.ratings import Ratings
from pvdask.recommender.scoring import Holdout, Predicted, RatedPairs, count_entries
from pvdask.workflow import output
from pvdask.workflow.output import Outcome
from pvdask.workflow.probe import Probe
from pvdask.workflow.promotion import Verdict
from pvdask.workflow.settings import CLASSIFICATION, EVERY_ITEM, ModelSettings, RunSettings

_MODELS = ("auto", "karma-ridge")
_USED_SETTINGS = ("models", "alpha", "degree", "centres", "effort", "seed")
# Past this many ratings the holdout stops growing, and the model that it scores is the one that is saved.
_MOST_REFITTED = 10_000_000


def learn_items(
    store: Store, settings: RunSettings, pairs: Pairs | None, current: object, folder: Path
) -> Outcome:
    """Writes the result files into `folder`. `pairs` are the probe's, and `current` is a registry's model."""
    options, ids, items = _options(settings.model), store.id_loaders(), np.array(store.columns.names, object)
    with progress.stage("set ratings aside"):
        probe = Probe.hidden_in(store, pairs) if pairs else None
        known = store.table(probe.layers if probe else ())
        splitter = EntrySplitter(ids, items, count_entries(known) if probe else store.n_entries)
        gate, training = splitter.gate(known) if settings.registry else (None, known)
        hidden, rest = splitter.holdout(training, options.seed)
        if not count_entries(hidden):
            outside = " outside the probe" if probe else ""
            raise InputError(
                f"No user has two ratings{outside}, so there is nothing to learn from. Give more ratings."
            )

    refits = splitter.n_ratings <= _MOST_REFITTED
    with progress.stage("tune"), checkpoint.within("tune"):
        fitted = tune(*_for_tuning(splitter, rest, options.seed), options, final=not refits)
    with progress.stage("score the holdout"):
        holdout = Holdout.of(fitted.predictor, rest, hidden)
    del rest
    if refits:
        with progress.stage("refit"), checkpoint.within("refit"):
            fitted = refit(Ratings.of(training), fitted.predictor, options)
    titles = tuple(store.titles.get(item) for item in items)
    reading = store.options.to_dict() | ({} if store.columns.ratings else {"format": "table"})
    interval = holdout.sample.held_out().residual_interval()
    model = FittedItems(fitted.predictor, tuple(items), titles, interval, reading)

    with progress.stage("predict"):
        if probe:
            scored = _predict_probe(model, known, probe, folder)
            counts = {"predicted": len(scored.fallback), "fallbacks": int(scored.fallback.sum())}
        else:
            write_slices(holdout.lines(ids, model.line_format), RATING_SCHEMA, folder / output.PREDICTIONS)
            scored, counts = holdout.sample, {"predicted": holdout.count, "fallbacks": holdout.fallbacks}
        verdicts = {EVERY_ITEM: _judge(model, current, training, gate)} if gate else {}
    if settings.top:
        with progress.stage("recommend"):
            best = model.recommendations(known, store.table() if probe else known, ids, settings.top)
            write_slices(best, RECOMMENDATION_SCHEMA, folder / output.RECOMMENDATIONS)

    if np.isnan(scored.ratings).all():
        progress.note("No pair of the probe has a known rating, so the scores are those of a holdout.")
        scored = holdout.sample
    on_holdout = scored is holdout.sample
    if on_holdout and refits:
        progress.note("The scores are from before the refit: the saved model has learnt the holdout as well.")
    about = {
        "labelled": splitter.n_ratings,
        "scored_on": "holdout" if on_holdout else "probe",
        "scored_before_refit": on_holdout and refits,
    }
    return Outcome(model, {EVERY_ITEM: _summary(scored, fitted, interval) | counts | about}, verdicts)


def _for_tuning(splitter: EntrySplitter, table: Table, seed: int) -> tuple[Ratings, RatedPairs]:
    validation, tuning = splitter.validation(table, seed)
    return Ratings.of(tuning), RatedPairs.collect(validation)


def _predict_probe(model: FittedItems, known: Table, probe: Probe, folder: Path) -> Predicted:
    scores, pairs = model.predictor.pair_scores(known, probe.rows, probe.columns), probe.pairs
    predicted = Predicted.of(model.predictor, scores, probe.truth)
    lines = model.lines(pairs.users, pairs.items, predicted.predictions, predicted.fallback)
    write_slices(lines, RATING_SCHEMA, folder / output.PREDICTIONS)
    if pairs.is_qualifying:
        write_submission(pairs.items, predicted.predictions, folder / output.SUBMISSION)
    return predicted


def _options(settings: ModelSettings) -> Options:
    if (settings.degree or 1) > MOST_DEGREE:
        raise InputError(f"--degree is {settings.degree}. It must be at most {MOST_DEGREE}.")
    with_factors = not settings.models or "auto" in settings.models
    return Options(
        with_factors, settings.degree, settings.alpha, settings.centres, settings.effort, settings.seed
    )


def _judge(candidate: FittedItems, current: object, table: Table, gated: Table) -> Verdict:
    gate = RatedPairs.collect(gated)

    def outputs(model: FittedItems) -> np.ndarray:
        items = positions(candidate.items, model.items)[gate.items]
        predictions, _ = model.predict_pairs(model.aligned(table), gate.rows, items)
        return predictions[:, None]

    rival = outputs(current) if isinstance(current, FittedItems) else None
    return Verdict.of(RMSE, Scorer.unweighted(gate.ratings[:, None]), outputs(candidate), rival)


def check_flags(settings: RunSettings) -> None:
    """What can be refused before any data is read."""
    if settings.top and not names_all(settings):
        raise InputError(
            f"--top ranks all items, so it needs --target {EVERY_ITEM}. Give that, or drop --top."
        )


def is_for_every_item(settings: RunSettings, store: Store) -> bool:
    """Raises an error if the run cannot be done as asked."""
    if not (store.columns.ratings or settings.columns_are_items):
        is_a_column = EVERY_ITEM in (store.columns.names or ())
        if settings.probe or settings.top or (EVERY_ITEM in settings.targets and not is_a_column):
            flag = "--probe" if settings.probe else "--top" if settings.top else f"--target {EVERY_ITEM}"
            raise InputError(
                f"{flag} needs ratings, but the source was read as a table with the columns "
                f"{name_some(store.columns.names or ())}. Name a column with --target alone or, if the lines "
                "are user,item,rating, add --format ratings."
            )
        return False
    if not names_all(settings):
        return False
    if others := [name for name in settings.targets if name != EVERY_ITEM]:
        raise InputError(
            f"--target {EVERY_ITEM} cannot stand beside {name_some(others)}. Give those in another run."
        )
    if unused := _unused_flags(settings):
        raise InputError(
            f"--target {EVERY_ITEM} has no use for {', '.join(unused)}. Its model follows "
            "--model karma-ridge, --alpha, --degree, --centres, --effort and --seed."
        )
    return True


def names_all(settings: RunSettings) -> bool:
    return EVERY_ITEM in settings.targets or bool(settings.probe and not settings.targets)


def _unused_flags(settings: RunSettings) -> list[str]:
    model, usual = settings.model, ModelSettings()
    changed = [
        field.name for field in fields(model) if getattr(model, field.name) != getattr(usual, field.name)
    ]
    return [
        *(f"--model {name}" for name in model.models if name not in _MODELS),
        *(f"--{name}" for name in changed if name not in _USED_SETTINGS),
        *(
            f"--{name.replace('_', '-')}"
            for name, own in settings.judging.given.items()
            if (name, own) != ("metric", RMSE.name)
        ),
        *(["--feature"] if settings.attributes else []),
        *([f"--task {CLASSIFICATION}"] if settings.task == CLASSIFICATION else []),
    ]


def _summary(scored: Predicted, fitted: Fitted, interval: tuple[float, float]) -> dict[str, Any]:
    summary = scored.held_out().summary(RMSE, RMSE, interval)
    for name, parameters in _parameters(fitted.predictor).items():
        summary["models"][name]["parameters"] = parameters
    for name, seconds in fitted.seconds.items():
        summary["models"][name]["seconds"] = seconds
    return summary


def _parameters(predictor: Predictor) -> dict[str, dict[str, Any]]:
    setting = predictor.ridges.setting
    karma = {"degree": setting.degree, "alpha": setting.alpha, "centres": predictor.pool.users.n_rows}
    others = {FACTORS: predictor.factors.parameters, BLEND: predictor.weights} if predictor.factors else {}
    return {KARMA: karma, **others}  # type: ignore[dict-item]
