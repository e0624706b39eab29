"""Metrics against scikit-learn's, and their intervals against the bootstrap."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn import metrics as sk

from pvdask.formatting import GREATER_IS_BETTER, MEASURES
from pvdask.model_selection.curves import describe_class
from pvdask.model_selection.metrics import AUC, ERROR, METRICS, Scorer


def problem(n_outputs, n_rows=400, seed=0):
    rng = np.random.default_rng(seed)
    # Rounding makes ties.
    signal = rng.normal(size=(n_rows, n_outputs)).round(1) - np.arange(n_outputs) / 2
    weights = rng.uniform(0.1, 3, n_rows)
    if n_outputs == 1:
        return signal, signal + rng.normal(0, 0.7, signal.shape), weights
    labels = (signal + rng.gumbel(size=signal.shape)).argmax(axis=1)
    return softmax(signal, axis=1), np.eye(n_outputs)[labels], weights


def expected_scores(outputs, truth, weights):
    given = {"sample_weight": weights}
    if truth.shape[1] == 1:
        functions = {"rmse": sk.root_mean_squared_error, "mae": sk.mean_absolute_error, "r2": sk.r2_score}
        return {name: function(truth, outputs, **given) for name, function in functions.items()}
    labels, decided = truth.argmax(axis=1), outputs.argmax(axis=1)
    ranked = (labels, outputs[:, 1]) if truth.shape[1] == 2 else (truth, outputs)
    return {
        "log_loss": sk.log_loss(labels, outputs, **given),
        "brier": sk.brier_score_loss(labels, ranked[1], **given),
        "auc": sk.roc_auc_score(*ranked, **given),
        "average_precision": sk.average_precision_score(*ranked, **given),
        "error": 1 - sk.accuracy_score(labels, decided, **given),
        "balanced_error": 1 - sk.balanced_accuracy_score(labels, decided, **given),
    }


@pytest.mark.parametrize("n_outputs", [1, 2, 4])
def test_weighted_scores_are_scikit_learns(n_outputs):
    outputs, truth, weights = problem(n_outputs)
    scorer = Scorer(truth, weights)
    found = {metric.name: scorer.score(metric, outputs) for metric in scorer.metrics}
    assert found == pytest.approx(expected_scores(outputs, truth, weights))


@pytest.mark.parametrize("n_outputs", [1, 2, 3])
def test_intervals_are_as_wide_as_the_bootstraps(n_outputs):
    outputs, truth, weights = problem(n_outputs)
    scorer, rng = Scorer(truth, weights), np.random.default_rng(1)
    resamples = [Scorer(truth, weights * rng.exponential(size=len(truth))) for _ in range(400)]
    for metric in scorer.metrics:
        found = scorer.with_interval(metric, outputs)
        spread = np.std([own.score(metric, outputs) for own in resamples])
        assert found["low"] < found["score"] < found["high"]
        assert found["high"] - found["low"] == pytest.approx(3.92 * spread, rel=0.12), metric.name


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_rows_repeated_within_a_group_do_not_narrow_an_interval(n_outputs):
    outputs, truth, weights = problem(n_outputs)
    rows = np.repeat(np.arange(len(truth)), 4)
    once, often = Scorer(truth, weights), Scorer(truth[rows], weights[rows], rows)
    for metric in once.metrics:
        expected = once.with_interval(metric, outputs)
        assert often.with_interval(metric, outputs[rows]) == pytest.approx(expected, abs=1e-3)


def test_the_error_rate_has_wilsons_interval_and_a_perfect_ranking_is_not_certain():
    outputs, truth, _ = problem(2)
    scorer = Scorer.unweighted(truth)
    found = scorer.with_interval(ERROR, outputs)
    expected = binomtest(round(400 * found["score"]), 400).proportion_ci(method="wilson")
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected), abs=1e-5)
    assert 0.9 < scorer.with_interval(AUC, truth)["low"] < 0.99
    assert np.isnan(scorer.take(truth[:, 0] == 1).score(AUC, outputs[truth[:, 0] == 1]))


@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
def test_only_what_is_worse_beyond_chance_is_clearly_worse(metric):
    outputs, truth, weights = problem(2 if metric.for_classes else 1)
    scorer, slightly = Scorer(truth, weights), np.vstack([outputs[2::-1], outputs[3:]])
    assert scorer.clearly_worse(metric, outputs[::-1], outputs, 2, 1e-3)
    assert not scorer.clearly_worse(metric, outputs, outputs[::-1], 2, 1e-3)
    assert not scorer.clearly_worse(metric, slightly, outputs, 2, 1e-3)
    assert metric.name in MEASURES
    assert metric.greater_is_better == (metric.name in GREATER_IS_BETTER)


def test_what_a_threshold_catches_and_costs():
    outputs, truth, weights = problem(2)
    curve = describe_class(outputs[:, 1], truth[:, 1], weights, 0.33)
    assert 0.33 in [line["threshold"] for line in curve["thresholds"]]
    for line in curve["thresholds"]:
        flagged = outputs[:, 1] >= line["threshold"]
        shares = sk.confusion_matrix(truth[:, 1], flagged, sample_weight=weights, normalize="all")
        assert (line["false_alarms"], line["missed"]) == pytest.approx((shares[0, 1], shares[1, 0]))
        assert line["recall"] == pytest.approx(sk.recall_score(truth[:, 1], flagged, sample_weight=weights))
    area = np.trapezoid([0, *curve["recall"]], [0, *curve["false_positive_rate"]])
    assert area == pytest.approx(Scorer(truth, weights).score(AUC, outputs), abs=0.005)
    np.testing.assert_allclose(curve["calibration"]["observed"], curve["calibration"]["predicted"], atol=0.25)
