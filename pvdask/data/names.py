"""How the names that users type are matched to a source's columns."""

import unicodedata
from collections.abc import Iterable, Sequence


def loosely(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def match_names(wanted: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """The position of each wanted name that is there: exactly, else ignoring case and stray spaces."""
    exact = {name: position for position, name in enumerate(names)}
    loose = {loosely(name): position for position, name in reversed(list(enumerate(names)))}
    found = {name: exact.get(name, loose.get(loosely(name))) for name in wanted}
    return {name: position for name, position in found.items() if position is not None}
