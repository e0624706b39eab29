"""Learning every item: set ratings aside, tune, score, refit, then predict and recommend."""

from pathlib import Path

import numpy as np

from pvdask.data.table import Table
from pvdask.exceptions import InputError
from pvdask.io.readers.pairs import Pairs
from pvdask.io.store.store import Store
from pvdask.karma.params import MOST_DEGREE
from pvdask.parallel import checkpoint, progress
from pvdask.recommender.fitting import Options, RatedPairs, refit, tune
from pvdask.workflow import output
from pvdask.workflow.items.account import Predicted, describe
from pvdask.workflow.items.files import PREDICTION_SCHEMA, RECOMMENDATION_SCHEMA, write_submission
from pvdask.workflow.items.model import ItemsModel
from pvdask.workflow.items.shares import Splitter
from pvdask.workflow.outcome import Outcome
from pvdask.workflow.prediction_files import write_slices
from pvdask.workflow.probe import Probe, positions
from pvdask.workflow.promotion import Verdict
from pvdask.workflow.run_model import row_counts
from pvdask.workflow.settings import EVERY_ITEM, ModelSettings, RunSettings


def learn_items(
    store: Store, settings: RunSettings, pairs: Pairs | None, current: object, folder: Path
) -> Outcome:
    """Writes the result files into `folder`. `pairs` are the probe's, and `current` is a registry's model."""
    options, users, items = _options(settings.model), store.row_ids(), np.array(store.columns.names, object)
    with progress.stage("set ratings aside"):
        probe = Probe.hidden_in(store, pairs) if pairs else None
        known = store.table(probe.layers if probe else ()).persist()
        splitter = Splitter(users, items, int(row_counts(known).sum()))
        gate, training = splitter.gate(known) if settings.registry else (None, known)
        holdout, rest = splitter.holdout(training, options.seed)
        validation, tuning = splitter.validation(rest, options.seed)
    if not len(holdout.rows):
        outside = " outside the probe" if probe else ""
        raise InputError(
            f"No user has two ratings{outside}, so there is nothing to learn from. Give more ratings."
        )

    with progress.stage("tune"), checkpoint.within("tune"):
        tuned = tune(tuning, validation, options)
    with progress.stage("score the holdout"):
        held_out = Predicted.of(tuned.predictor, rest, holdout)
    del tuning, rest
    with progress.stage("refit"), checkpoint.within("refit"):
        fitted = refit(training, tuned.predictor, options)
    titles = tuple(store.titles.get(item) for item in items)
    reading = store.options.to_dict() | ({} if store.columns.ratings else {"format": "table"})
    model = ItemsModel(fitted.predictor, tuple(items), titles, held_out.interval(), reading)

    with progress.stage("predict"):
        if probe:
            predicted = Predicted.of(
                fitted.predictor, known, RatedPairs(probe.rows, probe.columns, probe.truth)
            )
            ids = probe.pairs.users, probe.pairs.items
        else:
            predicted, ids = held_out, (users[holdout.rows], items[holdout.items])
        lines = model._lines(*ids, predicted.predictions, predicted.fallback)
        write_slices(lines, PREDICTION_SCHEMA, folder / output.PREDICTIONS)
        if pairs and pairs.is_qualifying:
            write_submission(pairs.items, predicted.predictions, folder / output.SUBMISSION)
        verdicts = {EVERY_ITEM: _judge(model, current, training, gate)} if gate else {}
    if settings.top:
        with progress.stage("recommend"):
            best = model._recommendations(known, store.table(), users, settings.top)
            write_slices(best, RECOMMENDATION_SCHEMA, folder / output.RECOMMENDATIONS)

    scored = predicted if predicted.rated.any() else held_out
    counts = {
        "labelled": splitter.n_ratings,
        "predicted": len(predicted.fallback),
        "fallbacks": int(predicted.fallback.sum()),
        "scored_on": "holdout" if scored is held_out else "probe",
    }
    if probe and scored is held_out:
        progress.note("No pair of the probe has a known rating, so the scores are those of a holdout.")
    return Outcome(model, {EVERY_ITEM: describe(scored, fitted, model._interval) | counts}, verdicts)


def _options(settings: ModelSettings) -> Options:
    if (settings.degree or 1) > MOST_DEGREE:
        raise InputError(f"--degree is {settings.degree}. It must be at most {MOST_DEGREE}.")
    with_factors = not settings.models or "auto" in settings.models
    return Options(
        with_factors, settings.degree, settings.alpha, settings.centres, settings.effort, settings.seed
    )


def _judge(candidate: ItemsModel, current: object, table: Table, gate: RatedPairs) -> Verdict:
    def losses(model: ItemsModel) -> np.ndarray:
        items = positions(candidate._items, model._items)[gate.items]
        return (model._predict_pairs(model._aligned(table), gate.rows, items)[0] - gate.ratings) ** 2

    return Verdict.of("rmse", losses(candidate), losses(current) if isinstance(current, ItemsModel) else None)
