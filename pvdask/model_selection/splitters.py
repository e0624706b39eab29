"""Which rows are held out. A hash of their ids decides, so they stay put as data grows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pvdask.data.labelled import Examples, LabelledTable, are_among, hash_ids
from pvdask.data.rows import Rows
from pvdask.model_selection.folds import N_FOLDS, held_out_in_time, periods, spares_enough, training_rows

_GATE_ONE_IN = 10
# Folds are added until this many groups have been held out.
_ENOUGH_GROUPS = 10
# A hash would spread fewer groups than this unevenly, so they are dealt out in turn.
_MANY_GROUPS = 50
_PROBED_ROWS = 2**17


@dataclass(frozen=True)
class RowSplitter:
    """Its methods give boolean arrays over the rows. A group's rows have one id, and so stay together."""

    seed: int

    def gate(self, data: Rows) -> np.ndarray:
        """The rows on which a registry's versions are compared. No seed moves them."""
        hashes = hash_ids(data.ids, "gate")
        gated = _is_gated(hashes)
        if data.groups is not None and not 0 < gated.mean() < 0.5:
            gated = hashes == hashes.min()
        if data.time is not None:
            latest = periods(data.time, _GATE_ONE_IN)[0]
            return latest if spares_enough(latest, data.groups, data.time) else latest & gated
        for members in _classes(data):
            if gated[members].all():
                gated &= ~np.isin(hashes, hashes[members])
        return gated

    def gate_rows(self, data: Rows, gated: np.ndarray) -> Rows:
        """The `gated` rows, and the like of them in the population. `without` keeps none of them."""
        # Only the sample's rows are kept apart from their copies.
        if data.population is None or data.own_ids is None or data.contents is not None or not gated.any():
            return data.take(gated)
        hashes = hash_ids(data.own_ids, "gate")
        if data.time is not None:
            named = None if data.groups is None else np.unique(hashes[gated])
            return data.take(gated, partial(_is_late, data.time[gated].min(), named))
        by_hash = np.array_equal(gated, _is_gated(hash_ids(data.ids, "gate")))
        learnt = hashes[~gated & _is_gated(hashes)]
        return data.take(gated, partial(_is_in_gate, np.unique(hashes[gated]), learnt, by_hash))

    def sample(self, data: Rows, count: int) -> np.ndarray:
        """About `count` rows, with some of every class."""
        keys = hash_ids(data.ids, f"sample {self.seed}")
        if data.groups is not None and np.bincount(data.groups).max() * _MANY_GROUPS > count:
            # Whole groups this large would leave the sample with too few of them.
            keys = np.random.default_rng(self.seed).permutation(len(data))
        order, sampled = np.argsort(keys, kind="stable"), np.zeros(len(data), bool)
        sampled[order[:count]] = True
        for members in _classes(data):
            sampled[order[members[order]][:N_FOLDS]] = True
        return sampled

    def fewer(self, data: Rows, count: int) -> Rows:
        """About `count` of all the rows."""
        if data.population and count > len(data):
            return replace(data, population=data.population.sample(count, self.seed))
        return data if count >= data.n_all_rows else data.take(self.sample(data, count))

    def splits(self, data: Rows, enough_rows: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each fold's training rows and held-out rows. Folds are added until enough have been held out."""
        numbers, splits, so_far = self._fold_numbers(data), [], np.zeros(len(data), bool)
        candidates = [numbers == number for number in range(N_FOLDS)]
        for held in candidates if data.time is None else held_out_in_time(numbers, data.groups, data.time):
            training = self.training(data, held)
            # A later period is not like an earlier one, however many rows that has.
            is_new_period = (
                data.time is not None
                and so_far.any()
                and data.time[held].max(initial=-np.inf) < data.time[so_far].min()
            )
            if held.any() and training.any() and (is_new_period or not _is_enough(data, so_far, enough_rows)):
                splits.append((training, held))
                so_far = so_far | held
        return splits

    def training(self, data: Rows, held: np.ndarray) -> np.ndarray:
        return training_rows(held, data.groups, data.time)

    def without(self, data: Rows, held: np.ndarray, is_gate: bool = False) -> Rows:
        """The `training` rows, and the like of them in the population."""
        training = self.training(data, held)
        if data.population is None or data.own_ids is None:
            return data.take(training)
        keeps = self._keeps(data, held, is_gate)
        # A held-out id may stand for one row of the population, or for many, so they are counted.
        n_kept, n_probed = data.population.sample(_PROBED_ROWS, self.seed + 1).reduce(
            "count-rows", _count, keeps
        )
        population = data.population.where(keeps, max(n_kept, 1) / max(n_probed, 1))
        return replace(data.take(training), population=population)

    def left_out(self, data: Rows, held: np.ndarray) -> LabelledTable:
        """All the rows that `without` leaves out. With groups they are many more than the held-out ones."""
        keeps = self._keeps(data, held, False) if data.population and data.own_ids is not None else None
        return data.take(~self.training(data, held), keeps and partial(_is_not, keeps)).all_rows

    def _keeps(self, data: Rows, held: np.ndarray, is_gate: bool) -> Callable[[Examples], np.ndarray]:
        assert data.own_ids is not None
        training = self.training(data, held)
        before = np.inf if data.time is None or not held.any() else data.time[held].min()
        by_hash = is_gate and np.array_equal(held, _is_gated(hash_ids(data.ids, "gate")))
        barred = ~training if data.time is None else ~training & (data.time < before) | held
        copied = None if data.contents is None else np.setdiff1d(data.contents[held], np.zeros(1, np.uint64))
        return partial(_is_kept, np.unique(hash_ids(data.own_ids[barred], "gate")), copied, before, by_hash)

    def _fold_numbers(self, data: Rows) -> np.ndarray:
        hashes = hash_ids(data.ids, f"folds {self.seed}")
        numbers = (hashes % N_FOLDS).astype(int)
        distinct, units = np.unique(hashes, return_inverse=True)
        if data.groups is not None and len(distinct) < _MANY_GROUPS:
            numbers = units % N_FOLDS
        for members in _classes(data) if data.time is None else ():
            if np.ptp(numbers[members]) == 0:  # One fold would be trained without this class.
                carriers = np.unique(units[members])
                rows = np.isin(units, carriers)
                if len(carriers) > 1:
                    numbers[rows] = (numbers[rows] + np.searchsorted(carriers, units[rows])) % N_FOLDS
                elif rows.sum() * 2 * N_FOLDS <= (numbers >= 0).sum():
                    numbers[rows] = -1  # It cannot be both learnt and tested, so it is learnt.
        return numbers


def _is_gated(hashes: np.ndarray) -> np.ndarray:
    return hashes % _GATE_ONE_IN == 0


def _is_kept(
    barred: np.ndarray, copied: np.ndarray | None, before: float, by_hash: bool, examples: Examples
) -> np.ndarray:
    hashes = hash_ids(examples.ids, "gate")
    kept = ~are_among(hashes, barred) & ~(_is_gated(hashes) & by_hash)
    if copied is not None and examples.contents is not None:
        kept &= ~are_among(examples.contents, copied)
    return kept if examples.time is None else kept & (examples.time < before)


def _is_not(keeps: Callable[[Examples], np.ndarray], examples: Examples) -> np.ndarray:
    return ~keeps(examples)


def _is_in_gate(named: np.ndarray, learnt: np.ndarray, by_hash: bool, examples: Examples) -> np.ndarray:
    hashes = hash_ids(examples.ids, "gate")
    return (are_among(hashes, named) | (_is_gated(hashes) & by_hash)) & ~are_among(hashes, learnt)


def _is_late(start: float, named: np.ndarray | None, examples: Examples) -> np.ndarray:
    is_late = np.asarray(examples.time) >= start
    return is_late if named is None else is_late & are_among(hash_ids(examples.ids, "gate"), named)


def _count(examples: Examples, keeps: Callable[[Examples], np.ndarray]) -> tuple[int, int]:
    return int(keeps(examples).sum()), len(examples)


def _classes(data: Rows) -> Iterator[np.ndarray]:
    """The rows of each class that occurs."""
    return (data.y == code for code in (np.unique(data.y) if data.n_classes else ()))


def _is_enough(data: Rows, held: np.ndarray, enough_rows: int) -> bool:
    if held.sum() < enough_rows:
        return False
    if data.groups is not None and len(np.unique(data.groups[held])) < _ENOUGH_GROUPS:
        return False
    return all(held[members].any() or members.sum() < N_FOLDS for members in _classes(data))
