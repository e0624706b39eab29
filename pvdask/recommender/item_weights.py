"""The ranker's weights between items, from sums over blocks of users.

The head's ridges are the degree-1 KARMA model with its mask channel, solved in the primal. They all come from
one inverse, as in EASE (Steck, 2019), with each item's own inputs held at zero.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import scipy.sparse
from scipy.linalg.lapack import spotrf, spotri
from sklearn.utils.extmath import randomized_svd

from pvdask._loops.ranking import add_gram
from pvdask.data.block import Block
from pvdask.exceptions import RunError
from pvdask.model_selection.entries import later_events
from pvdask.parallel import tasks
from pvdask.recommender.events import Dates, Events, Feedback, days_of
from pvdask.recommender.ranker import Ranker, RankerParams
from pvdask.recommender.ratings import transpose, with_values

# In a catalogue of more items than this, one with fewer likes is too rare for the head.
_SMALL_CATALOGUE, _FEWEST_LIKES = 1024, 3
# Each task's Gram matrix is large, so it sums many blocks.
_ENTRIES_A_TASK = 12_000_000
_PAIRS_A_BAND = 2**23
_ALL_NEIGHBOURS, _FEWEST_NEIGHBOURS, _MOST_NEIGHBOURS = 4_000_000, 20, 100
# A cosine is shrunk as if both items had this many more likes, and lateness as if by this many more events.
_COSINE_PRIOR, _LATENESS_PRIOR = 5.0, 20.0
_LATEST_SHARE = 0.2
_COLUMNS_AT_ONCE = 512


@dataclass(frozen=True, eq=False)
class ItemSums:
    """All that a ranker needs of the events. The ranker itself lacks only its ridges."""

    ranker: Ranker
    # The upper triangle, with the head in order of popularity, so that a smaller head has a corner of it.
    gram: tasks.Handle

    @classmethod
    def of(cls, events: Events, feedback: Feedback, most_head: int) -> "ItemSums":
        table = events.table.persist()
        ranker, reach, unit = count_items(replace(events, table=table), feedback)
        is_large = len(ranker.by_popularity) > _SMALL_CATALOGUE
        size = min((ranker.likes >= _FEWEST_LIKES).sum() if is_large else len(ranker.counts), most_head)
        ranker = replace(ranker, head=ranker.by_popularity[: max(size, 1)])
        n_groups = min(-(-int(ranker.counts.sum()) // _ENTRIES_A_TASK), len(table.parts))
        groups = [table.handles()[start::n_groups] for start in range(n_groups)]
        neighbours = _neighbours(groups, ranker, reach, unit)
        shared = tasks.broadcast(ranker)
        grams = tasks.submit_each("sum-items", _gram, ((group, shared, unit) for group in groups))
        return cls(replace(ranker, neighbours=neighbours), tasks.submit_sum(grams))

    def solve(self, params: RankerParams) -> tasks.Handle:
        """The whole ranker, on a worker."""
        return tasks.submit("solve-items", solved, tasks.broadcast(self.ranker), self.gram, params)


def count_items(events: Events, feedback: Feedback) -> tuple[Ranker, np.ndarray, float]:
    """The most-popular ranker, how many likes each item's users have, and the mean of `_user_weights`."""
    table = events.table
    parts = table.submit("count-items", _counts, feedback, each=events.date_loaders)
    counts, likes, late, reach, weighted = tasks.gather([tasks.submit_reduce(parts, sum)])[0]
    share = late.sum() / max(likes.sum(), 1)
    lateness = (late / share + _LATENESS_PRIOR) / (likes + _LATENESS_PRIOR) if share else np.ones(len(late))
    ranker = Ranker.popular(feedback, table.n_rows, counts.astype(np.int64), likes.astype(np.int64), lateness)
    return ranker, reach, float(weighted.sum() / counts.sum())


def _counts(block: Block, dates: Dates, feedback: Feedback) -> np.ndarray:
    liked, rows, days = feedback.liked(block), block.entry_rows, days_of(block, dates)
    late = False if days is None else later_events(block, days) < _LATEST_SHARE * block.row_counts[rows]
    reach = np.bincount(rows, liked, block.n_rows)[rows]
    terms = None, liked, liked & late, liked * reach, _user_weights(block, 1)[rows]
    return np.array([np.bincount(block.indices, term, block.n_columns) for term in terms], float)


def _user_weights(block: Block, unit: float) -> np.ndarray:
    """A user's pairs grow with the square of their events, so the most active would drown out the rest."""
    return (np.maximum(block.row_counts, 1) ** -0.5 / unit).astype(np.float32)


def _gram(blocks: list[Block], ranker: Ranker, unit: float) -> np.ndarray:
    size = len(ranker.head) * (1 if ranker.feedback.is_implicit else 2)
    gram = np.zeros((size, size), np.float32)
    for block in blocks:
        inputs = ranker.inputs(block)
        by_input = transpose(Block(block.indptr, inputs, block.values, size).keep(inputs >= 0))
        by_user = transpose(by_input)
        add_gram(*by_user.arrays[:2], *by_input.arrays[:2], _user_weights(block, unit), gram)
    return gram


def solved(ranker: Ranker, gram: np.ndarray, params: RankerParams) -> Ranker:
    """With ridges for its head, which may be the start of the one that `gram` was summed for."""
    size, width = len(ranker.head), 1 if ranker.feedback.is_implicit else 2
    matrix = gram[: size * width, : size * width].copy()
    left, right = _projection(matrix[width - 1 :: width, width - 1 :: width], params)
    item_inputs = np.arange(size * width).reshape(size, width)
    ridges = params.alpha + params.dropout * matrix.diagonal().reshape(size, width).sum(axis=1)
    penalty = np.ones((1, 1))
    if width == 2:  # It is the same on the mask's weight and on that of the centred "liked".
        share = ranker.likes.sum() / ranker.counts.sum()
        penalty = np.outer([1 - share, share], [1 - share, share]) + np.outer([-1, 1], [-1, 1])
    matrix[item_inputs[:, :, None], item_inputs[:, None, :]] += ridges[:, None, None] * penalty
    root, failed = spotrf(matrix.T, lower=True, overwrite_a=True)
    if failed:
        raise RunError("The items' ridges could not be solved.", "Rank by rating.", "Give --rank-by rating.")
    upper = spotri(root, lower=True, overwrite_c=True)[0].T
    weights, steps = np.empty((size * width, size), np.int16), np.empty(size, np.float32)
    for start in range(0, size, _COLUMNS_AT_ONCE):
        targets = slice(start, start + _COLUMNS_AT_ONCE)
        inputs, places = item_inputs[targets], np.arange(len(item_inputs[targets]))
        span = slice(inputs[0, 0], inputs[-1, -1] + 1)
        # These are rows of the symmetric inverse, with the diagonal counted twice.
        inverse = (upper[span] + upper[:, span].T).reshape(len(inputs), width, -1)
        inverse[places[:, None], np.arange(width), inputs] /= 2
        corners = np.take_along_axis(inverse, inputs[:, None, :], axis=2).astype(float)
        columns = -np.einsum("tw,twi->ti", np.linalg.inv(corners)[:, -1].astype(np.float32), inverse)
        columns[:, width - 1 :: width] += right[targets] @ left.T
        columns[places[:, None], inputs] = 0
        steps[targets] = np.maximum(np.abs(columns).max(axis=1), 1e-20) / np.iinfo(np.int16).max
        weights[:, targets] = np.rint(columns / steps[targets, None]).T
    return replace(ranker, weights=weights, steps=steps, params=params)


def _projection(upper: np.ndarray, params: RankerParams) -> tuple[np.ndarray, np.ndarray]:
    """Two factors of PureSVD's weights (Cremonesi et al., 2010), which link items that share few users."""
    # Popular items would otherwise take all the directions.
    scales = (upper.diagonal()[:, None] + _COSINE_PRIOR) ** 0.25
    gram = (upper + np.triu(upper, 1).T) / scales / scales.T
    vectors = randomized_svd(gram, min(int(params.rank), len(gram)), n_iter=5, random_state=0)[0]
    return vectors / scales, np.float32(params.projection) * vectors * scales


def _neighbours(groups: list[list[tasks.Handle]], ranker: Ranker, reach: np.ndarray, unit: float) -> Block:
    """A tail item's row has its nearest items, and a head item's has the tail items that chose it."""
    n_items, tail = len(reach), np.flatnonzero((ranker.places < 0) & (ranker.likes > 0))
    if not len(tail):
        return ranker.neighbours
    count = int(np.clip(_ALL_NEIGHBOURS // len(tail), _FEWEST_NEIGHBOURS, _MOST_NEIGHBOURS))
    scales = tasks.broadcast((ranker.likes + _COSINE_PRIOR).astype(np.float32) ** -0.5)
    likes = tasks.submit_each(
        "scale-likes", _likes, ((group, ranker.feedback, scales, unit) for group in groups)
    )
    pairs = np.cumsum(np.minimum(reach[tail], n_items)) // _PAIRS_A_BAND
    bands = np.split(tail, np.flatnonzero(np.diff(pairs)) + 1)
    found: list[Block] = []
    # A band's products are large until they are pruned, so only a few tasks for each thread start at once.
    at_once = max(4 * sum(worker.threads for worker in tasks.workers()) // len(groups), 2)
    for start in range(0, len(bands), at_once):
        nearest = []
        for band in bands[start : start + at_once]:
            products = tasks.submit_each(
                "pair-items", _products, ((group_likes, band) for group_likes in likes)
            )
            nearest.append(tasks.submit("find-neighbours", _nearest, tasks.submit_sum(products), band, count))
        found += tasks.gather(nearest)
    links = Block.stack(found)
    rows, back = tail[links.entry_rows].astype(np.int32), ranker.places[links.indices] >= 0
    ends = np.append(rows, links.indices[back]), np.append(links.indices, rows[back])
    values = np.append(links.values, links.values[back])
    return Block.from_scipy(scipy.sparse.csr_array((values, ends), (n_items, n_items)))


def _likes(blocks: list[Block], feedback: Feedback, scales: np.ndarray, unit: float) -> Block:
    """Scaled so that the products of its columns are their cosines."""
    roots = [np.sqrt(_user_weights(block, unit))[block.entry_rows] for block in blocks]
    return Block.stack(
        [
            with_values(block, root * scales[block.indices]).keep(feedback.liked(block))
            for block, root in zip(blocks, roots, strict=True)
        ]
    )


def _products(likes: Block, band: np.ndarray) -> scipy.sparse.csr_array:
    # With 32-bit offsets, SciPy need not widen the indices.
    arrays = likes.values, likes.indices, likes.indptr.astype(np.int32)
    matrix = scipy.sparse.csr_array(arrays, (likes.n_rows, likes.n_columns))
    return matrix[:, band].T.tocsr() @ matrix


def _nearest(cosines: scipy.sparse.csr_array, band: np.ndarray, count: int) -> Block:
    kept = cosines.indices != np.repeat(band, np.diff(cosines.indptr))
    for start, stop in pairwise(cosines.indptr.tolist()):
        if stop - start > count + 1:
            kept[start + np.argpartition(cosines.data[start:stop], -count - 1)[: -count - 1]] = False
    rows = Block(cosines.indptr.astype(np.int64), cosines.indices, cosines.data, cosines.shape[1])
    return Block.from_scipy(rows.keep(kept).to_scipy())
