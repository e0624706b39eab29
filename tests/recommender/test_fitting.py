from functools import partial

import dask
import numpy as np
import pyarrow as pa
import pytest

from pvdask import InputError
from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.io.location import Location
from pvdask.parallel import checkpoint, progress
from pvdask.recommender import ratings as ratings_module
from pvdask.recommender.events import Events
from pvdask.recommender.fitting import Options, refit, tune
from pvdask.recommender.gibbs import Schedule, sample_factors
from pvdask.recommender.listing import Request, recommendations
from pvdask.recommender.model import FittedItems
from pvdask.recommender.predictor import UNKNOWN
from pvdask.recommender.ranking import prediction_matrix
from pvdask.recommender.ratings import Ratings, fit_item_biases
from pvdask.recommender.ridges import Pool, RidgeParams, fit_ridges
from pvdask.recommender.scoring import RatedPairs
from tests.rigs.tastes import NOISE, tastes

QUICK = Options(effort=0.25, pool=200)
FULL = tastes(2200, 30, seen=1).rating.to_numpy().reshape(2200, 30)
SEEN = np.where(np.random.default_rng(0).random(FULL.shape) < 0.5, FULL, np.nan)
# One user and one item have no rating.
SEEN[5], SEEN[:, 7] = np.nan, np.nan


def table_of(dense):
    return Table.of_block(Block.from_dense(dense))


def fit(dense, options=QUICK):
    held = ~np.isnan(dense) & (np.random.default_rng(1).random(dense.shape) < 0.1)
    tuning = Ratings.of(table_of(np.where(held, np.nan, dense)))
    tuned = tune(tuning, RatedPairs(*np.nonzero(held), dense[held]), options)
    return refit(Ratings.of(table_of(dense)), tuned.predictor, options).predictor


def matrix(predictor, dense):
    return prediction_matrix(predictor, table_of(dense), np.arange(dense.shape[1]))


@pytest.fixture(scope="module", autouse=True)
def small_groups():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ratings_module, "_ENTRIES_A_GROUP", 8000)
        yield


@pytest.fixture(scope="module")
def predictor():
    return fit(SEEN)


def test_ratings_by_item_are_those_by_user_transposed():
    ratings = Ratings.of(table_of(SEEN))
    assert len(ratings.by_user.parts) == len(ratings.by_item.parts) == 4
    expected = (SEEN - np.nanmean(SEEN)) / np.nanstd(SEEN)
    np.testing.assert_allclose(ratings.by_user.collect().to_dense(), expected, atol=1e-6)
    np.testing.assert_allclose(ratings.by_item.collect().to_dense(), expected.T, atol=1e-6)


def test_an_items_ridge_is_that_of_its_busiest_raters_without_its_column():
    ratings = Ratings.of(table_of(SEEN))
    pool = Pool.of(ratings, fit_item_biases(ratings), 150)
    [ridges] = fit_ridges(pool, pool.compare_own(), [RidgeParams(2, 0.5)], 40, np.ones(30, bool))
    assert ridges.coefficients.row_counts.tolist() == [40] * 7 + [0] + [40] * 22

    scaled, totals = pool.scaling.apply(pool.users, "float64")
    raters = np.flatnonzero(~np.isnan(scaled.column(3)))[:40]
    rest = np.delete(scaled.to_dense()[raters], 3, axis=1)
    values, mask = np.nan_to_num(rest), ~np.isnan(rest) * 1.0
    summary = ridges.kernel.summary(np.stack([(values**2).sum(axis=1), mask.sum(axis=1), totals[2, raters]]))
    gram = np.empty((40, 40))
    ridges.kernel.formula.write(values @ values.T, mask @ mask.T, summary, summary, gram)
    expected = np.linalg.solve(gram + 0.5 * np.eye(40), scaled.column(3)[raters])
    np.testing.assert_allclose(ridges.coefficients.to_dense()[3, raters], expected, atol=1e-4)


def test_both_members_learn_and_the_blend_comes_near_the_noise(predictor):
    rows, items = np.nonzero(np.isnan(SEEN) & (np.arange(30) != 7))
    predictions = predictor.pair_scores(table_of(SEEN), rows, items).predictions(predictor)
    errors = {name: np.sqrt(np.mean((own - FULL[rows, items]) ** 2)) for name, own in predictions.items()}
    assert max(errors["karma-ridge"], errors["factors"]) < 0.75 * errors["biases"]
    assert errors["biases"] < errors["constant"]
    assert NOISE < errors["blend"] < 1.25 * NOISE


def test_pairs_in_any_order_agree_with_the_matrix_and_fall_back_to_the_biases(predictor):
    rng = np.random.default_rng(2)
    rows = np.append(rng.integers(2200, size=3000), [5, 0, 0, UNKNOWN, UNKNOWN])
    items = np.append(rng.integers(30, size=3000), [2, 7, UNKNOWN, 2, UNKNOWN])
    scores = predictor.pair_scores(table_of(SEEN), rows, items)
    predictions = scores.predictions(predictor)
    np.testing.assert_allclose(
        predictions["blend"][:-3], matrix(predictor, SEEN)[rows[:-3], items[:-3]], atol=1e-4
    )
    np.testing.assert_array_equal(scores.fallback, np.isin(rows, [5, UNKNOWN]) | np.isin(items, [7, UNKNOWN]))
    empty_user, empty_item, strange_item, strange_user, neither = predictions["blend"][-5:]
    assert (empty_user, empty_item) == (strange_user, strange_item)
    assert strange_user == pytest.approx(np.nanmean(SEEN[:, 2]), abs=0.05)
    assert neither == pytest.approx(np.nanmean(SEEN))


@pytest.mark.parametrize("count", [3, 100])
def test_the_best_items_are_the_highest_unseen(predictor, count):
    table = table_of(SEEN)
    ids, names = [partial(pa.array, own) for own in table.split(np.arange(2200))], tuple(map(str, range(30)))
    model = FittedItems(predictor, names, names, (0, 0), {})
    found = pa.concat_tables(recommendations(model, Events(table, ids), Request(count))).to_pandas()
    rows, items, ranks = (found[name].to_numpy(int) for name in ("row", "target", "rank"))
    eligible = np.isnan(SEEN) & (np.arange(30) != 7)
    assert eligible[rows, items].all()
    np.testing.assert_array_equal(np.bincount(rows), np.minimum(eligible.sum(axis=1), count))
    descending = -np.sort(-np.where(eligible, matrix(predictor, SEEN), 0), axis=1)
    np.testing.assert_allclose(found.prediction, descending[rows, ranks - 1], atol=1e-4)


def test_workers_change_nothing(predictor, client):
    np.testing.assert_allclose(matrix(fit(SEEN), SEEN), matrix(predictor, SEEN), atol=1e-5, rtol=0)


def test_a_pool_too_large_for_a_worker_is_refused_with_one_that_fits(client):
    with pytest.raises(InputError, match="use 7905 centres") as refusal:
        Pool.of(Ratings.of(table_of(np.ones((9000, 1)))), np.zeros(1), 9000)
    assert "--" not in str(refusal.value)
    assert "give --centres 7905" in refusal.value.for_command


def test_the_ratings_unit_changes_nothing(predictor):
    other = 1e6 + 1024 * SEEN
    np.testing.assert_allclose((matrix(fit(other), other) - 1e6) / 1024, matrix(predictor, SEEN), atol=0.01)


@pytest.mark.parametrize(
    "dense", [np.full((6, 4), 4.0), np.array([[1.0, 5, 2]]), np.array([[1.0], [5], [2]])]
)
def test_degenerate_ratings_get_predictions_inside_their_scale(dense):
    predictions = matrix(fit(dense), dense)
    assert ((dense.min() <= predictions) & (predictions <= dense.max())).all()


def test_a_killed_chain_resumes_to_the_same_draws(tmp_path):
    class Killer(progress.Listener):
        def __init__(self, at):
            self.at, self.sweeps = at, []

        def round_ended(self, result):
            self.sweeps.append(result.index)
            if result.index == self.at:
                raise KeyboardInterrupt

    def sample(killer):
        with progress.listening(killer), checkpoint.keeping(Location.of(tmp_path / "kept"), "key"):
            return sample_factors(ratings, Schedule(2, 4), seed=0)

    ratings, survivor = Ratings.of(table_of(SEEN[:300])), Killer(None)
    with dask.config.set({"pvdask.checkpoint-interval": "0s"}):
        with pytest.raises(KeyboardInterrupt):
            sample(Killer(4))
        resumed = sample(survivor)
    assert survivor.sweeps == [5, 6]
    for own, whole in zip(resumed.draws, sample(Killer(None)).draws, strict=True):
        np.testing.assert_array_equal(own.items, whole.items)
