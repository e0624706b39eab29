"""The geometry of a chart: axes, and marks in pixels, which templates/plot.html writes as SVG.

Plain SVG takes about a millisecond a chart, follows the page's colours, and leaves text to the browser.
"""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pvdask.report.wording import short

Point = tuple[float, float]

_STEPS_WANTED = 6


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False

    @classmethod
    def linear(cls, label: str, values: Iterable[float], *, whole: bool = False) -> "Axis":
        low, high = _bounds(values)
        rough = max((high - low) / _STEPS_WANTED, 1 if whole else 0)
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * times for times in (1, 2, 5, 10, 20) if unit * times >= rough)
        margin = (high - low) / 25
        low, high = low - margin, high + margin
        ticks = [step * number for number in range(math.ceil(low / step), math.floor(high / step) + 1)]
        labels = [short(tick) for tick in ticks]
        if len(set(labels)) < len(labels):
            labels = [f"{tick:.12g}" for tick in ticks]
        return cls(label, low, high, list(zip(ticks, labels, strict=True)))

    @classmethod
    def log(cls, label: str, values: Sequence[float]) -> "Axis":
        last = min(math.ceil(math.log10(max(values))), sys.float_info.max_10_exp)
        first = min(math.floor(math.log10(min(values))), last - 1)
        powers = range(last, first - 1, -math.ceil((last - first) / _STEPS_WANTED))
        margin = (last - first) / 25
        return cls(label, first - margin, last + margin, [(10.0**p, short(10.0**p)) for p in powers], True)

    @classmethod
    def named(cls, label: str, names: Sequence[str]) -> "Axis":
        """Name number i stands at i. Some of many go unwritten."""
        return cls(label, -0.5, len(names) - 0.5, list(enumerate(names))[:: math.ceil(len(names) / 7)])

    def share(self, value: float) -> float:
        """How far along the axis the value lies."""
        return ((math.log10(value) if self.logarithmic else value) - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Marks:
    style: str  # a class in style.css
    points: Sequence[Point]
    name: str = ""  # for the legend
    line: bool = False
    radius: float = 0
    hints: Sequence[str] = ()  # shown on hovering over each point


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    marks: list[Marks] = field(default_factory=list)

    width, height = 460, 270
    top, right, bottom = 6, 448, 228

    @property
    def left(self) -> int:
        return 28 + 7 * max(len(text) for _, text in self.y.ticks)

    def across(self, value: float) -> float:
        return round(self.left + (self.right - self.left) * self.x.share(value), 1)

    def down(self, value: float) -> float:
        return round(self.bottom - (self.bottom - self.top) * self.y.share(value), 1)

    def pixels(self, marks: Marks) -> list[Point]:
        return [(self.across(x), self.down(y)) for x, y in marks.points]


def _bounds(values: Iterable[float]) -> tuple[float, float]:
    found = list(values)
    low, high = min(found), max(found)
    if high - low > max(1e-10 * abs(high), 1e-200):
        return low, high
    margin = abs(high) / 10 if abs(high) > 1e-100 else 1
    return low - margin, high + margin
