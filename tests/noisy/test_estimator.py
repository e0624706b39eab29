import json
import math
import threading
import warnings

import dask.array
import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator

from pvdask import InputError, NoisyKernelRegressor, PvdaskWarning, estimate_function_of_mean, load_model


def truth(X):
    return np.sin(2 * X[:, 0]) + X[:, 0] * X[:, 1]


class Source:
    def __init__(self, n_rows, n_columns=2):
        self.generator, self.lock = np.random.default_rng(0), threading.Lock()  # A lock cannot be pickled.
        self.X = self.generator.uniform(-1, 1, (n_rows, n_columns))
        self.shape, self.y, self.drawn = self.X.shape, truth(self.X), np.zeros(n_rows, int)

    def sample(self, rows):
        self.drawn[rows] += 1
        return self.X[rows] + self.generator.normal(0, 0.3, self.X[rows].shape)

    def stored(self, copies):
        return np.stack([self.sample(np.arange(len(self.X))) for _ in range(copies)], axis=1)


def error(model, function=truth):
    X = np.random.default_rng(1).uniform(-1, 1, (2000, model.n_features_in_))
    return np.mean((model.predict(X) - function(X)) ** 2)


@pytest.mark.filterwarnings("ignore")
def test_the_scikit_learn_contract():
    check_estimator(NoisyKernelRegressor())


@pytest.mark.parametrize("kernel", ["auto", "poly", "exp", "rbf"])
def test_the_error_falls_with_the_rows_far_below_that_of_one_copy(kernel):
    few, many = Source(300), Source(10_000)
    models = [NoisyKernelRegressor(kernel).fit(source, source.y) for source in (few, many)]
    assert error(models[1]) < min(0.002, error(models[0]) / 2)
    assert np.array_equal(models[1].copies_, many.drawn)
    assert many.drawn.mean() <= 30
    assert json.loads(json.dumps(models[1].chosen_params_))["degree"] > 2


def test_the_few_directions_that_matter_are_found_among_many():
    source = Source(4000, 20)
    assert error(NoisyKernelRegressor().fit(source, source.y)) < 0.01


def test_p_trades_copies_for_accuracy_in_the_published_estimator():
    sources = {p: Source(30_000) for p in (1.5, 6)}
    errors = {p: error(NoisyKernelRegressor(estimator="random", p=p).fit(s, s.y)) for p, s in sources.items()}
    assert errors[1.5] < min(errors[6], 0.1)
    assert sources[6].drawn.mean() == pytest.approx(2 / 5, abs=0.02)
    assert sources[1.5].drawn.mean() > 2


def test_counts_are_fitted_by_the_poisson_loss():
    source = Source(8000)
    model = NoisyKernelRegressor(loss="poisson").fit(source, source.generator.poisson(5 * np.exp(source.y)))
    assert error(model, lambda X: 5 * np.exp(truth(X))) < 0.02 * np.var(5 * np.exp(source.y))
    with pytest.raises(InputError, match="at least 0"):
        model.fit(source, source.y)


def test_two_copies_undo_the_shrinking_of_a_slope_under_any_noise():
    source = Source(20_000)
    copies = 1e6 + source.X[:, None] + source.generator.exponential(0.6, (20_000, 2, 2)) - 0.6
    with warnings.catch_warnings(action="error"):
        model = NoisyKernelRegressor("linear").fit(copies, source.X @ [2, -1])
    assert model.predict(1e6 + 3 * np.eye(2)) == pytest.approx([6, -3], abs=0.15)


def test_too_few_stored_copies_are_explained():
    source = Source(10_000)
    with pytest.warns(PvdaskWarning, match="one copy.*nothing can be unbiased"):
        alone = NoisyKernelRegressor().fit(source.stored(1), source.y)
    with pytest.warns(PvdaskWarning, match="only if the noise is Gaussian.*degree=2"):
        some = NoisyKernelRegressor().fit(source.stored(4), source.y)
    with warnings.catch_warnings(action="error"):
        enough = NoisyKernelRegressor().fit(source.stored(10), source.y)
        NoisyKernelRegressor(degree=2).fit(source.stored(4), source.y)
    assert error(alone) > 0.015 > 0.004 > error(some) > error(enough)


def test_a_shuffled_table_with_uneven_groups_and_gaps(tmp_path):
    source = Source(5000)
    owners = source.generator.permutation(np.repeat(np.arange(5000), source.generator.integers(1, 9, 5000)))
    values = source.sample(owners)
    frame = pd.DataFrame(
        np.where(source.generator.random(values.shape) < 0.03, np.nan, values), columns=["a", "b"]
    )
    with pytest.warns(PvdaskWarning, match="too few copies"):
        model = NoisyKernelRegressor().fit(frame, source.y[owners], groups=[f"sample {n}" for n in owners])
    model.save(tmp_path / "model")
    assert error(load_model(tmp_path / "model")) == error(model) < 0.005
    assert np.isfinite(model.predict(np.array([[np.nan, 0], [np.nan, np.nan]]))).all()
    assert model.predict(np.full((1, 2), 1e3)) == model.predict(np.full((1, 2), 10.0))
    with pytest.raises(InputError, match="groups must name"):
        model.fit(frame, source.y[owners], groups=owners[1:])


def test_workers_change_nothing(shared_cluster):
    source = Source(3000)
    copies = source.stored(12)
    alone = [NoisyKernelRegressor().fit(X, source.y).predict(source.X) for X in (Source(3000), copies)]
    with shared_cluster.get_client():
        for X, expected in zip((Source(3000), dask.array.from_array(copies, 1000)), alone, strict=True):
            assert NoisyKernelRegressor().fit(X, source.y).predict(source.X) == pytest.approx(
                expected, abs=1e-6
            )


@pytest.mark.parametrize(
    "setting", [{"kernel": "sine"}, {"p": 1}, {"gamma": 0}, {"copies": 1}, {"loss": "hinge"}, {"degree": 0}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))} is"):
        NoisyKernelRegressor(**setting).fit(Source(20), Source(20).y)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda rows: rows * np.nan, "NaN"), (lambda rows: rows[:, :1], "returned the shape")],
)
def test_a_faulty_source_is_named(spoil, message):
    source = Source(20)
    source.sample = lambda rows: spoil(source.X[rows])
    with pytest.raises(InputError, match=message):
        NoisyKernelRegressor().fit(source, source.y)


@pytest.mark.parametrize(
    ("coefficients", "function"),
    [([1, 0, 3], lambda a: 1 + 3 * a**2), (lambda n: 1 / math.factorial(n), np.exp)],
    ids=["polynomial", "series"],
)
def test_a_function_of_the_mean_is_estimated_without_the_plug_in_bias(coefficients, function):
    generator, calls = np.random.default_rng(0), []

    def sample():
        calls.append(1)
        return generator.normal(0.5, 1)

    found = np.array(
        [estimate_function_of_mean(sample, coefficients, p=2, random_state=generator) for _ in range(5000)]
    )
    margin = 4 * found.std() / np.sqrt(len(found))
    assert (
        abs(found.mean() - function(0.5))
        < margin
        < function(generator.normal(0.5, 1, 8000)).mean() - function(0.5)
    )
    assert len(calls) < 1.1 * len(found)


def test_a_sampler_may_take_a_count_and_give_arrays():
    found = [
        estimate_function_of_mean(lambda n: np.full((n, 2), [2, 3]), [0, 0, 1], random_state=s)
        for s in range(40)
    ]
    assert {tuple(np.broadcast_to(each, 2)) for each in found} == {(0, 0), (8 * 4, 8 * 9)}
    with pytest.raises(InputError, match="p is 1"):
        estimate_function_of_mean(float, [1], p=1)
