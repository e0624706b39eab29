"""Tuning the hyperparameters and the blend on validation pairs, and refitting with them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy.optimize import nnls

from pvdask.data.block import Block
from pvdask.parallel import checkpoint, progress, tasks
from pvdask.recommender.gibbs import Schedule, sample_factors
from pvdask.recommender.predictor import FACTORS, KARMA, Predictor, map_pairs
from pvdask.recommender.ratings import Ratings, fit_item_biases, less_item_biases, user_biases
from pvdask.recommender.ridges import Pool, RidgeParams, Ridges, fit_ridges
from pvdask.recommender.scoring import RatedPairs

REPEATS = ("auto", "yes", "no")

_POOL, _MOST_RATERS = 4096, 768
# A head of 6,000 items of ratings has a Gram matrix of 0.6 GB.
_HEAD, _MOST_HEAD = 4096, 6000
_DEGREES, _ALPHAS = (1, 2), (0.1, 0.25, 0.6, 1.5, 4.0)
_DEFAULT_PARAMS = RidgeParams(2, 0.6)
# The search fits about this many coefficients for each setting, and looks at this many users.
_SEARCHED_COEFFICIENTS, _SEARCHED_USERS = 25_000, 8192
# The blend is fitted on the validation pairs of at most this many users.
_BLENDED_USERS = 16_384
# The blend's weights are shrunk toward these, by a ridge of this strength in standard units.
_PRIOR_WEIGHTS, _PRIOR_STRENGTH = {KARMA: 0.25, FACTORS: 0.8}, 10.0
# The kernel more than doubles the cost of lists, so on many ratings it must save this share of squared error.
_LEAST_GAIN = 5e-4
# Below this many ratings sweeps are cheap and draws differ more, so only every other one is kept.
_FEW_RATINGS = 3_000_000


@dataclass(frozen=True)
class Options:
    """A hyperparameter that is None is searched, or follows from `effort`."""

    with_factors: bool = True
    degree: int | None = None
    alpha: float | None = None
    pool: int | None = None
    effort: float = 1.0
    seed: int = 0
    # Without a ranker, lists are ordered by predicted rating.
    with_ranker: bool = True
    metric: str = "ndcg"
    top: int | None = None
    repeats: str = "auto"

    @property
    def head_size(self) -> int:
        return min(self.scaled(_HEAD, 1 / 3), _MOST_HEAD)

    @property
    def list_length(self) -> int:
        return self.top or 10

    @property
    def pool_size(self) -> int:
        return self.pool or self.scaled(_POOL, 0.5)

    @property
    def most_raters(self) -> int:
        return self.scaled(_MOST_RATERS, 1 / 3)

    def scaled(self, usual: int, power: float = 1.0) -> int:
        return max(round(usual * self.effort**power), 4)


@dataclass(frozen=True, eq=False)
class Fitted:
    predictor: Predictor
    seconds: dict[str, float]


def tune(ratings: Ratings, validation: RatedPairs, options: Options, *, final: bool = False) -> Fitted:
    """`ratings` must lack the validation pairs: through a user's bias they would leak into every residual.

    A `final` fit is one that no refit follows, so its chain is longer.
    """
    schedule = Schedule(options.scaled(12, 0.5), options.scaled(20, 0.5))
    if final:
        schedule = Schedule(options.scaled(16, 0.5), options.scaled(16, 0.5), 2)
    fitted = _fit(ratings, options, schedule, None, partial(_search, validation, options))
    predictor = fitted.predictor
    if not predictor.factors:
        return fitted
    validation = _of_few_users(validation, _BLENDED_USERS)
    # These ratings are standardised already.
    standard = replace(predictor, scale=replace(predictor.scale, mean=0.0, spread=1.0))
    scores = standard.pair_scores(ratings.by_user, validation.rows, validation.items)
    truth = (validation.ratings - predictor.scale.mean) / predictor.scale.spread - scores.biases
    weights, error = _blend(scores.departures, truth)
    if final:
        alone, error_alone = _blend({FACTORS: scores.departures[FACTORS]}, truth)
        if error > (1 - _LEAST_GAIN) * error_alone:
            weights = {KARMA: 0.0} | alone
    return replace(fitted, predictor=replace(predictor, weights=weights))


def _blend(departures: dict[str, np.ndarray], truth: np.ndarray) -> tuple[dict[str, float], float]:
    """Weights by non-negative least squares, and their squared error."""
    usual, prior = np.array([_PRIOR_WEIGHTS[name] for name in departures]), _PRIOR_STRENGTH**0.5
    design = np.column_stack(list(departures.values()))
    weights = nnls(np.vstack([design, prior * np.eye(len(usual))]), np.append(truth, prior * usual))[0]
    error = float(((design @ weights - truth) ** 2).sum())
    return dict(zip(departures, weights.round(3).tolist(), strict=True)), error


def refit(ratings: Ratings, tuned: Predictor, options: Options) -> Fitted:
    """Fit with the hyperparameters and blend of `tuned`, on more ratings of the same users and items."""
    stride = options.scaled(8, 0.5) // 4 if tuned.item_counts.sum() < _FEW_RATINGS else 1
    schedule = Schedule(options.scaled(6, 0.5), options.scaled(32, 0.5), stride)
    fitted = _fit(ratings, options, schedule, tuned, lambda *_: tuned.ridges.setting)
    return replace(fitted, predictor=replace(fitted.predictor, weights=tuned.weights))


def _of_few_users(pairs: RatedPairs, most: int) -> RatedPairs:
    """The cost of predicting lies in the users, and hardly in their pairs."""
    users = np.unique(pairs.rows, return_inverse=True)[1]
    return pairs.take(users % (users.max(initial=0) // most + 1) == 0)


def _fit(
    ratings: Ratings,
    options: Options,
    schedule: Schedule,
    start: Predictor | None,
    choose: Callable[..., RidgeParams],
) -> Fitted:
    seconds: dict[str, float] = {}

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        started = time.perf_counter()
        with progress.stage(name):
            yield
        seconds[name] = time.perf_counter() - started

    def fit_karma() -> tuple[Pool, Ridges]:
        pool = Pool.of(ratings, biases, options.pool_size)
        compared = pool.compare_own()
        setting = choose(ratings, biases, pool, compared)
        return pool, fit_ridges(pool, compared, [setting], options.most_raters, ratings.item_counts > 0)[0]

    biases, factors = fit_item_biases(ratings), None
    with timed(KARMA):
        pool, ridges = checkpoint.step(KARMA, fit_karma)
    if options.with_factors:
        with timed(FACTORS):
            sample = partial(
                sample_factors, ratings, schedule, options.seed, start.factors if start else None
            )
            factors = checkpoint.step(FACTORS, sample)
    return Fitted(
        Predictor(ratings.scale, ratings.item_counts, biases, pool, ridges, factors, {KARMA: 1.0}), seconds
    )


def _search(
    validation: RatedPairs,
    options: Options,
    ratings: Ratings,
    biases: np.ndarray,
    pool: Pool,
    compared: tasks.Handle,
) -> RidgeParams:
    """Choose the degree and alpha by grid search on a random sample of the items."""
    degrees, alphas = (
        [options.degree] if options.degree else _DEGREES,
        [options.alpha] if options.alpha else _ALPHAS,
    )
    settings = [RidgeParams(degree, alpha) for degree in degrees for alpha in alphas]
    order = np.random.default_rng(options.seed).permutation(len(biases))
    sizes = np.minimum(ratings.item_counts[order], options.most_raters)
    sampled = np.zeros(len(biases), bool)
    sampled[order[np.cumsum(sizes) - sizes < _SEARCHED_COEFFICIENTS * options.effort]] = True
    used = _of_few_users(validation.take(sampled[validation.items]), _SEARCHED_USERS)
    if len(settings) == 1 or not len(used.rows):
        return RidgeParams(options.degree or _DEFAULT_PARAMS.degree, options.alpha or _DEFAULT_PARAMS.alpha)
    candidates = fit_ridges(pool, compared, settings, options.most_raters, sampled)
    scores = map_pairs(
        ratings.by_user, used.rows, used.items, _candidate_scores, (biases, pool, candidates), len(settings)
    )
    errors = ((ratings.scale.restore(scores) - used.ratings) ** 2).sum(axis=1)
    return settings[int(errors.argmin())]


def _candidate_scores(
    block: Block, rows: np.ndarray, items: np.ndarray, shared: tuple[np.ndarray, Pool, list[Ridges]]
) -> np.ndarray:
    biases, pool, candidates = shared
    compared = pool.compare(less_item_biases(block, biases))
    entries = cache(partial(pool.entries, compared=compared))
    departures = [ridges.pair_scores(entries(ridges.kernel), rows, items) for ridges in candidates]
    return np.array(departures) + user_biases(block, biases)[rows] + biases[items]
