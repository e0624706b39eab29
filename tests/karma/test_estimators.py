"""The estimators' contract, and what they choose."""

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pvdask
from pvdask import InputError, KarmaRidge, KarmaSVC, KarmaSVR, PvdaskWarning
from tests.tables import low_rank, rmse

X, y = low_rank(200)


def expected_failures(estimator):
    reason = "It shuffles the rows, which changes the folds that choose the loss and calibrate."
    names = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]
    return {} if isinstance(estimator, KarmaRidge) else dict.fromkeys(names, reason)


@parametrize_with_checks([KarmaSVR(), KarmaRidge(), KarmaSVC()], expected_failed_checks=expected_failures)
@pytest.mark.filterwarnings("ignore::pvdask.PvdaskWarning")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_in_a_pipeline_and_a_grid_search():
    grid = {"karmaridge__alpha": [0.01, 100.0]}
    search = GridSearchCV(make_pipeline(StandardScaler(), KarmaRidge(degree=2)), grid, cv=2).fit(X, y)
    assert search.best_params_ == {"karmaridge__alpha": 0.01}
    assert search.best_score_ > 0.8


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        xarray.DataArray,
        np.ma.masked_invalid,
        lambda X: scipy.sparse.coo_array((X[~np.isnan(X)], np.nonzero(~np.isnan(X))), X.shape),
        lambda X: dask.array.from_array(X, chunks=(70, 5)),
        lambda X: dask.dataframe.from_pandas(pd.DataFrame(X), npartitions=3),
    ],
)
def test_every_kind_of_table_gives_the_same_model(convert):
    rounded, model = X.round(), KarmaRidge(kernel="paper", degree=2, alpha=5)
    expected = clone(model).fit(rounded, y).predict(rounded)
    np.testing.assert_allclose(model.fit(convert(rounded), y).predict(convert(rounded)), expected, atol=1e-9)


def test_columns_are_matched_by_name_and_categories_by_label():
    colour = np.array(["red", "green", "blue", None])[np.arange(200) % 4]
    frame = pd.DataFrame(X[:, :4], columns=list("abcd")).assign(colour=colour)
    model = KarmaRidge().fit(frame, 5.0 * (colour == "green") + frame.a.fillna(0))
    predictions = model.predict(frame)
    assert predictions[colour == "green"].mean() > 4
    assert model.column_importances_.argmax() == 4
    np.testing.assert_allclose(model.predict(frame.iloc[1:2, ::-1].assign(extra=1)), predictions[1:2])
    np.testing.assert_allclose(model.predict(frame.assign(colour="mauve"))[3::4], predictions[3::4])
    with pytest.raises(InputError, match="no column 'c'"):
        model.predict(frame.drop(columns="c"))


@pytest.mark.parametrize(
    "model", [KarmaSVR(), KarmaRidge(solver="nystrom", centres=50), KarmaSVC(solver="online")]
)
def test_saved_and_loaded(model, tmp_path):
    model = clone(model).fit(X, np.where(y > 0, "up", "down") if isinstance(model, KarmaSVC) else y)
    model.save(tmp_path / "model")
    loaded = pvdask.load_model(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    assert loaded.chosen_params_ == model.chosen_params_


def test_the_search_finds_the_papers_regime():
    """Low rank, with whole groups of columns missing: a degree above 1 is exact, and zero filling is not."""
    complete, target = low_rank(700, seen=1, noise=0)
    groups = np.array([[1, 0], [0, 1], [1, 1]], bool)[np.arange(700) % 3]
    rows = np.where(np.repeat(groups, 6, axis=1), complete, np.nan)
    searched = KarmaRidge().fit(rows[:400], target[:400])
    linear = KarmaRidge(kernel="paper", degree=1).fit(rows[:400], target[:400])
    assert searched.kernel_["degree"] > 1
    assert rmse(searched.predict(rows[400:]), target[400:]) < 0.1 * rmse(
        linear.predict(rows[400:]), target[400:]
    )


def test_the_mask_alone_can_carry_the_target():
    rng = np.random.default_rng(0)
    labels = rng.random(500) < 0.5
    rates = np.where(labels[:, None], np.linspace(0.02, 0.3, 80), np.linspace(0.3, 0.02, 80))
    rows = np.where(rng.random(rates.shape) < rates, rng.normal(size=rates.shape), np.nan)
    assert KarmaSVC().fit(rows[:300], labels[:300]).score(rows[300:], labels[300:]) > 0.9


def test_a_link_serves_a_target_that_saturates():
    rows, values = low_rank(900, seen=1)
    kernel, target = {"base": "linear", "degree": 1, "steps": 0}, np.tanh(values)
    linked, plain = (
        KarmaRidge(kernel=kernel | more).fit(rows[:600], target[:600]) for more in ({}, {"link": False})
    )
    assert linked.kernel_["link"]
    assert rmse(linked.predict(rows[600:]), target[600:]) < 0.7 * rmse(
        plain.predict(rows[600:]), target[600:]
    )


def test_units_do_not_matter():
    units = 10.0 ** np.arange(-6, 6)
    model = KarmaSVR().fit(X[:150] * units + 100 * units, 1e6 * y[:150] + 1e9)
    assert rmse(model.predict(X[150:] * units + 100 * units), 1e6 * y[150:] + 1e9) < 0.35e6 * y.std()


def test_pinned_parts_stay_and_the_choice_can_be_replayed():
    model = KarmaSVR(kernel={"base": "rbf", "gamma": 0.07, "relevance": 2}, degree=3, epsilon=0.2).fit(X, y)
    assert {"base": "rbf", "gamma": 0.07, "relevance": 2, "degree": 3}.items() <= model.kernel_.items()
    assert model.chosen_params_["epsilon"] == 0.2
    np.testing.assert_allclose(
        KarmaSVR(**model.chosen_params_).fit(X, y).predict(X), model.predict(X), atol=1e-4
    )


@pytest.mark.parametrize("cuts", [[0.8], [-1, 0.5]])
def test_probabilities_are_calibrated(cuts):
    rows, values = low_rank(5000, noise=0.8)
    labels = np.digitize(values, cuts)
    # On fewer rows, the calibration's own sampling error would be as large as the tolerance.
    chosen = KarmaSVC().fit(rows[:300], labels[:300]).chosen_params_
    probabilities = KarmaSVC(**chosen).fit(rows[:2000], labels[:2000]).predict_proba(rows[2000:])
    sure, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels[2000:]
    for band in (sure < np.median(sure), sure >= np.median(sure)):
        assert sure[band].mean() == pytest.approx(right[band].mean(), abs=0.05)


@pytest.mark.filterwarnings("error:The number of unique classes")
def test_many_classes_with_many_rows_each_bring_no_warning():
    labels = np.argsort(np.argsort(y)) // 8
    model = KarmaSVC(kernel="paper", degree=1, C=1).fit(X, labels)
    assert list(model.classes_) == list(range(25))


def test_an_empty_column_is_named_and_has_no_influence():
    frame = pd.DataFrame(X).add_prefix("c").assign(unused=np.nan)
    with pytest.warns(PvdaskWarning, match="'unused'"):
        model = KarmaRidge().fit(frame, y)
    np.testing.assert_array_equal(model.predict(frame.assign(unused=7.0)), model.predict(frame))


def test_an_empty_row_gets_the_baseline():
    empty = np.full((1, X.shape[1]), np.nan)
    assert KarmaSVR().fit(X, y).predict(empty) == pytest.approx(y.mean())
    assert KarmaSVC().fit(X, y > 1).predict_proba(empty)[0, 1] == pytest.approx(np.mean(y > 1))


@pytest.mark.parametrize(
    ("model", "rows", "targets", "message"),
    [
        (KarmaSVR(), np.where(np.arange(12) == 5, np.inf, X), y, "infinity in column '5'"),
        (KarmaSVR(), X, y * np.nan, "no labelled rows"),
        (KarmaSVC(), X, np.full(200, "same"), "one class, 'same'"),
        (KarmaSVR(C=0), X, y, "C is 0"),
        (KarmaSVR(degree=17), X, y, "at most 16"),
        (KarmaSVR(solver="fast"), X, y, "'exact'"),
        (KarmaRidge(kernel={"bass": "rbf"}), X, y, "no part 'bass'"),
    ],
)
def test_bad_input(model, rows, targets, message):
    with pytest.raises(InputError, match=message):
        model.fit(rows, targets)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_never_returns_a_model():
    model = KarmaRidge(kernel="paper", degree=4, alpha=1)
    with pytest.raises(pvdask.RunError, match="no model"):
        model.fit(X * 1e200, y)
    assert not hasattr(model, "kernel_")
