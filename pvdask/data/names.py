"""How the names that users type are matched to a source's columns."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np


def loosely(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def match_names(wanted: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """The position of each wanted name that is there: exactly, else ignoring case and stray spaces."""
    exact = {name: position for position, name in enumerate(names)}
    found = {name: exact.get(name) for name in wanted}
    if inexact := [name for name, position in found.items() if position is None]:
        loose = {loosely(name): position for position, name in reversed(list(enumerate(names)))}
        found |= {name: loose.get(loosely(name)) for name in inexact}
    return {name: position for name, position in found.items() if position is not None}


def positions(ids: Sequence[str] | np.ndarray, among: Sequence[str] | np.ndarray) -> np.ndarray:
    """Of each id, exactly as it is spelt, or −1."""
    import pandas as pd  # Reading a store's files does not need it.

    return pd.Index(among, dtype=object).get_indexer(pd.Index(ids, dtype=object))


def label_text(label: Any) -> str:
    """The same for 3 and 3.0, since files do not keep the difference."""
    return str(int(label)) if isinstance(label, float | np.floating) and label.is_integer() else str(label)
