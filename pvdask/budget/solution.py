"""What every budgeted method hands back."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pvdask.budget.moments import Moments


@dataclass(frozen=True, eq=False)
class Solution:
    """The standardised target is predicted as Σ weights·(x − moments.means) over a row's observed entries."""

    weights: np.ndarray
    moments: Moments
    chosen: dict[str, Any]
