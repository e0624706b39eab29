"""A run on every item: set ratings aside, fit and score, then predict and recommend."""

from dataclasses import fields, replace

import numpy as np

from pvdask.data.table import Table
from pvdask.exceptions import InputError, name_some, warn
from pvdask.io.location import Location
from pvdask.io.predictions import RATING_SCHEMA, RECOMMENDATION_SCHEMA, write_submission
from pvdask.io.readers.pairs import Pairs
from pvdask.io.store.store import Store
from pvdask.karma.params import MOST_DEGREE
from pvdask.model_selection.metrics import RMSE, Scorer
from pvdask.parallel import checkpoint, progress
from pvdask.recommender.attributes import Attributes, stored_attributes
from pvdask.recommender.catalogue import Catalogue
from pvdask.recommender.events import Events
from pvdask.recommender.fitting import Options
from pvdask.recommender.list_scores import LIST_METRICS, NDCG, Lister, ListScores
from pvdask.recommender.listing import recommendations
from pvdask.recommender.model import FittedItems
from pvdask.recommender.ranker import POPULAR
from pvdask.recommender.ranking import RATING
from pvdask.recommender.scoring import Predicted, RatedPairs, count_entries
from pvdask.recommender.splits import EventSplitter
from pvdask.recommender.summary import summary_of
from pvdask.recommender.training import Trained, as_learnt, described_by, refitted, train, with_attributes
from pvdask.workflow import output
from pvdask.workflow.applying_items import other_users
from pvdask.workflow.held_out import held_out_schema
from pvdask.workflow.item_files import ItemFiles, read_attributes
from pvdask.workflow.output import Outcome
from pvdask.workflow.probe import Probe
from pvdask.workflow.promotion import Verdict
from pvdask.workflow.result_files import write_file
from pvdask.workflow.retraining import Retraining
from pvdask.workflow.settings import CLASSIFICATION, EVERY_ITEM, LISTS, ModelSettings, RunSettings

_MODELS = ("auto", "karma-ridge")
_USED_SETTINGS = ("models", "alpha", "degree", "centres", "effort", "seed")


def learn_items(
    store: Store, settings: RunSettings, pairs: Pairs | None, retraining: Retraining | None, folder: Location
) -> Outcome:
    """Writes the result files into `folder`. `pairs` are the probe's."""
    options, by_time = _options(settings), settings.judging.time is not None
    with progress.stage("set ratings aside"):
        described, newcomers = read_described(store, settings)
        probe = Probe.hidden_in(store, pairs) if pairs else None
        known = Events.of_store(store, probe.layers if probe else ()).as_feedback(settings.reading.feedback)
        known, returns = as_learnt(known, settings.repeats)
        n_events = count_entries(known.table) if probe or known.is_log else store.n_entries
        splitter = EventSplitter.of(known, n_events, by_time)
        gate, training = splitter.gate(known) if retraining else (None, known.persist())
    trained = train(
        training, splitter, tuple(map(store.titles.get, splitter.entries.items)), options, returns
    )
    reading = store.options.to_dict() | ({} if store.columns.ratings else {"format": "table"})
    model, holdout, verdicts = trained.model, trained.holdout, {}
    # Without ids, users are known by their positions, which batches keep and a new snapshot may not.
    gated_by = None if store.has_ids else store.manifest.sources[0][:16]
    if gate and retraining:
        with progress.stage("gate"):
            verdicts = _judge(trained, retraining.rival(gated_by), training, gate, splitter, options)
        with progress.stage("refit with the gate's pairs"), checkpoint.within("all pairs"):
            known = known.persist()
            model, _ = refitted(model, known, trained.feedback, options)
    given = known if gate else training
    model = replace(model, reading=reading)

    with progress.stage("predict"):
        with_truth = holdout.lines(known.ids, model.line_format, with_truth=True)
        write_file([with_truth], held_out_schema(RATING_SCHEMA), folder / output.HELD_OUT)
        if probe:
            scored = _predict_probe(model, known, probe, folder)
            counts = {"predicted": len(scored.fallback), "fallbacks": int(scored.fallback.sum())}
        else:
            lines = holdout.lines(known.ids, model.line_format)
            write_file([lines], RATING_SCHEMA, folder / output.PREDICTIONS)
            scored, counts = holdout.sample, {"predicted": holdout.count, "fallbacks": holdout.fallbacks}
    model = with_attributes(model, given, described, options.seed)
    if settings.top:
        with progress.stage("recommend"):
            request = ItemFiles.of(settings).request(model, settings.top, settings.reading)
            request = replace(request, users=described.get("user") if model.user_ridge else None)
            hidden = model.aligned(Events.of_store(store)).table if probe else None
            best = [recommendations(model, model.aligned(given), request, hidden)]
            if newcomers and (others := other_users(model, newcomers, store)):
                best.append(recommendations(model, others, request))
            write_file(best, RECOMMENDATION_SCHEMA, folder / output.RECOMMENDATIONS)

    if model.predictor and np.isnan(scored.ratings).all():
        progress.note("No pair of the probe has a known rating, so the scores are those of a holdout.")
    scored = holdout.sample if np.isnan(scored.ratings).all() or not model.predictor else scored
    on_holdout = scored is holdout.sample
    is_refitted = trained.refits_ratings or bool(gate)
    if on_holdout and is_refitted:
        progress.note("The scores are from before the refit: the saved model has learnt the holdout as well.")
    _advise(model, store, splitter.kind != "random")
    about = {
        "labelled": splitter.entries.n_ratings,
        "scored_on": "holdout" if on_holdout else "probe",
        "scored_before_refit": on_holdout and (is_refitted or not model.predictor),
    }
    summary = summary_of(
        trained, model, scored, training, options.metric, splitter.kind, settings.judging.show_rows
    )
    output.announce_scores(EVERY_ITEM, summary)
    return Outcome(model, {EVERY_ITEM: summary | counts | about}, verdicts, trained.model, gated_by)


def read_described(store: Store, settings: RunSettings) -> tuple[dict[str, Attributes], Attributes | None]:
    """By side, the store's and the files'. Also those of --users alone. It checks the other files too."""
    described, files, given = stored_attributes(store), ItemFiles.of(settings), {}
    for side, file in (("item", files.items), ("user", files.users)):
        if file:
            ids = tuple(store.row_ids()) if side == "user" else store.columns.names or ()
            given[side] = read_attributes(
                file, side, store.options.roles, settings.reading, Catalogue(ids, ()).has
            )
            described[side] = described_by(given[side], described.get(side), ids, file)
    if files.only or files.exclude:
        items, titles = list(store.columns.names or ()), store.titles
        if "item" in described:
            items, titles = [*{*items, *described["item"].frame.index}], titles | described["item"].titles
        catalogue = Catalogue(tuple(sorted(items)), tuple(map(titles.get, sorted(items))))
        files.limits(catalogue, store.options.roles, settings.reading)
    return described, given.get("user")


def _advise(model: FittedItems, store: Store, by_time: bool) -> None:
    if model.predictor is None:
        progress.note("The feedback is implicit, so there are lists but no predicted ratings.")
    elif (scale := model.predictor.scale).low >= 0 and scale.spread > scale.mean and scale.high > 10:
        warn(f"The ratings run up to {scale.high:,g}, as counts do. If they are, give --feedback implicit.")
    if model.ranker and store.has_dates and not by_time:
        progress.note("The data has dates. With --time, lists are tuned and scored on users' latest events.")


def _predict_probe(model: FittedItems, known: Events, probe: Probe, folder: Location) -> Predicted:
    pairs = probe.pairs
    predicted = model.predict_pairs(known, probe.rows, probe.columns, pairs.days)
    write_file(model.lines(pairs.users, pairs.items, predicted), RATING_SCHEMA, folder / output.PREDICTIONS)
    if pairs.is_qualifying:
        write_submission(pairs.items, predicted.predictions, folder / output.SUBMISSION)
    return replace(predicted, ratings=probe.truth)


def _options(run: RunSettings) -> Options:
    settings, metric = run.model, run.judging.metric
    if (settings.degree or 1) > MOST_DEGREE:
        raise InputError(f"--degree is {settings.degree}. It must be at most {MOST_DEGREE}.")
    with_factors = not settings.models or "auto" in settings.models
    sizes = settings.degree, settings.alpha, settings.centres, settings.effort
    lists = run.rank_by != RATING, metric if metric in LIST_METRICS else NDCG, run.top, run.repeats
    return Options(with_factors, *sizes, settings.seed, *lists)


def _judge(
    trained: Trained, current: object, known: Events, gated: Table, splitter: EventSplitter, options: Options
) -> dict[str, Verdict]:
    """Ratings and lists have a verdict each. The current model sees the same events as the candidate."""
    candidate, verdicts = trained.model, {}
    rival = current if isinstance(current, FittedItems) else None
    rival = rival if rival and (rival.predictor is None) == (candidate.predictor is None) else None
    if candidate.predictor:
        gate = RatedPairs.collect(gated)

        def outputs(model: FittedItems) -> np.ndarray:
            items = model.catalogue.places(candidate.items)[gate.items]
            return model.predict_pairs(model.aligned(known), gate.rows, items).predictions[:, None]

        truth = Scorer.unweighted(gate.ratings[:, None])
        theirs, mean = outputs(rival) if rival else None, candidate.predictor.scale.mean
        verdicts[EVERY_ITEM] = Verdict.of(RMSE, truth, outputs(candidate), theirs, mean)
    if trained.popular:
        listers: dict[str, Lister] = {"candidate": candidate.lister, POPULAR: trained.popular.lists}
        listers |= (
            {"current": rival.as_of(candidate.today or 0).lister_among(candidate.items)} if rival else {}
        )
        scores = ListScores.of(
            listers, known, splitter.entries.latest(gated), trained.feedback, options.list_length
        )
        verdict = Verdict.of_lists(options.metric, scores, candidate.ranker is not None)
        verdicts[LISTS if candidate.predictor else EVERY_ITEM] = verdict
    return verdicts


def check_flags(settings: RunSettings) -> None:
    """Refuse flags that conflict, before any data is read."""
    given = {
        "--top": settings.top,
        "--rank-by": settings.rank_by == RATING,
        "--repeats": settings.repeats != "auto",
        **dict.fromkeys(ItemFiles.of(settings).flags, True),
        f"--metric {settings.judging.metric}": settings.judging.metric in LIST_METRICS,
    }
    if not names_all(settings) and (flag := next(filter(given.get, given), None)):
        raise InputError(
            f"{flag} is for lists, so it needs --target {EVERY_ITEM}. Give that, or drop {flag}."
        )
    if not settings.top and (settings.only or settings.exclude):
        raise InputError("--only and --exclude limit the lists that --top N writes. Give that, or drop them.")
    if settings.rank_by == RATING and (settings.repeats == "yes" or settings.users):
        raise InputError("--rank-by rating has no use for --repeats yes or --users. Drop one or the other.")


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
            "--model karma-ridge, --alpha, --degree, --centres, --effort, --seed, --time and --rank-by."
        )
    if settings.judging.time is not None and not store.has_dates:
        raise InputError("--time needs dates or times, and these ratings have none. Drop it, or add them.")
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
            for name, value in settings.judging.given.items()
            if name not in ("time", "show_rows")
            and not (name == "metric" and value in (RMSE.name, *LIST_METRICS))
        ),
        *(["--feature"] if settings.attributes else []),
        *([f"--task {CLASSIFICATION}"] if settings.task == CLASSIFICATION else []),
    ]
