"""Who multiplies by which part of the kernel.

A strip is one tile of rows against the half of all tiles that follows it in a circle, so strips cost
the same and cover each pair once.
"""

import heapq
import statistics
from dataclasses import dataclass, field

# Of computing a tile, roughly. An error here shows in a seat's pace, which makes up for it.
_READING_COST = 0.1


@dataclass
class Seat:
    """A worker's thread, with the strips that stay there because it keeps `n_kept` of their tiles."""

    address: str
    strips: list[int]
    n_kept: int
    # Seconds for one tile, in each pass so far.
    paces: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, address: str, offered: range, room: int, n_tiles: int) -> "Seat":
        """It takes one strip even with no room, so that its pace is always measured."""
        seat = cls(address, [], 0)
        for strip in offered:
            seat.strips.append(strip)
            seat.n_kept = min(room, seat.n_kept + len(partners(strip, n_tiles)))
            if seat.n_kept == room:
                break
        return seat

    @property
    def pace(self) -> float:
        return statistics.median_low(self.paces[-3:] or [1.0])

    def load(self, strips: list[int], n_tiles: int) -> float:
        """In computed tiles. `strips` include its own."""
        return sum(len(partners(strip, n_tiles)) for strip in strips) - (1 - _READING_COST) * self.n_kept


def partners(strip: int, n_tiles: int) -> list[int]:
    # With an even count, opposite tiles would meet twice.
    reach = n_tiles // 2 - (n_tiles % 2 == 0 and strip >= n_tiles // 2)
    return [(strip + step) % n_tiles for step in range(reach + 1)]


def deal(seats: list[Seat], n_tiles: int) -> list[list[int]]:
    """Each seat's strips for one pass. Those that no seat keeps go where they will be done soonest."""
    hands, length = [list(seat.strips) for seat in seats], n_tiles / 2
    ends = [((seat.load(seat.strips, n_tiles) + length) * seat.pace, n) for n, seat in enumerate(seats)]
    heapq.heapify(ends)
    for strip in sorted(set(range(n_tiles)).difference(*hands)):
        end, number = ends[0]
        hands[number].append(strip)
        heapq.heapreplace(ends, (end + length * seats[number].pace, number))
    return hands
