"""Weights, groups and time in averaged SGD."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from pvdask import AveragedSGDRegressor
from tests.tables import low_rank, rmse

X, y = low_rank(1500, noise=0.5)
COUNTS = np.random.default_rng(0).integers(0, 4, len(y)) + 3 * (y > 1)


def test_weighted_complete_rows_give_weighted_ridge():
    rows, weights = np.nan_to_num(X), np.random.default_rng(0).lognormal(0, 2, len(y)) / 1e6
    scaled = StandardScaler().fit(rows, sample_weight=weights).transform(rows)
    expected = Ridge(0.1 * weights.sum()).fit(scaled, y, weights).predict(scaled)
    model = AveragedSGDRegressor(alpha=0.1, tol=1e-12).fit(rows, y, weights)
    np.testing.assert_allclose(model.predict(rows), expected, atol=1e-4)


@pytest.mark.parametrize("gradient", ["observed", "debiased"])
def test_a_weight_is_a_number_of_repeats(gradient, monkeypatch):
    monkeypatch.setattr("pvdask.base.merge_copies", lambda data: data)
    rows, model = X * np.geomspace(1, 1000, 12), AveragedSGDRegressor(gradient, alpha=0.3, tol=1e-12)
    weighted = clone(model).fit(rows, y, COUNTS)
    model.fit(rows.repeat(COUNTS, axis=0), y.repeat(COUNTS))
    np.testing.assert_allclose(weighted.predict(rows), model.predict(rows), atol=1e-4)
    np.testing.assert_allclose(weighted.column_importances_, model.column_importances_, atol=1e-5)


@pytest.mark.parametrize("gradient", ["observed", "debiased"])
def test_a_search_ignores_the_scale_of_the_weights(gradient):
    small, large = (AveragedSGDRegressor(gradient).fit(X, y, COUNTS * 2.0**power) for power in (-14, 12))
    np.testing.assert_allclose(small.predict(X), large.predict(X), atol=1e-9)


@pytest.mark.parametrize("given", ["groups", "time", "copies"])
def test_near_repeats_do_not_weaken_the_penalty(given):
    rng, patients = np.random.default_rng(0), np.arange(100).repeat(4)
    rows = rng.normal(size=(2100, 80))
    values = rows @ rng.normal(size=80) / 9 + rng.normal(size=2100)
    visits = rows[patients] + 0.001 * rng.normal(size=(400, 80))
    models = [
        AveragedSGDRegressor().fit(*own) for own in ((rows[:100], values[:100]), (visits, values[patients]))
    ]
    if given == "copies":
        models.append(AveragedSGDRegressor().fit(rows[patients], values[patients]))
    else:
        models.append(AveragedSGDRegressor().fit(visits, values[patients], **{given: patients}))
    one, blind, found = (rmse(model.predict(rows[100:]), values[100:]) for model in models)
    assert found < 1.05 * one
    assert blind > 1.2 * one
