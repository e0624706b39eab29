import json
import os
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import LinearRegression
from sklearn.utils.estimator_checks import check_estimator

from pvdask import BudgetedRegressor, InputError, PvdaskWarning, load_model
from pvdask.io.location import Location
from pvdask.io.readers.idx import read_mnist

METHODS = [{"method": name} for name in ("adaptive", "aer", "aerr", "aelr", "baseline")]
METHODS += [{"method": name, "two_phase": True} for name in ("aerr", "aelr")]
each_method = pytest.mark.parametrize("settings", METHODS, ids=lambda s: "-".join(map(str, s.values())))


def simulated(n_rows, n_columns=12, seed=0):
    """Neighbours are correlated, units differ, and three columns matter."""
    generator = np.random.default_rng(seed)
    X = generator.normal(size=(n_rows, n_columns + 1))
    X = X[:, 1:] + 0.5 * X[:, :-1]
    y = 50 + X[:, [1, 4, 9]] @ [2.0, -1.5, 1.0] + 0.5 * generator.normal(size=n_rows)
    return 100 + X * 10.0 ** (np.arange(n_columns) % 5 - 2), y


class Source:
    def __init__(self, X):
        self.X, self.shape, self.reads = X, X.shape, np.zeros(X.shape, int)
        self.lock, self.process = threading.Lock(), os.getpid()  # A lock cannot be pickled.

    def read(self, rows, columns):
        assert os.getpid() == self.process
        np.add.at(self.reads, (rows, columns), 1)
        return self.X[rows, columns]


@pytest.mark.filterwarnings("ignore")
def test_the_scikit_learn_contract():
    check_estimator(BudgetedRegressor())


@each_method
@pytest.mark.parametrize("budget", [2, 5])
def test_the_model_follows_from_the_entries_that_it_reports(settings, budget):
    X, y = simulated(600)
    source = Source(X)
    model = BudgetedRegressor(budget, **settings).fit(source, y)
    assert source.reads.max() == 1
    assert model.reads_.max() == budget
    assert np.array_equal(model.reads_, source.reads.sum(axis=1))
    assert np.array_equal(model.column_reads_, source.reads.sum(axis=0))
    from_array = BudgetedRegressor(budget, **settings).fit(np.where(source.reads, X, 1e6), y)
    assert np.array_equal(from_array.coef_, model.coef_)
    assert from_array.intercept_ == model.intercept_
    assert json.loads(json.dumps(model.chosen_params_))["budget"] == budget


@each_method
def test_every_method_learns_from_rows_sorted_by_their_target(settings):
    X, y = simulated(20_000)
    model = BudgetedRegressor(**settings).fit(X[np.argsort(y)], np.sort(y))
    assert model.score(*simulated(2000, seed=1)) > (0.96 if settings["method"] == "adaptive" else 0.6)


@each_method
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_tables_with_nothing_to_learn(settings):
    for X, y in (
        (np.ones((40, 3)), np.arange(40.0)),
        (np.eye(40)[:, :1], np.ones(40)),
        (np.ones((1, 9)), [2.0]),
    ):
        assert BudgetedRegressor(**settings).fit(X, y).predict(X) == pytest.approx(
            np.full(len(y), np.mean(y))
        )


def test_the_default_finds_the_few_useful_columns_among_many():
    X, y = simulated(9000, 200)
    adaptive, aer = (BudgetedRegressor(method=name).fit(X[:8000], y[:8000]) for name in ("adaptive", "aer"))
    assert adaptive.score(X[8000:], y[8000:]) > max(0.85, aer.score(X[8000:], y[8000:]) + 0.3)
    assert set(np.argsort(adaptive.column_importances_)[-3:]) == {1, 4, 9}
    assert adaptive.column_reads_[[1, 4, 9]].min() > 10 * np.median(adaptive.column_reads_)
    assert adaptive.predict(X) == pytest.approx(X @ adaptive.coef_ + adaptive.intercept_)


def test_a_budget_for_every_column_gives_least_squares():
    X, y = simulated(3000)
    model = BudgetedRegressor(100).fit(X, y)
    assert model.predict(X) == pytest.approx(LinearRegression().fit(X, y).predict(X), abs=0.05)
    assert np.all(model.reads_ == 12)


def test_gaps_are_never_read_and_the_fit_nears_that_on_all_entries():
    X, y = simulated(30_000)
    generator = np.random.default_rng(1)
    seen = generator.random(X.shape) < generator.uniform(0, 1, (len(X), 1))
    model = BudgetedRegressor(3).fit(scipy.sparse.csr_array((X[seen], np.nonzero(seen)), X.shape), y)
    assert np.array_equal(model.reads_, np.minimum(seen.sum(axis=1), 3))
    filled = np.where(seen, X - 100, 0)
    assert (
        model.score(np.where(seen, X, np.nan), y) > LinearRegression().fit(filled, y).score(filled, y) - 0.02
    )


def test_categories_count_as_one_entry_and_crowded_ones_are_left_out(tmp_path):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"kind": generator.choice(list("abc"), 2000), "size": generator.normal(size=2000)})
    frame = frame.assign(name=frame.index.map(str), y=frame["size"] + 2 * (frame["kind"] == "b"))
    with pytest.warns(PvdaskWarning, match="'name' has over 200 categories"):
        model = BudgetedRegressor(3).fit(frame, "y")
    assert model.reads_.max() == 2
    assert model.column_reads_[2] == 0
    model.save(tmp_path / "model")
    assert load_model(tmp_path / "model").score(frame, frame["y"]) == model.score(frame, frame["y"]) > 0.95


def test_predictions_for_two_classes_stay_between_them():
    X, y = simulated(2000)
    predictions = BudgetedRegressor().fit(X, y > 50).predict(X)
    assert (predictions.min(), predictions.max()) == (0, 1)


@pytest.mark.parametrize(
    "setting", [{"budget": 1}, {"budget": 2.5}, {"budget": None}, {"method": "all"}, {"two_phase": True}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        BudgetedRegressor(**setting).fit(*simulated(20))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda values: values * np.nan, "NaN or infinity for row"),
        (lambda values: values[:, None], r"returned the shape \(\d+, 1\)"),
        (lambda values: ["dark"] * len(values), "must return numbers"),
    ],
)
def test_a_faulty_source_is_named(spoil, message):
    X, y = simulated(50)
    source = Source(X)
    source.read = lambda rows, columns: spoil(X[rows, columns])
    with pytest.raises(InputError, match=message):
        BudgetedRegressor().fit(source, y)


@pytest.mark.parametrize("method", ["adaptive", "aer"])
def test_workers_change_nothing(shared_cluster, method):
    X, y = simulated(9000)
    alone, source = BudgetedRegressor(method=method).fit(X, y), Source(X)
    with shared_cluster.get_client():
        model = BudgetedRegressor(method=method).fit(X if method == "adaptive" else source, y)
    assert model.coef_ == pytest.approx(alone.coef_, rel=1e-9)
    assert np.array_equal(model.reads_, alone.reads_)
    assert source.reads.max() <= 1


def test_four_pixels_tell_three_from_five(real_data):
    images, labels, test_images, test_labels = read_mnist(Location.of(real_data / "mnist"))
    training, test = np.isin(labels, (3, 5)), np.isin(test_labels, (3, 5))
    model = BudgetedRegressor().fit(images[training].reshape(-1, 784), np.where(labels[training] == 3, -1, 1))
    linear = test_images[test].reshape(-1, 784) @ model.coef_ + model.intercept_
    assert np.mean((linear - np.where(test_labels[test] == 3, -1, 1)) ** 2) < 0.42
