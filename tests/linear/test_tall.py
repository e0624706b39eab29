"""SGD on a table of which the driver holds only a sample."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from pvdask import AveragedSGDRegressor
from pvdask.linear import sgd, streaming
from pvdask.model_selection import population
from tests.tables import rmse


def table(n_rows=6000):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 3)) @ rng.normal(size=(3, 8)) + rng.normal(size=(n_rows, 8))
    y = 5 + X @ rng.normal(size=8) + rng.normal(size=n_rows)
    X[rng.random(X.shape) < 0.3] = np.nan
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    # One block has no labelled row.
    return frame, frame.assign(y=np.where(frame.index // 1024 == 2, np.nan, y), w=rng.integers(0, 4, n_rows))


X, FRAME = table()


@pytest.fixture(params=["one pass", "epochs"])
def either_path(request, monkeypatch):
    if request.param == "epochs":
        monkeypatch.setattr(sgd, "_FEW_FEATURES", 0)


@pytest.mark.parametrize("gradient", ["observed", "debiased"])
def test_a_tall_table_gives_the_model_of_all_its_rows(monkeypatch, either_path, gradient):
    model = AveragedSGDRegressor(gradient, alpha=0.01, tol=1e-9)
    whole = clone(model).fit(FRAME, "y", sample_weight="w")
    monkeypatch.setattr(population, "MOST_ROWS", 600)
    model.fit(FRAME, "y", sample_weight="w")
    assert model.chosen_params_ == whole.chosen_params_
    np.testing.assert_allclose(model.coef_, whole.coef_, atol=1e-3)
    np.testing.assert_allclose(model.predict(X), whole.predict(X), atol=5e-3)


def test_an_alpha_from_the_sample_is_rescaled_to_all_rows(monkeypatch):
    whole = AveragedSGDRegressor().fit(FRAME, "y", sample_weight="w")
    monkeypatch.setattr(population, "MOST_ROWS", 600)
    model = AveragedSGDRegressor(warm_start=True).fit(FRAME, "y", sample_weight="w")
    cold = model.predict(X)
    assert rmse(cold, whole.predict(X)) < 0.02 * FRAME.y.std()
    np.testing.assert_allclose(model.fit(FRAME, "y", sample_weight="w").predict(X), cold, atol=1e-6)


def test_neither_memory_nor_workers_change_the_model(monkeypatch, shared_cluster):
    monkeypatch.setattr(population, "MOST_ROWS", 600)
    monkeypatch.setattr(sgd, "_FEW_FEATURES", 0)
    model = AveragedSGDRegressor(alpha=0.01)
    kept = clone(model).fit(FRAME, "y")
    monkeypatch.setattr(streaming, "MEMORY_SHARE", 0)
    with shared_cluster.get_client():
        model.fit(FRAME, "y")
    np.testing.assert_array_equal(model.coef_, kept.coef_)
