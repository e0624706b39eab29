import json
import warnings

import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from pvdask import AveragedSGDRegressor, InputError, PvdaskWarning, RunError
from pvdask.io import serialization
from pvdask.io.location import Location
from pvdask.parallel import checkpoint, progress


def correlated(n_rows, n_columns=10, correlation=0.6, seed=0):
    generator = np.random.default_rng(seed)
    covariance = correlation ** np.abs(np.subtract.outer(range(n_columns), range(n_columns)))
    X = generator.multivariate_normal(np.arange(n_columns), covariance, n_rows)
    weights = generator.normal(size=n_columns)
    return X, X @ weights + 3 + 0.3 * generator.normal(size=n_rows), weights


def hide(X, rates=0.6, seed=1):
    return np.where(np.random.default_rng(seed).random(X.shape) < rates, X, np.nan)


def simulated_ratings(n_rows=1500, n_columns=400):
    """People have a level and a taste, and differ greatly in how much they rate."""
    generator = np.random.default_rng(0)
    level, taste = generator.normal(size=(2, n_rows, 1))
    dense = 3 + 0.5 * (
        level + taste * generator.normal(size=n_columns) + generator.normal(size=(n_rows, n_columns))
    )
    seen = generator.random(dense.shape) < generator.lognormal(-3, 1, (n_rows, 1))
    y = 3 + 0.5 * (level + taste).ravel() + 0.3 * generator.normal(size=n_rows)
    return scipy.sparse.csr_array((dense[seen], np.nonzero(seen)), dense.shape), y


class StopAtThirdRound(progress.Listener):
    def round_ended(self, result):
        if result.index == 3:
            raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("gradient", ["observed", "debiased"])
def test_the_scikit_learn_contract(gradient):
    reason = "It shuffles the rows, which changes the folds that choose alpha."
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    check_estimator(AveragedSGDRegressor(gradient), expected_failed_checks=dict.fromkeys(names, reason))


def test_it_finds_the_ridge_solution_on_sorted_rows_of_mixed_units():
    X, y, _ = correlated(80_000, correlation=0.95)
    X, y = X[np.argsort(y)] * np.logspace(-6, 6, 10), np.sort(y)
    with progress.listening(rounds := progress.Rounds()):
        model = AveragedSGDRegressor(alpha=0.01).fit(X, y)
    ridge = make_pipeline(StandardScaler(), Ridge(0.01 * len(y))).fit(X, y)
    assert model.coef_ == pytest.approx(ridge[1].coef_ / ridge[0].scale_, rel=2e-3)
    assert model.predict(X) == pytest.approx(X @ model.coef_ + model.intercept_, abs=1e-5)
    assert len(rounds) == model.n_iter_
    assert np.all(np.diff([result.value for result in rounds]) <= 1e-12)


def test_the_debiased_gradient_recovers_the_complete_rows_coefficients():
    X, y, weights = correlated(100_000)
    X = hide(X, np.linspace(0.4, 0.9, 10))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        debiased, observed = (AveragedSGDRegressor(g).fit(X, y) for g in ("debiased", "observed"))
    assert np.linalg.norm(debiased.coef_ - weights) < 0.04 * np.linalg.norm(weights)
    assert np.linalg.norm(observed.coef_ - weights) > 0.15 * np.linalg.norm(weights)
    assert debiased.intercept_ == pytest.approx(3, abs=0.3)


def test_the_conditional_mean_beats_column_means_and_the_observed_gradient():
    X, y, _ = correlated(20_000, correlation=0.8)
    X, test = hide(X), slice(15_000, None)
    debiased, observed = (
        AveragedSGDRegressor(g).fit(X[:15_000], y[:15_000]) for g in ("debiased", "observed")
    )
    by_means = np.where(np.isnan(X), np.arange(10), X) @ debiased.coef_ + debiased.intercept_
    error = np.mean((debiased.predict(X[test]) - y[test]) ** 2)
    assert error < 0.8 * np.mean((by_means - y)[test] ** 2)
    assert error < 0.9 * np.mean((observed.predict(X[test]) - y[test]) ** 2)


@pytest.mark.parametrize("cause", ["together", "values of", "target"])
def test_dependent_gaps_are_named(cause):
    X, y, _ = correlated(3000, correlation=0)
    gappy = hide(X)
    hidden = {"together": np.isnan(gappy[:, 1]), "values of": X[:, 1] > 1, "target": y > np.median(y)}[cause]
    gappy[:, 4] = np.where(hidden, np.nan, X[:, 4])
    with pytest.warns(PvdaskWarning, match=f"'4'.*{cause}"):
        AveragedSGDRegressor("debiased").fit(gappy, y)


def test_wide_ratings_warn_the_debiased_gradient_and_do_not_derail_it():
    X, y = simulated_ratings(600, 600)
    with pytest.warns(PvdaskWarning, match="not missing independently"):
        model = AveragedSGDRegressor("debiased").fit(X[:400], y[:400])
    assert model.score(X[400:], y[400:]) > -0.05
    with pytest.raises(RunError, match="diverges with alpha=0"):
        AveragedSGDRegressor("debiased", alpha=0).fit(X, y)


def test_ratings_beat_ridge_and_an_empty_row_gets_the_mean():
    X, y = simulated_ratings()
    model = AveragedSGDRegressor().fit(X[:1000], y[:1000])
    centred = scipy.sparse.csr_array((X.data - 3, X.indices, X.indptr), X.shape)
    ridges = (Ridge(alpha).fit(centred[:1000], y[:1000]) for alpha in (1, 10, 100))
    assert model.score(X[1000:], y[1000:]) > 0.1 + max(r.score(centred[1000:], y[1000:]) for r in ridges)
    assert json.loads(json.dumps(model.chosen_params_))["features"] == "ratings"
    assert model.predict(np.full((1, 400), np.nan)) == pytest.approx(y[:1000].mean())
    complete = np.random.default_rng(0).uniform(1, 5, (5, 400))
    assert model.predict(complete) == pytest.approx(complete @ model.coef_ + model.intercept_, abs=1e-4)


def test_informative_gaps_and_categories_are_learnt():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"income": generator.normal(5e4, 1e4, 500), "noise": generator.normal(size=500)})
    frame["kind"] = generator.choice(["a", "b"], 500)
    frame.loc[::3, "income"] = np.nan
    y = 2 * frame["income"].isna() + (frame["kind"] == "b")
    model = AveragedSGDRegressor().fit(frame, y)
    assert model.score(frame, y) > 0.99
    assert model.column_importances_[1] < 0.01 < model.column_importances_[[0, 2]].min()


def test_a_saved_model_warm_starts_with_other_columns(tmp_path):
    X, y, _ = correlated(3000, 30, 0.9)
    frame = pd.DataFrame(hide(X, 0.9)).add_prefix("x").assign(old=np.arange(3000) % 7)
    AveragedSGDRegressor(warm_start=True).fit(frame, y).save(tmp_path / "model")
    warm = serialization.load(Location.of(tmp_path / "model"))
    alpha, changed = warm.chosen_params_["alpha"], frame.drop(columns="old").iloc[:, ::-1].assign(new=1.0)
    with progress.listening(warm_rounds := progress.Rounds()):
        warm.fit(changed, y)
    with progress.listening(cold_rounds := progress.Rounds()):
        cold = AveragedSGDRegressor(alpha=alpha).fit(changed, y)
    assert warm.chosen_params_ == cold.chosen_params_
    assert warm.predict(changed) == pytest.approx(cold.predict(changed), abs=0.01)
    assert warm_rounds[0].value < 1.001 * cold_rounds[-1].value


def test_stopping_early_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        AveragedSGDRegressor(max_iter=1).fit(*correlated(200)[:2])


@pytest.mark.parametrize("setting", [{"gradient": "exact"}, {"alpha": -1}, {"max_iter": 0}])
def test_bad_settings_are_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        AveragedSGDRegressor(**setting).fit(*correlated(20)[:2])


def test_an_interrupted_fit_resumes_to_the_same_model(tmp_path):
    X, y, _ = correlated(2000, correlation=0.9)
    calm, folder = AveragedSGDRegressor(alpha=1e-4).fit(X, y), Location.of(tmp_path / "state")
    with dask.config.set({"pvdask.checkpoint-interval": "0s"}):
        with (
            pytest.raises(KeyboardInterrupt),
            checkpoint.keeping(folder, "run"),
            progress.listening(StopAtThirdRound()),
        ):
            AveragedSGDRegressor(alpha=1e-4).fit(X, y)
        with checkpoint.keeping(folder, "run"), progress.listening(rounds := progress.Rounds()):
            resumed = AveragedSGDRegressor(alpha=1e-4).fit(X, y)
    assert len(rounds) == calm.n_iter_ - 2
    assert np.array_equal(resumed.coef_, calm.coef_)


def test_workers_and_layout_change_nothing(shared_cluster):
    X, y, _ = correlated(30_000, 40)
    X = hide(X)
    seen = ~np.isnan(X)
    alone = AveragedSGDRegressor().fit(X, y).predict(X)
    with shared_cluster.get_client():
        sparse = scipy.sparse.csr_array((X[seen], np.nonzero(seen)), X.shape)
        assert AveragedSGDRegressor().fit(sparse, y).predict(sparse) == pytest.approx(alone, abs=1e-9)
