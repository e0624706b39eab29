"""The hyperparameters that pick one member of the kernel family, and their search space."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from pvdask.io.serialization import saved_as
from pvdask.preprocessing.moments import ColumnMoments

MOST_DEGREE = 16
VIEWS = ("factors", "steps", "patterns")

CHOICES = {
    "scaling": ("centred", "standard", "unit", "none"),
    "centre_rows": (False, True),
    "link": (False, True),
    "overlap": ("cosine", "count"),
    "base": ("linear", "poly", "rbf", "laplace"),
}


@saved_as("karma-recipe")
@dataclass(frozen=True)
class KernelParams:
    """K = (1 + o + … + o^(degree−1)) ⊙ (base(G) + mask_weight·o + mean_weight·r rᵀ).

    The defaults are the paper's kernel. docs/methods.md explains each part.
    """

    degree: int = 1
    scaling: str = "none"
    centre_rows: bool = False
    factors: float = 0.0
    steps: float = 0.0
    patterns: float = 0.0
    relevance: float = 0.0
    rarity: float = 0.0
    cosine: float = 0.0
    overlap: str = "count"
    base: str = "linear"
    power: int = 3
    gamma: float = 0.5
    mask_weight: float = 0.0
    mean_weight: float = 0.0
    link: bool = False

    @property
    def views(self) -> list[str]:
        return [name for name in VIEWS if getattr(self, name)]

    @property
    def preparation(self) -> tuple[object, ...]:
        """Recipes that agree in this share their products and overlaps."""
        return (
            self.scaling,
            self.centre_rows,
            self.factors,
            self.steps,
            self.patterns,
            self.relevance,
            self.rarity,
        )


_RATINGS = KernelParams(2, "centred", True, cosine=0.5, overlap="cosine", mask_weight=0.7, mean_weight=0.2)
_WHAT_WAS_RATED = replace(_RATINGS, cosine=1, mask_weight=4, mean_weight=0.05)
_TASTES = replace(_WHAT_WAS_RATED, patterns=0.5, base="poly", mask_weight=0.3)
_DENSE_RATINGS = replace(_RATINGS, degree=3, factors=0.5, cosine=0)
_MEASUREMENTS = KernelParams(1, "standard", steps=0.4, overlap="cosine", base="laplace", mask_weight=0.1)
_ADDITIVE = replace(_MEASUREMENTS, base="linear")
_MANIFOLD = KernelParams(1, "centred", factors=1, cosine=0.5, overlap="cosine", base="rbf")
_LOW_RANK = KernelParams(3, "standard")

_LADDERS: dict[str, tuple[Any, ...]] = {
    "degree": (1, 2, 3, 4, 6),
    "mask_weight": (0, 0.1, 0.3, 0.7, 1.7, 4, 10),
    "mean_weight": (0, 0.05, 0.2, 0.6, 2),
    "cosine": (0, 0.5, 1),
    "gamma": (0.03, 0.1, 0.25, 0.5, 1, 2, 4),
    "power": (2, 3, 5, 8),
    "rarity": (0, 0.5),
    "factors": (0, 0.5, 0.85, 1),
    "steps": (0, 0.4, 0.8, 1),
    "patterns": (0, 0.25, 0.5, 0.8, 1),
    "centre_rows": (False, True),
    "overlap": ("cosine", "count"),
}
_UNORDERED = {"base": ("linear", "poly", "rbf", "laplace"), "scaling": ("centred", "standard", "unit")}


def starting_points(moments: ColumnMoments, is_ratings: bool) -> list[KernelParams]:
    """The likeliest first."""
    if moments.is_sparse:
        return [_RATINGS, _WHAT_WAS_RATED, _TASTES, *([] if is_ratings else [_LOW_RANK, _MEASUREMENTS])]
    if moments.on_one_scale and (is_ratings or len(moments.counts) > 30):
        return [_DENSE_RATINGS, _MANIFOLD, _MEASUREMENTS, _LOW_RANK]
    return [_MEASUREMENTS, _ADDITIVE, _MANIFOLD, _DENSE_RATINGS, _LOW_RANK]


def moves(recipe: KernelParams, pinned: Collection[str], sparse: bool) -> Iterator[tuple[str, Any]]:
    """Each part's neighbouring values."""
    idle = {
        "gamma": recipe.base == "linear",
        "power": recipe.base != "poly",
        "overlap": recipe.degree == 1 and not recipe.mask_weight,
        "centre_rows": recipe.factors == 1,
        "scaling": recipe.factors == 1 and not recipe.mean_weight,
    }
    for part, values in (_LADDERS | _UNORDERED).items():
        if part not in pinned and not idle.get(part):
            here = values.index(getattr(recipe, part))
            near = values if part in _UNORDERED else values[max(here - 1, 0) : here + 2]
            # On sparse rows a decay gains nothing over a polynomial, and leaves nystrom no linear part.
            barred = (values[here], *("rbf", "laplace", "unit") * sparse)
            yield from ((part, value) for value in near if value not in barred)
