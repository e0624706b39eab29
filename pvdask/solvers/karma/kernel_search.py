"""Choosing a member of the kernel family, and its ridge, by leave-one-out error on a sample.

It starts from the best of a few recipes that suit different data, and then moves one part at a time. A
move must gain more than chance would, so that a small table keeps a sound recipe and not a lucky one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pvdask.core import progress, tasks
from pvdask.solvers.karma.cholesky import Cholesky
from pvdask.solvers.karma.recipe import Recipe
from pvdask.solvers.karma.sample import N_FOLDS, Products, Sample, clearly_lower, dtype_for

_RATINGS = Recipe(2, "centred", True, cosine=0.5, overlap="cosine", mask_weight=0.7, mean_weight=0.2)
_MEASUREMENTS = Recipe(1, "standard", overlap="cosine", base="laplace", mask_weight=0.1)
# Each with the log₂ of a ridge that often suits it.
_SPARSE_STARTS = [(_RATINGS, 1), (replace(_RATINGS, mask_weight=4, mean_weight=0.05), 0)]
_LOW_RANK_START = (Recipe(3, "standard"), -4)
_DENSE_STARTS = [
    (_MEASUREMENTS, -1),
    _SPARSE_STARTS[0],
    (Recipe(1, "centred", cosine=1, overlap="cosine", base="poly", power=5, gamma=1), -4),
]

_LADDERS: dict[str, tuple[Any, ...]] = {
    "degree": (1, 2, 3, 4, 6),
    "mask_weight": (0, 0.1, 0.3, 0.7, 1.7, 4, 10),
    "mean_weight": (0, 0.05, 0.2, 0.6, 2),
    "cosine": (0, 0.5, 1),
    "gamma": (0.03, 0.1, 0.25, 0.5, 1, 2, 4),
    "power": (2, 3, 5, 8),
    "rarity": (0, 0.5),
    "centre_rows": (False, True),
    "overlap": ("cosine", "count"),
}
_RELEVANCES = (0, 0.3, 1, 4, 16)
_MOST_SWEEPS = 5
_CONFIDENCE = 1.0


@dataclass(frozen=True, eq=False)
class Trial:
    recipe: Recipe
    # log₂ of the ridge over the kernel's spread, which changes less from kernel to kernel than the ridge.
    level: float
    alpha: float
    scores: np.ndarray
    losses: np.ndarray

    @property
    def loss(self) -> float:
        return float(self.losses.mean())


@dataclass(frozen=True)
class Pins:
    parts: dict[str, Any]
    alpha: float | None
    # Whether `alpha` is for the paper's kernel, before it is scaled to a unit diagonal.
    literal: bool
    least_alpha: float


class KernelSearch:
    def __init__(self, sample: Sample, pins: Pins) -> None:
        self._sample, self._pins = tasks.share(sample), pins
        self._sparse = (
            sample.moments.count.sum() < 0.2 * sample.moments.n_rows * (sample.moments.count > 0).sum()
        )
        self._products: dict[tuple[object, ...], tasks.Handle] = {}
        self._trials: dict[tuple[Recipe, float], Trial] = {}

    def run(self, is_ratings: bool) -> Trial:
        starts = [*(_SPARSE_STARTS if self._sparse else _DENSE_STARTS), *[_LOW_RANK_START] * (not is_ratings)]
        if self._sparse and not is_ratings:
            starts.append(_DENSE_STARTS[0])
        pinned = {replace(recipe, **self._pins.parts): level for recipe, level in reversed(starts)}
        best, *others = self._tune(self._try(list(pinned.items())[::-1]))
        best = _best_clear_gain(others, best)
        open_parts = None
        for sweep in range(_MOST_SWEEPS):
            progress.advance("choose kernel", sweep + 1, _MOST_SWEEPS + 1)
            moves = [move for move in self._moves(best.recipe) if open_parts is None or move[0] in open_parts]
            trials = self._try([(replace(best.recipe, **dict([move])), best.level) for move in moves])
            ranked = sorted(zip(moves, trials, strict=True), key=lambda pair: -pair[1].loss)
            gains = dict(
                move for move, trial in ranked if clearly_lower(trial.losses, best.losses, _CONFIDENCE)
            )
            if not gains:
                break
            # Parts whose moves clearly lost stay as they are.
            open_parts = {part for (part, _), t in ranked if not clearly_lower(best.losses, t.losses, 2)}
            open_parts |= {"gamma", "power"} if "base" in gains else set()
            together = self._try([(replace(best.recipe, **gains), best.level)])
            (best,) = self._tune([_best_clear_gain([*trials, *together], best)])
            self._products = {k: v for k, v in self._products.items() if k[:-1] == best.recipe.preparation}
        progress.advance("choose kernel", _MOST_SWEEPS + 1, _MOST_SWEEPS + 1)
        return min(self._try([(best.recipe, best.level + step) for step in (0, -0.5, 0.5)]), key=_loss)

    def weigh_columns(self, best: Trial, relevances: list[np.ndarray]) -> Trial:
        """Relevance is learnt from targets, so here a fold is predicted with what the other folds gave."""
        free = "relevance" not in self._pins.parts
        for strength in _RELEVANCES if free else [self._pins.parts["relevance"]]:
            recipe = replace(best.recipe, relevance=strength)
            arguments = self._sample, recipe, best.level, self._pins
            folds = [(*arguments, fold, relevances[fold]) for fold in range(N_FOLDS)]
            results = tasks.gather([tasks.submit("try-relevance", _hold_out, *call) for call in folds])
            alphas, scores, losses = zip(*results, strict=True)
            trial = Trial(recipe, best.level, float(np.mean(alphas)), sum(scores), sum(losses))
            if strength and free and not clearly_lower(trial.losses, best.losses, _CONFIDENCE / 2):
                break
            best = trial
        return best

    def _moves(self, recipe: Recipe) -> Iterator[tuple[str, Any]]:
        unused = {
            "gamma": recipe.base == "linear",
            "power": recipe.base != "poly",
            "rarity": not self._sparse,
            "overlap": recipe.degree == 1 and not recipe.mask_weight,
        }
        for part, ladder in _LADDERS.items():
            if part not in self._pins.parts and not unused.get(part):
                rung = ladder.index(getattr(recipe, part))
                yield from ((part, ladder[near]) for near in (rung - 1, rung + 1) if 0 <= near < len(ladder))
        for part, choices in (
            ("base", ("linear", "poly", "rbf", "laplace")),
            ("scaling", ("centred", "standard", "unit")),
        ):
            if part not in self._pins.parts:
                yield from ((part, choice) for choice in choices if choice != getattr(recipe, part))

    def _tune(self, trials: list[Trial]) -> list[Trial]:
        """Walk each trial's ridge downhill, in strides that grow."""
        strides = {number: [-1.0, 1.0] for number in range(len(trials))}
        while strides:
            asked = [(number, stride) for number, own in strides.items() for stride in own]
            found = self._try([(trials[n].recipe, trials[n].level + stride) for n, stride in asked])
            strides = {}
            for (number, stride), trial in zip(asked, found, strict=True):
                if trial.loss < trials[number].loss * (1 - 2e-4):
                    trials[number], strides[number] = trial, [np.sign(stride) * min(abs(stride) + 0.5, 4)]
        return trials

    def _try(self, wanted: list[tuple[Recipe, float]]) -> list[Trial]:
        lowest = np.log2(self._pins.least_alpha)
        keys = [(r, 0.0 if self._pins.alpha else float(np.clip(level, lowest, 12))) for r, level in wanted]
        new = [key for key in dict.fromkeys(keys) if key not in self._trials]
        handles = [
            tasks.submit("try-kernel", _leave_one_out, self._sample, self._shared(*key), *key, self._pins)
            for key in new
        ]
        self._trials.update(zip(new, tasks.gather(handles), strict=True))
        return [self._trials[key] for key in keys]

    def _shared(self, recipe: Recipe, level: float) -> tasks.Handle:
        key = *recipe.preparation, _dtype(level, self._pins)
        if key not in self._products:
            self._products[key] = tasks.submit(
                "share-products", Sample.products, self._sample, recipe, key[-1]
            )
        return self._products[key]


def _loss(trial: Trial) -> float:
    return trial.loss


def _best_clear_gain(trials: list[Trial], present: Trial) -> Trial:
    gains = [trial for trial in trials if clearly_lower(trial.losses, present.losses, _CONFIDENCE)]
    return min(gains, key=_loss, default=present)


def _dtype(level: float, pins: Pins) -> str:
    return "float64" if pins.literal else dtype_for(pins.alpha or 2**level / 4)


def _regularised(products: Products, recipe: Recipe, level: float, pins: Pins) -> tuple[np.ndarray, float]:
    gram, kernel = products.gram(recipe)
    if pins.alpha:
        return gram, pins.alpha / (kernel.divisor if pins.literal else 1)
    spread = gram.diagonal().mean(dtype=float) - gram.mean(axis=1).mean(dtype=float)
    return gram, max(2**level * spread, pins.least_alpha)


def _leave_one_out(sample: Sample, products: Products, recipe: Recipe, level: float, pins: Pins) -> Trial:
    gram, alpha = _regularised(products, recipe, level, pins)
    scores = Cholesky(gram).leave_one_out(sample.targets, alpha)
    return Trial(recipe, level, alpha, scores, sample.losses(scores))


def _hold_out(
    sample: Sample, recipe: Recipe, level: float, pins: Pins, fold: int, relevance: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The ridge, and scores and losses that are zero outside the fold."""
    gram, alpha = _regularised(sample.products(recipe, _dtype(level, pins), relevance), recipe, level, pins)
    held = sample.folds == fold
    against = gram[~held]
    a, fitted = Cholesky(against[:, ~held]).solve(sample.targets[:, ~held], alpha)
    scores = a.astype(gram.dtype) @ against + (sample.targets[:, ~held] - fitted).mean(axis=1, keepdims=True)
    return alpha, scores * held, sample.losses(scores) * held
