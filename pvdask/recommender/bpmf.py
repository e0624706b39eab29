"""A Bayesian factor model: draws of the items' factors, on which any user is solved in closed form."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pvdask._loops.factors import UNKNOWNS, add_pair_scores, solve_rows
from pvdask.data.block import Block
from pvdask.io.serialization import saved_as
from pvdask.recommender.mask_traits import UserTraits

# Draws whose factors go through one matrix product.
_STACKED = 8


@saved_as("items-prior")
@dataclass(frozen=True, eq=False)
class Prior:
    """A row's bias and factors are normal, with the mean traits @ slopes."""

    slopes: np.ndarray
    precision: np.ndarray

    def solve(
        self, block: Block, traits: np.ndarray, others: np.ndarray, noise: float, normals: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Draws of the rows' lines, and their squared error. `noise` is the variance of a rating."""
        pulls = traits @ (noise * self.slopes @ self.precision).astype(np.float32)
        precision = np.pad(noise * self.precision, (0, 1)).astype(np.float32)
        return solve_rows(*block.arrays, others, precision, pulls, normals * np.float32(noise**0.5))


@saved_as("items-draw")
@dataclass(frozen=True, eq=False)
class Draw:
    items: np.ndarray
    user_prior: Prior
    noise: float


@saved_as("items-factors")
@dataclass(frozen=True, eq=False)
class BPMF:
    """Scores are means over the draws. Blocks hold standardised ratings."""

    traits: UserTraits
    draws: tuple[Draw, ...]

    def pair_scores(self, block: Block, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
        scores = np.zeros(len(rows))
        for draw, users in zip(self.draws, self._users(block), strict=True):
            add_pair_scores(users, draw.items, rows, items, scores)
        return scores / len(self.draws)

    def all_scores(self, block: Block) -> np.ndarray:
        users = np.stack(list(self._users(block)), axis=1)
        scores = users[:, :, 0].sum(axis=1, keepdims=True) + sum(draw.items[:, 0] for draw in self.draws)
        for start in range(0, len(self.draws), _STACKED):
            items = np.hstack([draw.items[:, 1:UNKNOWNS] for draw in self.draws[start : start + _STACKED]])
            scores += users[:, start : start + _STACKED, 1:UNKNOWNS].reshape(block.n_rows, -1) @ items.T
        scores /= len(self.draws)
        return scores

    @property
    def parameters(self) -> dict[str, int]:
        return {
            "rank": UNKNOWNS - 1,
            "draws": len(self.draws),
            "mask_traits": self.traits.projection.shape[1],
        }

    def _users(self, block: Block) -> Iterator[np.ndarray]:
        traits, zeros = self.traits.of(block), np.zeros((block.n_rows, UNKNOWNS), np.float32)
        return (draw.user_prior.solve(block, traits, draw.items, draw.noise, zeros)[0] for draw in self.draws)
