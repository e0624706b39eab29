"""The gate's rules, on scores that need no training."""

import numpy as np
import pytest

from pvdask.recommender.list_scores import ListScores
from pvdask.workflow.promotion import Verdict, objections


def record(score, measure="rmse"):
    """As the release wrote them, with no standard error."""
    return {"scores": {"y": {"measure": measure, "candidate": score, "current": None}}}


@pytest.mark.parametrize(
    ("measure", "score", "rivals", "recorded", "is_other_data", "objection"),
    [
        ("rmse", 1.1, {"current": 1.1}, [1.0, 1.05], False, None),
        ("rmse", 1.2, {"current": 1.15}, [1.0, 1.1, 1.15], False, "the 1 that v0 recorded"),
        ("auc", 0.7, {"current": 0.7}, [0.81], False, "the 0.81 that v0 recorded"),
        ("rmse", 10, {"current": 11}, [1.0], True, None),
        ("rmse", 1.0, {}, [1.0], False, None),
        ("rmse", 10, {}, [1.0], True, "v0 recorded"),
        ("rmse", 1.0, {}, [None], False, "cannot be compared"),
        ("rmse", None, {}, [1.0], False, "cannot be compared"),
    ],
)
def test_recorded_scores_judge_too(measure, score, rivals, recorded, is_other_data, objection):
    verdict = Verdict(measure, score, rivals, standard_error=0.01, rows=0 if score is None else 500)
    records = [(f"v{place}", record(own, measure)) for place, own in enumerate(recorded)]
    found = list(objections({"y": verdict}, records, records[-1][1], is_other_data))
    assert objection in found[0] if objection else found == []


@pytest.mark.parametrize("is_ranker", [True, False])
def test_a_ranker_must_not_lose_to_popularity(is_ranker):
    users = np.random.default_rng(0).uniform(size=(2, 2, 400)) * np.array([[0.5], [1]])
    scores = ListScores(
        ("candidate", "popular"), 10, 400, users.sum(axis=2), users @ users.mT, np.ones((2, 5))
    )
    found = list(objections({"lists": Verdict.of_lists("ndcg", scores, is_ranker)}, [], None, False))
    assert ["most popular" in own for own in found] == [True] * is_ranker
