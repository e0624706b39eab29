import numpy as np
import pytest

from pvdask.karma.exact import WorkerSlot, assign_tiles, partners


def seats_with(rooms, n_tiles):
    return [WorkerSlot.of("", range(n, n_tiles, len(rooms)), room, n_tiles) for n, room in enumerate(rooms)]


@pytest.mark.parametrize("seed", range(20))
def test_every_pair_of_tiles_is_dealt_once(seed):
    rng = np.random.default_rng(seed)
    n_tiles = int(rng.integers(1, 30))
    slots = seats_with(rng.choice([0, 3, 40, 1000], rng.integers(1, min(n_tiles, 5) + 1)), n_tiles)
    for slot in slots:
        slot.paces.append(rng.lognormal())
    assignments = assign_tiles(slots, n_tiles)
    pairs = [
        sorted((strip, other))
        for assigned in assignments
        for strip in assigned
        for other in partners(strip, n_tiles)
    ]
    assert sorted(pairs) == [[a, b] for a in range(n_tiles) for b in range(a, n_tiles)]
    assert all(set(slot.strips) <= set(assigned) for slot, assigned in zip(slots, assignments, strict=True))


@pytest.mark.parametrize(("rooms", "paces"), [((0, 0), (1, 3)), ((2000, 0), (1, 1)), ((0, 900), (1, 2))])
def test_unequal_workers_finish_together(rooms, paces):
    slots = seats_with(rooms, 120)
    for slot, pace in zip(slots, paces, strict=True):
        slot.paces.append(pace)
    first, second = (
        s.load(assigned, 120) * s.pace for s, assigned in zip(slots, assign_tiles(slots, 120), strict=True)
    )
    assert first == pytest.approx(second, rel=0.05)


def test_one_slow_pass_moves_nothing():
    slots = seats_with((0, 0), 40)
    slots[0].paces, slots[1].paces = [1, 1, 9], [1, 1, 1]
    assert [len(assigned) for assigned in assign_tiles(slots, 40)] == [20, 20]
