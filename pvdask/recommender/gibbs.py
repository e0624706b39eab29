"""Gibbs sampling for BPMF.

    rating(u, i) = bias_u + bias_i + p_u·q_i + noise,    (bias_u, p_u) ~ N(traits_u·B, Λ⁻¹),

and items likewise. Given the items all users are independent, and the reverse, so each half of a sweep is one
task a part. B, Λ, the noise and each trait's shrinkage are sampled too, which leaves nothing to search.

The users' factors go from worker to worker. The items' return to the driver after every sweep, so a lost
worker costs that sweep alone.
"""

import time
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
from scipy.linalg import solve_triangular
from scipy.stats import wishart

from pvdask._loops.recommender import UNKNOWNS
from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.io.serialization import saved_as
from pvdask.parallel import checkpoint, progress, tasks
from pvdask.parallel.tasks import one_blas_thread
from pvdask.recommender.bpmf import BPMF, Draw, Prior, UserTraits, fit_traits
from pvdask.recommender.ratings import Ratings

_FIRST_SPREAD = 0.1
# Draws of a large catalogue would fill the memory: this many items' vectors take 0.2 GB.
_MOST_VECTORS, _FEWEST_DRAWS = 1_600_000, 4
# Keeps float32 solves well conditioned on ratings that the factors explain fully.
_LEAST_NOISE = 1e-3
# The Gamma prior of the precision of a trait's slopes.
_SHRINKAGE_SHAPE, _SHRINKAGE_RATE = 1.0, 0.002


@dataclass(frozen=True)
class Schedule:
    burn_in: int
    draws: int
    stride: int = 1

    @property
    def sweeps(self) -> int:
        return self.burn_in + self.draws * self.stride

    def thinned(self, most: int) -> "Schedule":
        """A chain of about the same length that keeps at most `most` draws."""
        factor = -(-self.draws // most)
        return Schedule(self.burn_in, self.draws // factor, self.stride * factor)

    def keeps(self, sweep: int) -> bool:
        return sweep > self.burn_in and (sweep - self.burn_in) % self.stride == 0


@saved_as("items-chain")
@dataclass(frozen=True, eq=False)
class _Chain:
    sweep: int
    latest: Draw
    item_prior: Prior
    kept: tuple[Draw, ...]


@dataclass(frozen=True, eq=False)
class _Side:
    """Users or items: their ratings, each part's traits, and the Gram matrix of all the traits."""

    table: Table
    traits: list[tasks.Handle]
    gram: np.ndarray

    @classmethod
    def of(cls, table: Table, traits: list[tasks.Handle]) -> "_Side":
        grams = tasks.submit_each("sum-traits", _gram, zip(traits))
        return cls(table, traits, tasks.gather([tasks.submit_reduce(grams, sum)])[0])

    def first_prior(self) -> Prior:
        return Prior(np.zeros((len(self.gram), UNKNOWNS)), np.eye(UNKNOWNS) / _FIRST_SPREAD)

    def draw(
        self, others: tasks.Handle, prior: Prior, noise: float, rng: np.random.Generator
    ) -> tuple[tasks.Handle, tasks.Handle]:
        """Start to draw this side's vectors. The second handle has the sums of `_draw_part`."""
        shared, seeds = tasks.broadcast((prior, noise)), rng.integers(2**63, size=len(self.traits)).tolist()
        calls = (
            (part.source, traits, others, shared, seed)
            for part, traits, seed in zip(self.table.parts, self.traits, seeds, strict=True)
        )
        drawn = tasks.submit_reduce(tasks.submit_each("draw-factors", _draw_part, calls), _joined)
        vectors, sums = (
            tasks.submit("pick-factors", itemgetter(part), drawn) for part in (0, slice(1, None))
        )
        return vectors, sums

    def draw_prior(
        self, last: Prior, crossed: np.ndarray, squares: np.ndarray, rng: np.random.Generator
    ) -> Prior:
        sizes = np.einsum("ta,ab,tb->t", last.slopes, last.precision, last.slopes)
        shrinkage = rng.gamma(_SHRINKAGE_SHAPE + UNKNOWNS / 2, size=len(sizes)) / (
            _SHRINKAGE_RATE + sizes / 2
        )
        # Slopes that start at zero would otherwise be held there.
        root = np.linalg.cholesky(self.gram + np.diag(shrinkage if last.slopes.any() else sizes + 50))
        explained = solve_triangular(root, crossed, lower=True)
        scatter = squares - explained.T @ explained + np.eye(UNKNOWNS)
        precision = wishart.rvs(self.table.n_rows + UNKNOWNS, np.linalg.inv(scatter), random_state=rng)
        spread = rng.normal(size=crossed.shape) @ np.linalg.inv(np.linalg.cholesky(precision))
        return Prior(solve_triangular(root.T, explained + spread), precision)


@one_blas_thread()
def sample_factors(ratings: Ratings, schedule: Schedule, seed: int, start: BPMF | None = None) -> BPMF:
    """`start`, fitted on most of the same ratings, saves most of the burn-in."""
    schedule = schedule.thinned(max(_MOST_VECTORS // len(ratings.item_counts), _FEWEST_DRAWS))
    user_traits, item_traits = fit_traits(ratings, seed)
    users = _Side.of(
        ratings.by_user, ratings.by_user.submit("find-traits", _traits, tasks.broadcast(user_traits))
    )
    items = _Side.of(
        ratings.by_item, [tasks.broadcast(part_traits) for part_traits in ratings.by_item.split(item_traits)]
    )
    chain = checkpoint.recall("chain") or _first_state(users, items, seed, start)
    while chain.sweep < schedule.sweeps:
        started, sweep, last = time.perf_counter(), chain.sweep + 1, chain.latest
        rng = np.random.default_rng([seed, start is None, sweep])
        user_vectors, user_sums = users.draw(tasks.broadcast(last.items), last.user_prior, last.noise, rng)
        drawn = items.draw(user_vectors, chain.item_prior, last.noise, rng)
        user_sums, item_vectors, item_sums = tasks.gather([user_sums, *drawn])
        user_prior = users.draw_prior(last.user_prior, user_sums[0], user_sums[1], rng)
        item_prior, error = items.draw_prior(chain.item_prior, item_sums[0], item_sums[1], rng), item_sums[2]
        noise = max((error + 1) / 2 / rng.gamma((ratings.count + 2) / 2), _LEAST_NOISE)
        latest = Draw(item_vectors, user_prior, float(noise))
        chain = _Chain(sweep, latest, item_prior, chain.kept + (latest,) * schedule.keeps(sweep))
        checkpoint.remember("chain", chain)
        loss, seconds = error / ratings.count * ratings.scale.spread**2, time.perf_counter() - started
        progress.end_round(
            progress.Round("Gibbs sampling", sweep, "loss", loss, users.table.n_rows / seconds)
        )
        progress.advance("sample factors", sweep, schedule.sweeps)
    return BPMF(user_traits, chain.kept)


def _first_state(users: _Side, items: _Side, seed: int, start: BPMF | None) -> _Chain:
    if start:
        vectors, noise = start.draws[-1].items, start.draws[-1].noise
    else:
        drawn = np.random.default_rng(seed).normal(0, _FIRST_SPREAD, (items.table.n_rows, UNKNOWNS))
        vectors, noise = np.pad(drawn, ((0, 0), (0, 1))).astype(np.float32), 0.5
    return _Chain(0, Draw(vectors, users.first_prior(), noise), items.first_prior(), ())


def _draw_part(
    block: Block, traits: np.ndarray, others: np.ndarray, shared: tuple[Prior, float], seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """The rows' vectors, their products with the traits and with themselves, and the squared error."""
    prior, noise = shared
    normals = np.random.default_rng(seed).standard_normal((block.n_rows, UNKNOWNS), np.float32)
    vectors, error = prior.solve(block, traits, others, noise, normals)
    wide = vectors[:, :UNKNOWNS].astype(float)
    return vectors, traits.T @ wide, wide.T @ wide, error


def _joined(parts: list[tuple]) -> tuple:
    """Stack the vectors that `_draw_part` gave, and add up its sums."""
    vectors, *sums = zip(*parts, strict=True)
    return np.concatenate(vectors), *map(sum, sums)


def _traits(block: Block, traits: UserTraits) -> np.ndarray:
    return traits.of(block)


def _gram(traits: np.ndarray) -> np.ndarray:
    return traits.T.astype(float) @ traits
