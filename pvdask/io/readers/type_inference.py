"""The first pass over a table: what its columns hold, and so which are numbers and which are categories."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from pvdask._loops.chunks import extremes
from pvdask._loops.numerals import COMMA_OR_THOUSANDS, EMPTY, POINT_OR_THOUSANDS, WHOLE, WORD
from pvdask.exceptions import InputError, warn
from pvdask.io.readers.cells import DATES, N_SPELLINGS, NOT_AVAILABLE, NUMBERS, Convention, read_cells
from pvdask.io.readers.dates import DATE_OR_TIME, TIME
from pvdask.io.readers.delimited import shown
from pvdask.io.readers.parquet import as_text
from pvdask.io.readers.tabular import Piece
from pvdask.io.store.options import ReadOptions

MOST_CATEGORIES = 100_000  # in one column
_ANSWERS = {"NO", "YES", "OK"}


@dataclass(frozen=True, order=True)
class Example:
    piece: int
    line: int
    text: str

    def place(self, pieces: list[Piece]) -> str:
        return pieces[self.piece].place(self.line)


@dataclass
class ColumnStats:
    """Statistics of one column, which merge across pieces."""

    counts: np.ndarray  # of each spelling
    examples: dict[int, Example]  # the first of each spelling
    extremes: Counter[float]  # how often the two lowest and the two highest numbers come
    labels: set[str] = field(default_factory=set)
    # Labels are not collected from pieces with nothing but values.
    has_all_labels: bool = True

    @classmethod
    def of(
        cls, column: pa.Array, piece: int, lines: np.ndarray, options: ReadOptions, labelled: bool
    ) -> "ColumnStats":
        cells = read_cells(column, options.missing)
        counts = cells.counts
        firsts = {int(kind): int((cells.spellings == kind).argmax()) for kind in np.flatnonzero(counts)}
        examples = {
            kind: Example(piece, int(lines[at]), str(column[at])[:100]) for kind, at in firsts.items()
        }
        numbers = cells.values[(cells.spellings != EMPTY) & (cells.spellings < WORD)]
        stats = cls(counts, examples, _extremes(numbers))
        if labelled or counts[WORD] or not stats.n_values:
            labels = as_text(column).filter(cells.spellings != EMPTY).unique()
            stats.labels = set(labels[: MOST_CATEGORIES + 1].to_pylist())
        else:
            stats.has_all_labels = False
        return stats

    @classmethod
    def of_numbers(cls, values: np.ndarray, piece: int) -> "ColumnStats":
        """Of a piece of a Parquet column of numbers, with NaN for missing. Infinity counts as a word."""
        ends, tallies = extremes(values)
        ends[1] = 0.0 - ends[1]
        found = Counter(dict(zip(ends[tallies > 0].tolist(), tallies[tallies > 0].tolist(), strict=True)))
        counts, examples = np.zeros(N_SPELLINGS, int), {}
        if np.isinf(list(found)).any():
            first = int(np.isinf(values).argmax())
            counts[WORD], examples[WORD] = np.isinf(values).sum(), Example(piece, first, str(values[first]))
        counts[EMPTY] = np.count_nonzero(np.isnan(values))
        counts[WHOLE] = len(values) - counts.sum()
        return cls(counts, examples, found, has_all_labels=False)

    @property
    def n_values(self) -> int:
        return int(self.counts.sum() - self.counts[[EMPTY, WORD, NOT_AVAILABLE]].sum())

    def __add__(self, later: "ColumnStats") -> "ColumnStats":
        extremes = self.extremes + later.extremes
        values = sorted(extremes)
        return ColumnStats(
            self.counts + later.counts,
            later.examples | self.examples,
            Counter({value: extremes[value] for value in values[:2] + values[-2:]}),
            self.labels | later.labels if len(self.labels) <= MOST_CATEGORIES else self.labels,
            self.has_all_labels and later.has_all_labels,
        )

    def first(self, spellings: list[int]) -> Example | None:
        return min((self.examples[kind] for kind in spellings if kind in self.examples), default=None)

    def is_blank(self) -> bool:
        return self.examples.keys() == {EMPTY} and not self.examples[EMPTY].text

    def holds_words(self) -> bool:
        """Whether this is a column of categories, rather than one of numbers with stray words."""
        if self.counts[WORD] <= self.n_values:
            return False
        # A mostly missing column of numbers has few different words, however often they come.
        return len(self.extremes) < 4 or self.has_many_words()

    def has_many_words(self) -> bool:
        spellings = read_cells(pa.array(list(self.labels), pa.string()), ()).spellings
        return bool((spellings == WORD).sum() > 2)


def check_values(name: str, stats: ColumnStats, convention: Convention, pieces: list[Piece]) -> None:
    """Raise at the first cell that is not of the column's usual type, or does not fit its convention."""
    counts = stats.counts
    kinds = {"numbers": NUMBERS, "dates": DATES, "times": [TIME]}
    if convention.times:
        kinds |= {"dates": DATES[:-1], "times": [TIME, DATE_OR_TIME]}
    usual = max(kinds, key=lambda kind: counts[kinds[kind]].sum())
    strays = [WORD, *(spelling for kind in kinds if kind != usual for spelling in kinds[kind])]
    if stray := stats.first(strays):
        raise InputError(
            f"{stray.place(pieces)}: column {name!r} holds {usual}, but here it has {shown(stray.text)}. "
            f"Correct it; or if it means missing, give --missing {shown(stray.text)}; or if the column "
            f"holds categories, give --categorical {name!r}."
        )
    if found := [
        (stats.examples[kind], why) for kind, why in convention.objections().items() if counts[kind]
    ]:
        example, why = min(found)
        raise InputError(f"{example.place(pieces)}: {shown(example.text)} in column {name!r} {why}")


def infer_categories(
    name: str, stats: ColumnStats, declared: bool, options: ReadOptions, pieces: list[Piece]
) -> tuple[str, ...]:
    """The sorted categories of a column. `declared` means that the user or the store said it has some."""
    if len(stats.labels) > MOST_CATEGORIES:
        raise InputError(
            f"Column {name!r} has more than {MOST_CATEGORIES:,} different texts, which is the "
            f"limit for categories. Give --id {name!r} if it names the rows, or else --drop {name!r}."
        )
    if not declared and (value := stats.first([*NUMBERS, *DATES, TIME])):
        warn(
            f"Column {name!r} is taken as categories, since it holds words, but it has "
            f"{shown(value.text)} at {value.place(pieces)}. Give --categorical {name!r} to "
            "confirm that, or --missing for words that mean missing."
        )
    others = {label for label in stats.labels if label.casefold() != "na"}
    # New data for a model keeps NA, which counts as missing unless the model knows it.
    is_code = options.only is not None or _are_codes(others)
    if is_code and options.only is None and "NA" in stats.labels:
        warn(f"NA is taken as one of the codes in column {name!r}. If it is not, give --missing NA.")
    return tuple(sorted(others | (stats.labels & {"NA"} if is_code else set())))


def sentinels(columns: dict[str, ColumnStats]) -> dict[float, list[str]]:
    """Numbers that look as if they stood for missing, each with its columns."""
    found: dict[float, list[str]] = {}
    scales = []
    for name, stats in columns.items():
        values = sorted(stats.extremes)
        if len(values) < 3:
            continue
        sure = not stats.counts[[POINT_OR_THOUSANDS, COMMA_OR_THOUSANDS]].any()
        for value, nearest, farthest in ((*values[:2], values[-1]), (*values[:-3:-1], values[0])):
            if stats.extremes[value] >= 3 and _stands_apart(value, nearest, farthest, sure):
                found.setdefault(value, []).append(name)
        if values[:2] == [0, 1] and values[-1] in (5, 10):
            scales.append(name)
    if len(scales) >= max(10, 0.8 * len(columns)):  # Many columns of stars, which start at 1.
        found.setdefault(0.0, []).extend(scales)
    return found


def _stands_apart(value: float, nearest: float, farthest: float, sure: bool) -> bool:
    digits = f"{abs(value):.0f}"
    nines = set(digits) == {"9"} and (value < 0 or value > nearest)
    if not value.is_integer() or not (nines or (value <= 0 and value < nearest and value % 100 in (0, 99))):
        return False
    gap, spread = abs(value - nearest), abs(farthest - nearest)
    if value < 0 <= nearest:
        return farthest > 2
    return gap >= 3 and gap > (0.25 if sure else 1) * spread


def _are_codes(labels: set[str]) -> bool:
    capitals = all(label.isalpha() and label.isupper() and len(label) <= 5 for label in labels)
    return capitals and any(len(label) == 2 for label in labels) and labels.isdisjoint(_ANSWERS)


def _extremes(numbers: np.ndarray) -> Counter[float]:
    found: Counter[float] = Counter()
    for _ in range(2):
        if len(numbers):
            low, high = numbers.min(), numbers.max()
            is_low, is_high = numbers == low, numbers == high
            found[float(low)], found[float(high)] = int(is_low.sum()), int(is_high.sum())
            numbers = numbers[~(is_low | is_high)]
    return found
