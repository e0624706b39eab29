"""A model's items, found by their ids in any spelling, or by their titles."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from pvdask.data.block import Block
from pvdask.data.log import are_first, has_repeats
from pvdask.data.names import label_text, label_value, loosely
from pvdask.data.table import Columns, Table
from pvdask.exceptions import InputError, name_some
from pvdask.recommender.predictor import UNKNOWN

_YEAR = re.compile(r"\s*\(\d{4}\)$")
_OTHER_TITLE = re.compile(r"\s*\(.*\)$")
_ARTICLE = re.compile("^({0}) |, ({0})$".format("the|an?|l[ae]|les|il|el|das|der|die"))


@dataclass(frozen=True, eq=False)
class Catalogue:
    items: tuple[str, ...]
    titles: tuple[str | None, ...]

    def places(self, names: Iterable[Any]) -> np.ndarray:
        """Each item's position, or UNKNOWN. An id comes before a title."""
        exact, texts = self.exact, (name if type(name) is str else label_text(name) for name in names)
        return np.array([exact[text] if text in exact else self._find(text) for text in texts], np.int64)

    def has(self, name: str) -> bool:
        return bool(name) and self.places([name])[0] != UNKNOWN

    def aligned(self, table: Table, is_log: bool = False) -> Table:
        """With these items as its columns. Any others are dropped."""
        names, columns = table.columns.names, Columns(len(self.items), self.items, ratings=True)
        if names == self.items and not table.columns.categories:
            return table
        places = self.places(names or ())
        if texts := [table.columns.name(j) for j in table.columns.categories if places[j] != UNKNOWN]:
            raise InputError(
                f"The ratings of {name_some(texts)} hold text. Give numbers, and gaps for the rest."
            )
        table = table.then(partial(Block.renumber, numbers=places, n_columns=len(self.items)), columns)
        return table if is_log else table.then(_without_repeats)

    def _find(self, text: str) -> int:
        if (place := self._by_value.get(label_value(text))) is not None:
            return place
        levels = zip(self._by_title, _spellings(text), strict=True) if text.strip() else ()
        # Each spelling drops more of a title. A year that was typed must match.
        found = next(filter(None, (known.get(key) for known, key in levels)), [UNKNOWN])
        if (year := _YEAR.search(text)) and found != [UNKNOWN]:
            found = [match for match in found if _is_of(self.titles[match] or "", year[0].strip())] or [
                UNKNOWN
            ]
        if len(found) > 1:
            options = name_some(f"{self.items[match]}: {self.titles[match]}" for match in found)
            raise InputError(f"The title {text!r} could be any of {options}. Give the id of one.")
        return found[0]

    @cached_property
    def exact(self) -> dict[str, int]:
        return {item: place for place, item in enumerate(self.items)}

    @cached_property
    def _by_value(self) -> dict[Any, int]:
        return {label_value(item): place for place, item in reversed(list(enumerate(self.items)))}

    @cached_property
    def _by_title(self) -> list[dict[str, list[int]]]:
        levels: list[dict[str, list[int]]] = [{} for _ in _spellings("")]
        for place, title in enumerate(self.titles):
            for level, key in zip(levels, _spellings(title), strict=True) if title else ():
                level.setdefault(key, []).append(place)
        return levels


def _spellings(title: str) -> tuple[str, ...]:
    """As it is, without its year, and without an article or a second title."""
    bare = _YEAR.sub("", loosely(title))
    return loosely(title), bare, _ARTICLE.sub("", _OTHER_TITLE.sub("", bare))


def _is_of(title: str, year: str) -> bool:
    return title.endswith(year) or not _YEAR.search(title)


def _without_repeats(block: Block) -> Block:
    """Of two spellings of one item in a row, one is kept."""
    return block.keep(are_first(block)) if has_repeats(block) else block
