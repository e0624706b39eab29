import numpy as np
import pytest

from pvdask.solvers.karma.strips import Seat, deal, partners


def seats_with(rooms, n_tiles):
    return [Seat.of("", range(n, n_tiles, len(rooms)), room, n_tiles) for n, room in enumerate(rooms)]


@pytest.mark.parametrize("seed", range(20))
def test_every_pair_of_tiles_is_dealt_once(seed):
    rng = np.random.default_rng(seed)
    n_tiles = int(rng.integers(1, 30))
    seats = seats_with(rng.choice([0, 3, 40, 1000], rng.integers(1, min(n_tiles, 5) + 1)), n_tiles)
    for seat in seats:
        seat.paces.append(rng.lognormal())
    hands = deal(seats, n_tiles)
    pairs = [sorted((strip, other)) for hand in hands for strip in hand for other in partners(strip, n_tiles)]
    assert sorted(pairs) == [[a, b] for a in range(n_tiles) for b in range(a, n_tiles)]
    assert all(set(seat.strips) <= set(hand) for seat, hand in zip(seats, hands, strict=True))


@pytest.mark.parametrize(("rooms", "paces"), [((0, 0), (1, 3)), ((2000, 0), (1, 1)), ((0, 900), (1, 2))])
def test_unequal_workers_finish_together(rooms, paces):
    seats = seats_with(rooms, 120)
    for seat, pace in zip(seats, paces, strict=True):
        seat.paces.append(pace)
    first, second = (s.load(hand, 120) * s.pace for s, hand in zip(seats, deal(seats, 120), strict=True))
    assert first == pytest.approx(second, rel=0.05)


def test_one_slow_pass_moves_nothing():
    seats = seats_with((0, 0), 40)
    seats[0].paces, seats[1].paces = [1, 1, 9], [1, 1, 1]
    assert [len(hand) for hand in deal(seats, 40)] == [20, 20]
