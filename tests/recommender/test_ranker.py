"""The ranker against plain linear algebra, on simulated events."""

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.model_selection.entries import later_events
from pvdask.parallel import tasks
from pvdask.recommender import item_weights
from pvdask.recommender.events import Events, Feedback
from pvdask.recommender.item_weights import ItemSums
from pvdask.recommender.list_scores import ListScores
from pvdask.recommender.ranker import RankerParams
from tests.rigs.tastes import niches

DENSE = niches(1500).pivot(index="user", columns="item", values="rating").to_numpy()
BLOCK, SEEN, LIKED = Block.from_dense(DENSE), ~np.isnan(DENSE), DENSE >= 4
WEIGHTS = SEEN.sum(axis=1) ** -0.5 / np.average(SEEN.sum(axis=1) ** -0.5, weights=SEEN.sum(axis=1))


def fitted(head=100, is_implicit=False, **params):
    events = Events(Table.of_block(BLOCK), ())
    sums = ItemSums.of(events, Feedback.of(events.table, is_implicit), head)
    return tasks.gather([sums.solve(RankerParams(**params))])[0]


def every_score(ranker):
    return ranker.pair_scores(BLOCK, None, *np.indices(DENSE.shape).reshape(2, -1))[0].reshape(DENSE.shape)


@pytest.mark.parametrize("is_implicit", [False, True])
def test_each_item_has_its_own_ridge_on_the_others(is_implicit, monkeypatch):
    monkeypatch.setattr(item_weights, "_ENTRIES_A_TASK", 5000)
    monkeypatch.setattr(item_weights, "_COLUMNS_AT_ONCE", 7)
    scores = every_score(fitted(is_implicit=is_implicit, alpha=20, dropout=0.5, projection=0))
    channels = [SEEN] if is_implicit else [SEEN, LIKED - SEEN * LIKED.sum() / SEEN.sum()]
    for item in (0, 17, 59):
        others = np.arange(DENSE.shape[1]) != item
        X, y = np.hstack([own[:, others] for own in channels]), (SEEN if is_implicit else LIKED)[:, item]
        ridges = np.tile(20 + 0.5 * WEIGHTS @ SEEN[:, others], len(channels))
        expected = X @ np.linalg.solve(X.T * WEIGHTS @ X + np.diag(ridges), X.T * WEIGHTS @ y)
        np.testing.assert_allclose(scores[:, item], expected, atol=1e-4)


def test_the_tail_keeps_its_nearest_items_by_cosine(monkeypatch):
    for name, value in {"_PAIRS_A_BAND": 500, "_MOST_NEIGHBOURS": 5, "_ENTRIES_A_TASK": 5000}.items():
        monkeypatch.setattr(item_weights, name, value)
    ranker = fitted(head=20)
    cosines = LIKED.T * WEIGHTS @ LIKED / np.sqrt(np.outer(*[LIKED.sum(axis=0) + 5] * 2))
    np.fill_diagonal(cosines, 0)
    found, tail = ranker.neighbours.to_dense(0), ranker.places < 0
    np.testing.assert_allclose(np.sort(found[tail])[:, -5:], np.sort(cosines[tail])[:, -5:], rtol=1e-4)
    assert ranker.neighbours.row_counts[tail].max() <= 6
    np.testing.assert_array_equal(found[~tail], (found * tail[:, None]).T[~tail])


@pytest.mark.parametrize("head", [20, 100])
def test_lists_are_the_best_allowed_scores_and_reasons_are_liked_items(head):
    ranker, allowed = fitted(head, intensity=0.4, popularity=-0.3), np.arange(60) % 4 > 0
    lists = ranker.lists(BLOCK, None, BLOCK, 5, allowed)
    reasons = ranker.reasons(BLOCK, None, lists.rows, lists.items)
    expected = -np.sort(-np.where(allowed & ~SEEN, every_score(ranker), -np.inf))[:, :5]
    np.testing.assert_allclose(lists.scores.reshape(-1, 5), expected, atol=1e-5)
    assert (allowed & ~SEEN)[lists.rows, lists.items].all()
    assert LIKED[lists.rows[:, None], reasons][reasons >= 0].all()
    assert (reasons[:, 0] >= 0).mean() > 0.9


def test_ndcg_is_scikit_learns():
    ranker, held = fitted(), np.random.default_rng(0).random(DENSE.shape) < 0.3
    known, hidden = (Block.from_dense(np.where(own, DENSE, np.nan)) for own in (~held, held))
    events = Events(Table.of_block(known), ())
    scores = ListScores.of({"own": ranker.lists}, events, Table.of_block(hidden), ranker.feedback, 5)
    lists, ranks, relevant = ranker.lists(known, None, known, 5), np.zeros(DENSE.shape), held & LIKED
    ranks[lists.rows, lists.items], users = 6 - lists.ranks, relevant.any(axis=1)
    found = {metric: own["score"] for metric, own in scores.described("own").items()}
    assert found == pytest.approx(
        {
            "ndcg": ndcg_score(relevant[users], ranks[users], k=5),
            "recall": np.mean((relevant & (ranks > 0))[users].sum(axis=1) / relevant[users].sum(axis=1)),
            "coverage": ranks[users].any(axis=0).mean(),
        }
    )


def test_events_at_one_time_share_their_rank():
    block = Block.from_dense(np.array([[3, 9, 3, 1], [np.nan] * 4, [5, np.nan, np.nan, 9]]))
    assert later_events(block, block.values).tolist() == [1.5, 0, 1.5, 3, 1, 0]
