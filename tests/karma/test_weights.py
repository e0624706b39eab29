"""Weights of rows and classes, and copies of rows, in the kernel machines."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.svm import SVC, SVR
from sklearn.utils import estimator_checks

import pvdask
from pvdask import InputError, KarmaRidge, KarmaSVC, KarmaSVR
from pvdask.data import schema
from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.karma import sizing
from pvdask.karma.calibration import calibrate, fit_mean_link
from pvdask.karma.params import KernelParams
from pvdask.preprocessing.repeats import find_copies
from tests.tables import low_rank, naive_kernel, rmse

X, y = low_rank(500, noise=0.3)
X, y, X_TEST, Y_TEST = X[:300], y[:300], X[300:], y[300:]
COUNTS = np.random.default_rng(0).integers(0, 4, len(y)) + 3 * (y > 1)
PAPER = {"kernel": "paper", "degree": 2}
RICH = vars(KernelParams(2, "centred", True, 0.5, 0.4, 0, 1, 0.5, 0.5, mask_weight=0.3, mean_weight=0.2))


@pytest.fixture
def unmerged(monkeypatch):
    """Repeated rows reach the solvers as they are, and so check the weighted arithmetic."""
    monkeypatch.setattr("pvdask.base.merge_copies", lambda data: data)


@pytest.fixture(params=["one task", "distributed"])
def either_path(request, monkeypatch):
    if request.param == "distributed":
        monkeypatch.setattr(sizing, "ONE_TASK_ROWS", 100)


def weighted_and_repeated(model, targets=y, method="predict"):
    weighted = clone(model).fit(X, targets, COUNTS)
    repeated = clone(model).fit(X.repeat(COUNTS, axis=0), targets.repeat(COUNTS))
    rows = np.vstack([X_TEST, np.full(X.shape[1], np.nan)])
    return getattr(weighted, method)(rows), getattr(repeated, method)(rows)


def test_weighted_machines_agree_with_libsvm(either_path):
    weights = np.random.default_rng(1).lognormal(1, 1, len(y))
    gram, cross = naive_kernel(X, X, 2), naive_kernel(X_TEST, X, 2)
    settings = {"C": 0.02, "tol": 1e-5}
    expected = SVR(kernel="precomputed", epsilon=0.2, **settings).fit(gram, y, weights).predict(cross)
    model = KarmaSVR(epsilon=0.2, max_iter=1000, **settings, **PAPER).fit(X, y, weights)
    np.testing.assert_allclose(model.predict(X_TEST), expected, atol=2e-3)
    settings["class_weight"] = {True: 3}
    expected = SVC(kernel="precomputed", **settings).fit(gram, y > 1, weights).decision_function(cross)
    model = KarmaSVC(max_iter=1000, **settings, **PAPER).fit(X, y > 1, weights)
    np.testing.assert_allclose(model.decision_function(X_TEST), expected, atol=5e-3)


@pytest.mark.parametrize(
    "model",
    [KarmaRidge(alpha=0.5), KarmaSVR(C=1, epsilon=0.2, loss="squared_epsilon_insensitive")],
    ids=["ridge", "svr"],
)
def test_a_weight_is_a_number_of_repeats_in_every_part_of_the_kernel(unmerged, either_path, model):
    found = weighted_and_repeated(clone(model).set_params(kernel=RICH, tol=1e-8, max_iter=100))
    np.testing.assert_allclose(*found, atol=1e-5 if sizing.ONE_TASK_ROWS > 100 else 1e-3)


@pytest.mark.parametrize(
    ("settings", "error"),
    [({"solver": "nystrom", "centres": 1000, "tol": 1e-6}, 1e-3), ({"solver": "online"}, 0.2)],
)
def test_the_cheaper_solvers_weigh_rows(unmerged, settings, error):
    """The online solver takes one long step where repeats take several, in another order."""
    model, targets = KarmaRidge(alpha=3000, **settings, **PAPER), y + 2 * (COUNTS > 2)
    weighted, repeated = weighted_and_repeated(model, targets)
    assert rmse(weighted, repeated) < error < rmse(model.fit(X, targets).predict(X_TEST), repeated[:-1])


@pytest.mark.parametrize("solver", ["exact", "nystrom", "online"])
def test_copies_equal_weights_through_the_search_and_the_calibration(solver):
    model = KarmaSVC(solver=solver, centres=50, kernel={"base": "linear", "degree": 2, "factors": 0})
    np.testing.assert_allclose(*weighted_and_repeated(model, y > 0, "predict_proba"), atol=1e-9)


def test_scikit_learns_check_of_equivalence():
    model = KarmaRidge(alpha=1, kernel=RICH | {"factors": 0})
    estimator_checks.check_sample_weight_equivalence_on_dense_data("ridge", model)
    estimator_checks.check_sample_weight_equivalence_on_sparse_data("ridge", model)


def test_a_search_ignores_the_scale_of_the_weights_and_reports_c_for_them():
    small, large = (KarmaSVR().fit(X, y, COUNTS * scale) for scale in (2.0**-10, 2.0**12))
    np.testing.assert_allclose(small.predict(X_TEST), large.predict(X_TEST), atol=1e-9)
    assert small.chosen_params_["C"] == pytest.approx(large.chosen_params_["C"] * 2**22)
    replayed = KarmaSVR(**small.chosen_params_).fit(X, y, COUNTS * 2.0**-10)
    np.testing.assert_allclose(replayed.predict(X_TEST), small.predict(X_TEST), atol=1e-4)


def test_the_search_is_not_swayed_by_light_rows():
    light = np.arange(len(y)) % 2 == 0
    spoilt = np.where(light, 10 * np.random.default_rng(0).normal(size=len(y)), y)
    weighted, clean = (
        KarmaRidge().fit(X, spoilt, np.where(light, 1e-6, 1)),
        KarmaRidge().fit(X[~light], y[~light]),
    )
    assert rmse(weighted.predict(X_TEST), Y_TEST) < 1.1 * rmse(clean.predict(X_TEST), Y_TEST)


def test_calibration_and_the_link_weigh_rows():
    scores, signs = y + np.random.default_rng(0).normal(size=len(y)), np.sign(y)
    weighted = calibrate(scores[None], signs[None], True, COUNTS, COUNTS.sum())
    repeated = calibrate(scores.repeat(COUNTS)[None], signs.repeat(COUNTS)[None], True)
    np.testing.assert_allclose(
        weighted.slope * weighted.link(y), repeated.slope * repeated.link(y), atol=1e-3
    )
    link, expected = fit_mean_link(scores, y, COUNTS), fit_mean_link(scores.repeat(COUNTS), y.repeat(COUNTS))
    np.testing.assert_allclose(link(y), expected(y), atol=0.02)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 1, 1: 4}])
def test_class_weights_are_weights_and_are_saved(class_weight, tmp_path):
    labels = (y > 1).astype(int)
    factors = len(y) / 2 / np.bincount(labels) if class_weight == "balanced" else np.array([1, 4])
    model = KarmaSVC(C=0.02, class_weight=class_weight, **PAPER).fit(X, labels)
    expected = KarmaSVC(C=0.02, **PAPER).fit(X, labels, factors[labels]).predict_proba(X_TEST)
    model.save(tmp_path / "model")
    loaded = pvdask.load_model(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_proba(X_TEST), expected, atol=1e-6)
    assert loaded.class_weight == class_weight


def test_the_heaviest_categories_are_kept(monkeypatch):
    monkeypatch.setattr(schema, "MOST_CATEGORIES", 2)
    frame = pd.DataFrame({"kind": list("aaabbc")})
    model = KarmaRidge(alpha=1e-6, kernel=vars(KernelParams())).fit(
        frame, [0, 0, 0, 5, 5, 9], [1, 1, 1, 1, 1, 4]
    )
    assert model.predict(frame)[[0, 3, 5]] == pytest.approx([0, 46 / 9, 9], abs=1e-3)


def test_named_columns_are_no_features_and_arrays_may_cover_unlabelled_rows():
    frame, labelled = pd.DataFrame(X).add_prefix("c"), np.arange(len(y)) % 7 > 0
    by_row = {"sample_weight": COUNTS, "groups": np.arange(len(y)) // 3, "time": np.arange(len(y))}
    model, target = KarmaRidge(**PAPER), np.where(labelled, y, np.nan)
    expected = clone(model).fit(frame[labelled], y[labelled], **{k: v[labelled] for k, v in by_row.items()})
    arrays = clone(model).fit(frame.assign(y=target), "y", **by_row)
    columns = {"w": np.where(labelled, COUNTS, np.nan), "g": [f"p{g}" for g in by_row["groups"]]}
    model.fit(frame.assign(y=target, **columns, t=pd.date_range("2024", periods=len(y))), "y", "w", "g", "t")
    assert list(model.feature_names_in_) == list(frame.columns)
    for found in (model, arrays):
        np.testing.assert_allclose(found.predict(frame), expected.predict(frame))


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"sample_weight": COUNTS - 1}, "sample_weight is negative"),
        ({}, {"sample_weight": np.where(y > 0, 1, np.nan)}, "sample_weight is missing"),
        ({}, {"sample_weight": y > 0}, "only one class"),
        ({}, {"sample_weight": "w"}, "sample_weight names the column 'w'"),
        ({}, {"groups": np.zeros(300)}, "too few groups"),
        ({}, {"time": np.zeros(300)}, "the same time"),
        ({}, {"time": np.full(300, "soon")}, "does not hold times"),
        ({"class_weight": "even"}, {}, "None, 'balanced' or a dict"),
        ({"class_weight": {"yes": 2}}, {}, "names 'yes', which y lacks"),
        ({"class_weight": {True: -1}}, {}, "at least 0"),
    ],
)
def test_bad_input(settings, arguments, message):
    with pytest.raises(InputError, match=message):
        KarmaSVC(**settings).fit(X, y > 0, **arguments)


def test_correlated_ratings_are_equal_by_chance_unless_the_table_was_copied():
    generator = np.random.default_rng(0)
    tastes = generator.integers(1, 6, (20, 12))[generator.integers(0, 20, 300)]
    stars = np.where(generator.random(tastes.shape) < 0.85, tastes, np.nan)
    assert pd.DataFrame(stars).duplicated().mean() > 0.1
    assert find_copies(Table.of_block(Block.from_dense(stars)), tastes[:, 0]) is None
    found = find_copies(Table.of_block(Block.from_dense(np.tile(stars, (2, 1)))), np.tile(tastes[:, 0], 2))
    np.testing.assert_array_equal(found[:300], found[300:])


def test_copies_are_found_across_blocks_but_equal_rows_of_few_values_are_not():
    rows, values = low_rank(1500)
    found = find_copies(
        Table.of_block(Block.from_dense(np.vstack([rows, rows[:99]]))), np.append(values, values[:99])
    )
    np.testing.assert_array_equal(found, np.r_[:1500, :99])
    assert find_copies(Table.of_block(Block.from_dense(rows)), values) is None
    generator = np.random.default_rng(0)
    for n_columns in (3, 8, 12):
        bits = generator.integers(0, 2, (600, n_columns))
        for targets in (bits[:, 0] ^ bits[:, 1], generator.integers(0, 2, 600)):
            assert find_copies(Table.of_block(Block.from_dense(bits)), targets) is None
