"""What entries cost to obtain, alone or in panels that come together."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pvdask.data.names import match_names
from pvdask.data.table import Columns
from pvdask.exceptions import InputError, name_some


@dataclass(frozen=True, eq=False)
class Costs:
    # For each column: its cost or its panel's, and its panel's number or −1.
    prices: np.ndarray
    panel_of: np.ndarray

    @classmethod
    def of(cls, given: Any, columns: Columns) -> "Costs":
        """From a mapping of a column, or a tuple of columns, to a cost. Any other column costs 1."""
        if given is not None and not isinstance(given, Mapping | pd.Series):
            raise InputError(
                f"costs is a {type(given).__name__}. Give a dict such as {{'age': 1, ('hdl', 'ldl'): 20}}."
            )
        names, prices = list(map(columns.name, range(columns.count))), np.full(columns.count, np.nan)
        panel_of = np.full(columns.count, -1)
        for key, cost in () if given is None else given.items():
            wanted = list(map(str, key if isinstance(key, tuple | frozenset) else [key]))
            found = match_names(wanted, names)
            if not wanted or (absent := [name for name in wanted if name not in found]):
                raise InputError(
                    f"The costs name {name_some(absent) if wanted else 'an empty panel'}, which is not among "
                    f"the model's columns: {name_some(names, 12)}. Correct it, or leave it out."
                )
            if isinstance(cost, bool) or not isinstance(cost, Real) or not 0 < float(cost) < math.inf:
                raise InputError(f"The cost of {name_some(wanted)} is {cost!r}. Give a number above 0.")
            if twice := [name for name, place in found.items() if not np.isnan(prices[place])]:
                raise InputError(f"The costs name {name_some(twice)} twice. Give each column one cost.")
            prices[list(found.values())] = cost
            if len(found) > 1:
                panel_of[list(found.values())] = panel_of.max() + 1
        return cls(np.nan_to_num(prices, nan=1), panel_of)

    @property
    def panels(self) -> list[np.ndarray]:
        return [np.flatnonzero(self.panel_of == number) for number in range(self.panel_of.max() + 1)]
