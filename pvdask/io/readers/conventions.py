"""Which decimal mark and which order of day and month a column uses, from the evidence of its cells."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pvdask._loops.numerals import COMMA, COMMA_OR_THOUSANDS, EMPTY, POINT, POINT_OR_THOUSANDS
from pvdask.io.readers.cells import NOT_AVAILABLE, NUMBERS, Cells, missing_numbers
from pvdask.io.readers.dates import DATE_OR_TIME, DAY_FIRST, EITHER_ORDER, MONTH_FIRST, TIME


@dataclass(frozen=True)
class Convention:
    decimal: str | None = None
    dates: str | None = None
    times: bool = False

    def given(self, counts: np.ndarray) -> "Convention":
        """Settle what is still open by these counts of each spelling."""
        decimal = self.decimal or _commoner({".": counts[POINT], ",": counts[COMMA]})
        dates = self.dates or _commoner({"day-first": counts[DAY_FIRST], "month-first": counts[MONTH_FIRST]})
        return Convention(decimal, dates, self.times)

    def given_file(self, counts: np.ndarray, separator: str | None) -> "Convention":
        """Settle it by the other columns and, failing that, by the habits that go with the separator."""
        settled = self.given(counts)
        if settled.decimal is None:
            only_points = separator != ";" and not counts[COMMA_OR_THOUSANDS]
            if separator == "," or only_points:
                return replace(settled, decimal=".")
        return settled

    def objections(self) -> dict[int, str]:
        """The spellings that cannot be read under this convention, and why."""
        found: dict[int, str] = {}
        if self.decimal is None:
            either = "could have a decimal mark or a thousands mark. Give --decimal . or --decimal ,"
            found |= {POINT_OR_THOUSANDS: either, COMMA_OR_THOUSANDS: either}
        else:
            found[COMMA if self.decimal == "." else POINT] = (
                f"does not fit the decimal mark {self.decimal!r}. Correct it, or give --decimal."
            )
        if self.dates is None:
            found[EITHER_ORDER] = (
                "could have the day or the month first. Give --dates day-first or month-first."
            )
        else:
            found[MONTH_FIRST if self.dates == "day-first" else DAY_FIRST] = (
                f"is not {self.dates}. Correct it, or give --dates."
            )
        return found

    def values(self, cells: Cells, missing: tuple[str, ...]) -> np.ndarray:
        """With NaN where a cell is missing."""
        values, spellings = cells.values.copy(), cells.spellings
        grouped = spellings == (COMMA_OR_THOUSANDS if self.decimal == "." else POINT_OR_THOUSANDS)
        values[grouped] = np.rint(values[grouped] * 1000)
        if cells.others is not None:
            other = (spellings == EITHER_ORDER) & (self.dates == "month-first")
            other |= (spellings == DATE_OR_TIME) & self.times
            values[other] = cells.others[other]
        for number in missing_numbers(missing):
            values[(values == number) & (spellings <= NUMBERS[-1])] = np.nan
        values[(spellings == EMPTY) | (spellings == NOT_AVAILABLE)] = np.nan
        return values + 0.0  # -0.0 becomes 0.0


def column_convention(
    given: Convention, own: np.ndarray, file: np.ndarray, separator: str | None
) -> Convention:
    return replace(given.given(own).given_file(file, separator), times=bool(own[TIME]))


def _commoner(counts: dict[str, Any]) -> str | None:
    best = max(counts, key=lambda name: counts[name])
    return best if counts[best] else None
