"""A run on every item: set ratings aside, tune, score, refit, then predict and recommend."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from pvdask.data.block import Block
from pvdask.data.names import positions
from pvdask.data.table import Table
from pvdask.exceptions import InputError, name_some
from pvdask.io.predictions import RATING_SCHEMA, RECOMMENDATION_SCHEMA, write_slices, write_submission
from pvdask.io.readers.pairs import Pairs
from pvdask.io.store.store import Store
from pvdask.karma.params import MOST_DEGREE
from pvdask.model_selection.held_out import HeldOut
from pvdask.model_selection.metrics import RMSE, Scorer
from pvdask.model_selection.splitters import EntrySplitter
from pvdask.parallel import checkpoint, progress
from pvdask.recommender.fitting import Fitted, Options, RatedPairs, refit, tune
from pvdask.recommender.model import FittedItems
from pvdask.recommender.predictor import BLEND, FACTORS, KARMA, UNKNOWN, Predictor
from pvdask.workflow import output
from pvdask.workflow.output import Outcome
from pvdask.workflow.probe import Probe
from pvdask.workflow.promotion import Verdict
from pvdask.workflow.settings import CLASSIFICATION, EVERY_ITEM, ModelSettings, RunSettings

_MODELS = ("auto", "karma-ridge")
_USED_SETTINGS = ("models", "alpha", "degree", "centres", "effort", "seed")


def learn_items(
    store: Store, settings: RunSettings, pairs: Pairs | None, current: object, folder: Path
) -> Outcome:
    """Writes the result files into `folder`. `pairs` are the probe's, and `current` is a registry's model."""
    options, users, items = _options(settings.model), store.row_ids(), np.array(store.columns.names, object)
    with progress.stage("set ratings aside"):
        probe = Probe.hidden_in(store, pairs) if pairs else None
        known = store.table(probe.layers if probe else ()).persist()
        splitter = EntrySplitter(users, items, int(known.row_counts().sum()))
        gate, training = splitter.gate(known) if settings.registry else (None, known)
        hidden, rest = splitter.holdout(training, options.seed)
        validation, tuning = splitter.validation(rest, options.seed)
    holdout = _pairs(hidden)
    if not len(holdout.rows):
        outside = " outside the probe" if probe else ""
        raise InputError(
            f"No user has two ratings{outside}, so there is nothing to learn from. Give more ratings."
        )

    with progress.stage("tune"), checkpoint.within("tune"):
        tuned = tune(tuning, _pairs(validation), options)
    with progress.stage("score the holdout"):
        held_out = Predicted.of(tuned.predictor, rest, holdout)
    del tuning, rest
    with progress.stage("refit"), checkpoint.within("refit"):
        fitted = refit(training, tuned.predictor, options)
    titles = tuple(store.titles.get(item) for item in items)
    reading = store.options.to_dict() | ({} if store.columns.ratings else {"format": "table"})
    model = FittedItems(
        fitted.predictor, tuple(items), titles, held_out.held_out().residual_interval(), reading
    )

    with progress.stage("predict"):
        if probe:
            predicted = Predicted.of(
                fitted.predictor, known, RatedPairs(probe.rows, probe.columns, probe.truth)
            )
            ids = probe.pairs.users, probe.pairs.items
        else:
            predicted, ids = held_out, (users[holdout.rows], items[holdout.items])
        lines = model.lines(*ids, predicted.predictions, predicted.fallback)
        write_slices(lines, RATING_SCHEMA, folder / output.PREDICTIONS)
        if pairs and pairs.is_qualifying:
            write_submission(pairs.items, predicted.predictions, folder / output.SUBMISSION)
        verdicts = {EVERY_ITEM: _judge(model, current, training, _pairs(gate))} if gate else {}
    if settings.top:
        with progress.stage("recommend"):
            best = model.recommendations(known, store.table(), users, settings.top)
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
    return Outcome(model, {EVERY_ITEM: _summary(scored, fitted, model.interval) | counts}, verdicts)


def _options(settings: ModelSettings) -> Options:
    if (settings.degree or 1) > MOST_DEGREE:
        raise InputError(f"--degree is {settings.degree}. It must be at most {MOST_DEGREE}.")
    with_factors = not settings.models or "auto" in settings.models
    return Options(
        with_factors, settings.degree, settings.alpha, settings.centres, settings.effort, settings.seed
    )


def _judge(candidate: FittedItems, current: object, table: Table, gate: RatedPairs) -> Verdict:
    def outputs(model: FittedItems) -> np.ndarray:
        items = positions(candidate.items, model.items)[gate.items]
        predictions, _ = model.predict_pairs(model.aligned(table), gate.rows, items)
        return predictions[:, None]

    rival = outputs(current) if isinstance(current, FittedItems) else None
    return Verdict.of(RMSE, Scorer.unweighted(gate.ratings[:, None]), outputs(candidate), rival)


def check_flags(settings: RunSettings) -> None:
    """What can be refused before any data is read."""
    if settings.top and not _names_all(settings):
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
    if not _names_all(settings):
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


def _names_all(settings: RunSettings) -> bool:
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


@dataclass(frozen=True, eq=False)
class Predicted:
    """Some pairs with every model's predictions. A pair's rating is NaN where it is not known."""

    pairs: RatedPairs
    by_model: dict[str, np.ndarray]
    chosen: str
    fallback: np.ndarray
    # How many ratings of the pair's user the models saw.
    observed: np.ndarray

    @classmethod
    def of(cls, predictor: Predictor, table: Table, pairs: RatedPairs) -> "Predicted":
        scores = predictor.pair_scores(table, pairs.rows, pairs.items)
        observed = np.where(pairs.rows == UNKNOWN, 0, table.row_counts()[pairs.rows])
        return cls(pairs, scores.predictions(predictor), predictor.chosen, scores.fallback, observed)

    @property
    def predictions(self) -> np.ndarray:
        return self.by_model[self.chosen]

    @property
    def rated(self) -> np.ndarray:
        return ~np.isnan(self.pairs.ratings)

    def held_out(self) -> HeldOut:
        outputs = {name: own[self.rated, None] for name, own in self.by_model.items()}
        scorer = Scorer.unweighted(self.pairs.ratings[self.rated, None])
        return HeldOut(outputs, self.chosen, scorer, self.observed[self.rated])


def _summary(scored: Predicted, fitted: Fitted, interval: tuple[float, float]) -> dict[str, Any]:
    summary = scored.held_out().summary(RMSE, RMSE, interval)
    for name, parameters in _parameters(fitted.predictor).items():
        summary["models"][name]["parameters"] = parameters
    for name, seconds in fitted.seconds.items():
        summary["models"][name]["seconds"] = seconds
    return summary


def _pairs(entries: Block) -> RatedPairs:
    return RatedPairs(entries.entry_rows, entries.indices.astype(np.int64), entries.values.astype(float))


def _parameters(predictor: Predictor) -> dict[str, dict[str, Any]]:
    setting = predictor.ridges.setting
    karma = {"degree": setting.degree, "alpha": setting.alpha, "centres": predictor.pool.users.n_rows}
    others = {FACTORS: predictor.factors.parameters, BLEND: predictor.weights} if predictor.factors else {}
    return {KARMA: karma, **others}  # type: ignore[dict-item]
