"""The hyperparameters that pick one member of the kernel family."""

from dataclasses import dataclass

from pvdask.io.serialization import saved_as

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
