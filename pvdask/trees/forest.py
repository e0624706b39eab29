"""A fitted bag of boosted trees, and its outputs on new rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from pvdask.data.block import Block
from pvdask.io.serialization import saved_as
from pvdask.trees.features import TreeFeatures
from pvdask.trees.library import lightgbm

_SLAB_CELLS = 2**21
# Between these estimated shares of lost entries, a row passes from the bag to the model of masked copies.
_HANDOVER = (0.03, 0.3)


@saved_as("tree-booster")
@dataclass(frozen=True, eq=False)
class Booster:
    # LightGBM's own model text, as bytes.
    text: np.ndarray
    # See `TreeFeatures.filled`.
    filled: tuple[int, ...]
    rounds: int
    # By the table's column.
    gains: np.ndarray

    def __post_init__(self) -> None:
        lightgbm()  # A model that could not predict is refused as it loads.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_parsed"}

    @cached_property
    def _parsed(self) -> Any:
        return lightgbm().Booster(model_str=self.text.tobytes().decode())

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self._parsed.predict(X, num_threads=1).reshape(len(X), -1)


@saved_as("tree-forest")
@dataclass(frozen=True, eq=False)
class Forest:
    """Its outputs are a standardised number, the second of two classes' probability, or every class's."""

    features: TreeFeatures
    bag: tuple[Booster, ...]
    # It has learnt from masked copies, and serves rows with more gaps than training had.
    masked: Booster
    # What a row with no entries gets.
    baseline: np.ndarray

    def outputs(self, block: Block) -> np.ndarray:
        found = np.zeros((block.n_rows, len(self.baseline)))
        height = max(_SLAB_CELLS // block.n_columns, 1)
        for start in range(0, block.n_rows, height):
            X = block.rows(start, start + height).to_dense().astype(float)
            share = np.interp(self.features.gaps.explain(np.isnan(X))[1], _HANDOVER, (0, 1))
            # Rounding keeps a row's output from depending on the rows beside it.
            X, share = self.features.statistics.extend(X), share.round(2)
            for boosters, weights in ((self.bag, 1 - share), ((self.masked,), share)):
                if len(rows := np.flatnonzero(weights)):
                    own = self.features.completed(X[rows]) if boosters is self.bag else X[rows]
                    own = self.features.filled(own, boosters[0].filled)
                    mean = np.mean([booster.predict(own) for booster in boosters], axis=0)
                    found[start + rows] += weights[rows, None] * mean
        found[block.row_counts == 0] = self.baseline
        return found
