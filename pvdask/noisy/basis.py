"""A kernel Σ βₙ⟨x, z⟩ⁿ as explicit features: monomials, scaled so that those of degree n sum to ⟨x, z⟩ⁿ."""

import heapq
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import factorial, prod

import numpy as np
import scipy.special

from pvdask._loops.linear_features import distinct_products
from pvdask.io.serialization import saved_as

_COST_OF_A_FACTOR = 0.7


@saved_as("monomial-basis")
@dataclass(frozen=True, eq=False)
class MonomialBasis:
    """Monomials in rising degree. Each row of `factors` lists directions in rising order, after −1 pads.

    Every divisor of a monomial is there too.
    """

    factors: np.ndarray

    @classmethod
    def of(cls, relevance: np.ndarray, degree: int, most: int) -> "MonomialBasis":
        """All linear monomials and up to `most` higher ones: those made of few, relevant factors."""
        costs = _COST_OF_A_FACTOR - np.log(relevance) / 2
        chosen: list[tuple[int, ...]] = [(), *((j,) for j in range(len(costs)))]
        waiting: list[tuple[float, tuple[int, ...]]] = [
            (2 * cost, (j, j)) for j, cost in enumerate(costs) if degree > 1
        ]
        heapq.heapify(waiting)
        while waiting and len(chosen) <= most + len(costs):
            _, monomial = heapq.heappop(waiting)
            chosen.append(monomial)
            # With rising costs, these two steps reach every monomial once, and after all of its divisors.
            last = monomial[-1]
            longer = [(*monomial, last)] * (len(monomial) < degree)
            for following in longer + [(*monomial[:-1], last + 1)] * (last + 1 < len(costs)):
                heapq.heappush(waiting, (costs[list(following)].sum(), following))
        chosen.sort(key=len)
        return cls(np.array([(-1,) * (degree - len(monomial)) + monomial for monomial in chosen], np.int32))

    @cached_property
    def degrees(self) -> np.ndarray:
        return (self.factors >= 0).sum(axis=1)

    def up_to(self, degree: int) -> "MonomialBasis":
        return MonomialBasis(self.factors[self.degrees <= degree, -degree:])

    def features(self, rows: np.ndarray) -> np.ndarray:
        """The monomials of clean rows, as rows × monomials."""
        by_direction = np.vstack([rows.T, np.ones(len(rows))])
        return (prod(by_direction[column] for column in self.factors.T) * self._norms[:, None]).T

    def estimates(self, copies: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Estimate the monomials from estimates × copies × directions, and `SeriesEstimator.weights`."""
        sums = distinct_products(copies, self._edges, len(self.factors))
        stops = np.cumsum(np.bincount(self.degrees))
        for degree, part in enumerate(np.split(sums, stops[:-1], axis=1)):
            part *= weights[:, degree, None]
        sums /= self._norms
        return sums

    @cached_property
    def _monomials(self) -> list[tuple[int, ...]]:
        return [tuple(j for j in monomial if j >= 0) for monomial in self.factors.tolist()]

    @cached_property
    def _norms(self) -> np.ndarray:
        """The root of the number of orders in which a monomial's factors can come."""
        orders = [factorial(len(m)) / prod(map(factorial, Counter(m).values())) for m in self._monomials]
        return np.sqrt(orders)

    @cached_property
    def _edges(self) -> np.ndarray:
        places = {monomial: place for place, monomial in enumerate(self._monomials)}
        edges = [
            (place, places[monomial[: monomial.index(j)] + monomial[monomial.index(j) + 1 :]], j)
            for monomial, place in places.items()
            for j in sorted(set(monomial))
        ]
        return np.array(edges[::-1], np.int64)


def series_of(kernel: str, gamma: float, degree: int) -> np.ndarray:
    """β₀ to β_degree. The Gaussian is this series between two factors exp(−γ‖x‖²)."""
    n = np.arange(degree + 1)
    if kernel == "poly":
        return scipy.special.comb(degree, n) * gamma**n
    return (2 * gamma if kernel == "rbf" else gamma) ** n / scipy.special.factorial(n)
