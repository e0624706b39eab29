"""The biases, the kernel ridges, BPMF and their blend, applied to any users from their ratings alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.io.serialization import saved_as
from pvdask.parallel import tasks
from pvdask.recommender.bpmf import BPMF
from pvdask.recommender.ratings import FEW_USERS, Scale, less_item_biases, user_biases
from pvdask.recommender.ridges import Pool, Ridges, batches

CONSTANT, BIASES, KARMA, FACTORS, BLEND = "constant", "biases", "karma-ridge", "factors", "blend"
UNDATED = "without-dates"
UNKNOWN = -1

# One task holds at most this many cells of users × items, or of users × pool.
_CELLS_AT_ONCE = 2**24
# What `_pair_terms` finds for a pair.
_TERMS = 5


@saved_as("items-predictor")
@dataclass(frozen=True, eq=False)
class Predictor:
    """A score is the biases plus each model's weighted departure from them, in standard units."""

    scale: Scale
    item_counts: np.ndarray
    item_biases: np.ndarray
    pool: Pool
    ridges: Ridges
    factors: BPMF | None
    weights: dict[str, float]

    @property
    def chosen(self) -> str:
        return BLEND if self.factors else KARMA

    @property
    def rows_at_once(self) -> int:
        return int(np.clip(_CELLS_AT_ONCE // max(len(self.item_counts), self.pool.users.n_rows), 1, 4096))

    def prepare(self, block: Block) -> Block:
        """Standardise the ratings, and drop those of items that had none in training."""
        learnt = self.learnt(block.indices) != UNKNOWN
        block = replace(block if learnt.all() else block.keep(learnt), n_columns=len(self.item_counts))
        return self.scale.standardise(block)

    def pair_scores(self, table: Table, rows: np.ndarray, items: np.ndarray) -> "Scores":
        """Score pairs of a row and an item, either of which may be UNKNOWN."""
        items = self.learnt(items)
        return self._scores(map_pairs(table, rows, items, _pair_terms, self, _TERMS), items)

    def block_scores(self, block: Block, rows: np.ndarray, items: np.ndarray) -> "Scores":
        """`pair_scores` inside a task. The rows ascend, and none is UNKNOWN."""
        items = self.learnt(items)
        return self._scores(_in_runs(block, (rows, items), self, _pair_terms, _TERMS), items)

    def ratings(self, block: Block, rows: np.ndarray, items: np.ndarray) -> np.ndarray:
        """The blend alone, which may not need the kernel."""
        items, function = self.learnt(items), partial(_pair_terms, with_kernel=bool(self.weights[KARMA]))
        scores = self._scores(_in_runs(block, (rows, items), self, function, _TERMS), items)
        return self.scale.restore(scores.blended(self.weights))

    def learnt(self, items: np.ndarray) -> np.ndarray:
        """UNKNOWN for an item that had no ratings, such as one that was added later."""
        is_held = (items != UNKNOWN) & (items < len(self.item_counts))
        return np.where(is_held & (self.item_counts[items * is_held] > 0), items, UNKNOWN)

    def _scores(self, terms: np.ndarray, items: np.ndarray) -> "Scores":
        user, karma, factors, informed, observed = terms
        biases = user + np.where(items == UNKNOWN, 0, self.item_biases[items])
        departures = {KARMA: karma} | ({FACTORS: (factors - biases) * informed} if self.factors else {})
        return Scores(biases, departures, informed == 0, observed.astype(np.int64))

    def all_scores(self, block: Block) -> np.ndarray:
        """Rows × items, for at most `rows_at_once` prepared rows."""
        users, items = (
            user_biases(block, self.item_biases).astype(np.float32),
            self.item_biases.astype(np.float32),
        )
        if self.factors:
            scores = self.factors.all_scores(block)
            scores -= users[:, None]
            scores -= items
            scores *= self.weights[FACTORS]
        else:
            scores = np.zeros((block.n_rows, len(items)), np.float32)
        if self.weights[KARMA]:
            departures = self.ridges.all_scores(self.kernel_entries(block))
            departures *= self.weights[KARMA]
            scores += departures
        scores[block.row_counts == 0], scores[:, self.item_counts == 0] = 0, 0
        scores += users[:, None]
        scores += items
        return scores

    def kernel_entries(self, block: Block) -> np.ndarray:
        compared = self.pool.compare(less_item_biases(block, self.item_biases))
        return self.pool.entries(self.ridges.kernel, compared)


@dataclass(frozen=True, eq=False)
class Scores:
    """The scores of some pairs, in standard units. `fallback` marks those that have only the biases."""

    biases: np.ndarray
    departures: dict[str, np.ndarray]
    fallback: np.ndarray
    # How many ratings of the pair's user the models saw.
    observed: np.ndarray

    def blended(self, weights: dict[str, float]) -> np.ndarray:
        return self.biases + sum(weights[name] * departure for name, departure in self.departures.items())

    def predictions(self, predictor: Predictor, shifts: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Every model's predictions, on the ratings' scale. The dates' `shifts` go into the chosen one's."""
        scores = {CONSTANT: np.zeros(len(self.biases)), BIASES: self.biases}
        scores |= {name: self.biases + departure for name, departure in self.departures.items()}
        scores[predictor.chosen] = self.blended(predictor.weights)
        if shifts is not None:
            scores |= {UNDATED: scores[predictor.chosen], predictor.chosen: scores[predictor.chosen] + shifts}
        return {name: predictor.scale.restore(score) for name, score in scores.items()}


def map_pairs(
    table: Table,
    rows: np.ndarray,
    items: np.ndarray,
    function: Callable[..., np.ndarray],
    shared: object,
    n_outputs: int,
) -> np.ndarray:
    """Outputs × pairs, from function(block, rows, items, shared). An UNKNOWN row gets zeros."""
    places = pairs_by_block(table, rows)[1]
    each = [(rows[pairs] - table.offsets[number], items[pairs]) for number, pairs in places.items()]
    parts = Table(tuple(table.parts[number] for number in places), table.columns)
    in_runs = partial(_in_runs, function=function, n_outputs=n_outputs)
    found = parts.map("predict-pairs", in_runs, tasks.broadcast(shared), each=each)
    results = np.zeros((n_outputs, len(rows)))
    for asked, block_results in zip(places.values(), found, strict=True):
        results[:, asked] = block_results
    return results


def pairs_by_block(table: Table, rows: np.ndarray) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """The pairs whose row is UNKNOWN, and those of each block that has any, in the order of their rows."""
    order = np.argsort(rows, kind="stable")
    unknown, *places = np.split(order, np.searchsorted(rows[order], table.offsets))[:-1]
    return unknown, {number: block_pairs for number, block_pairs in enumerate(places) if len(block_pairs)}


def _in_runs(
    block: Block,
    pairs: tuple[np.ndarray, np.ndarray],
    shared: object,
    function: Callable[..., np.ndarray],
    n_outputs: int,
) -> np.ndarray:
    if block.n_rows <= FEW_USERS:
        return function(block, *pairs, shared).astype(float)
    users, rows = np.unique(pairs[0], return_inverse=True)
    results = np.empty((n_outputs, len(rows)))
    for run in batches(len(users), 2048):
        span = slice(*np.searchsorted(rows, [run[0], run[-1] + 1]))
        results[:, span] = function(block.take(users[run]), rows[span] - run[0], pairs[1][span], shared)
    return results


def _pair_terms(
    block: Block, rows: np.ndarray, items: np.ndarray, predictor: Predictor, with_kernel: bool = True
) -> np.ndarray:
    terms = np.zeros((_TERMS, len(rows)), np.float32)
    terms[4], block = block.row_counts[rows], predictor.prepare(block)
    terms[0] = user_biases(block, predictor.item_biases)[rows]
    terms[3] = informed = (items != UNKNOWN) & (block.row_counts[rows] > 0)
    rows, items = rows[informed], items[informed]
    if with_kernel:
        terms[1, informed] = predictor.ridges.pair_scores(predictor.kernel_entries(block), rows, items)
    if predictor.factors:
        terms[2, informed] = predictor.factors.pair_scores(block, rows, items)
    return terms
