"""The picture of the gaps: a grid whose cells are darker where more entries are observed."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from statistics import median
from typing import Any

_SHADES = 16


@dataclass(frozen=True)
class Picture:
    rows: int
    columns: int
    paths: dict[float, str]  # by opacity, from SVG's path language
    legend: list[tuple[float, float]]  # opacity and share
    names: list[str]  # of the columns, or empty


def draw(gaps: dict[str, Any] | None) -> Picture | None:
    shares = [[share or 0.0 for share in line] for line in (gaps or {}).get("shares") or []]
    if not gaps or not shares or not shares[0]:
        return None
    most = max(map(max, shares)) or 1.0
    # Most cells of a set of ratings would be blank on a linear scale.
    power = 3 if median(share for line in shares for share in line) < most / 8 else 1
    runs = defaultdict(list)
    for down, line in enumerate(shares):
        across = 0
        for shade, cells in groupby(round(_SHADES * (share / most) ** (1 / power)) for share in line):
            length = len(list(cells))
            runs[shade / _SHADES].append(f"M{across} {down}h{length}v1h-{length}z")
            across += length
    names = gaps.get("columns") or []
    return Picture(
        len(shares),
        len(shares[0]),
        {opacity: "".join(pieces) for opacity, pieces in sorted(runs.items()) if opacity},
        [(step / 4, most * (step / 4) ** power) for step in range(5)],
        names if len(names) == len(shares[0]) else [],
    )
