"""A run past the sizes at which its samples and its tasks stop growing, with those sizes made small."""

import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from distributed import Client

from pvdask.data.block import Block
from pvdask.io.location import Location
from pvdask.io.readers.ingest import ingest
from pvdask.io.store.options import ReadOptions
from pvdask.model_selection.entries import EntrySplitter
from pvdask.parallel import tasks
from pvdask.recommender import fitting
from pvdask.recommender.items_model import ItemsModel
from pvdask.recommender.ranking import highest_unseen
from pvdask.workflow.fit_items import learn_items
from pvdask.workflow.settings import ModelSettings, RunSettings
from tests.rigs.tastes import tastes

MODEL = ModelSettings(effort=0.05, centres=50)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for name, value in {
        "recommender.training._MOST_REFITTED": 1000,
        "recommender.holdout._MOST_SCORED": 500,
        "recommender.ratings._ENTRIES_A_GROUP": 1000,
        "recommender.ratings._MOST_GROUPS": 4,
        "recommender.ratings._MOST_RUNS": 50,
        "model_selection.entries._GATE": (0.05, 300),
        "model_selection.entries._VALIDATION": (0.05, 300),
        "io.store.build_ratings.rows_per_block": lambda n_rows, _: n_rows // 2,
    }.items():
        monkeypatch.setattr(f"pvdask.{name}", value)


def stored(ratings, folder):
    folder.mkdir(exist_ok=True)
    ratings.to_csv(folder / "ratings.csv", index=False)
    return ingest(Location.of(folder / "ratings.csv"), Location.of(folder / "store"), ReadOptions())


def test_ten_times_the_users_take_no_more_tasks_or_bytes_on_the_driver(client, tmp_path, monkeypatch):
    counts, submit, gather = Counter(), Client.map, tasks.gather

    def submitting(self, function, *arguments, key, **options):
        counts.update(tasks=len(key), sent=len(pickle.dumps(arguments)))
        return submit(self, function, *arguments, key=key, **options)

    def gathering(*arguments):
        results = gather(*arguments)
        counts.update(received=len(pickle.dumps(results)))
        return results

    def measure(n_users):
        folder = tmp_path / str(n_users)
        store = stored(tastes(n_users), folder)
        counts.clear()
        learn_items(
            store, RunSettings("", "", top=3, registry="gated", model=MODEL), None, None, Location.of(folder)
        )
        assert len(pd.read_parquet(folder / "recommendations.parquet")) == 3 * n_users
        return counts.copy()

    monkeypatch.setattr(Client, "map", submitting)
    monkeypatch.setattr(tasks, "gather", gathering)
    few, many = measure(800), measure(8000)
    assert many["tasks"] <= few["tasks"] + 2
    # Less than four bytes for each added user, where one sweep's factors would be 128.
    assert many["sent"] - few["sent"] < 4 * 7200 < few["sent"]
    assert many["received"] - few["received"] < 4 * 7200 < few["received"]


@pytest.mark.parametrize("least_gain", [-1, 1])
def test_the_holdout_is_predicted_and_scored_by_the_model_that_is_saved(tmp_path, monkeypatch, least_gain):
    monkeypatch.setattr(fitting, "_LEAST_GAIN", least_gain)
    ratings = tastes(600)
    outcome = learn_items(
        stored(ratings, tmp_path), RunSettings("", "", model=MODEL), None, None, Location.of(tmp_path)
    )
    lines, summary = pd.read_parquet(tmp_path / "predictions.parquet"), outcome.targets["all"]
    assert (summary["models"]["blend"]["parameters"]["karma-ridge"] > 0) == (least_gain < 0)

    truth, held = (
        ratings.set_index(["user", "item"]).rating,
        pd.MultiIndex.from_frame(lines[["row", "target"]]),
    )
    given, model = truth.drop(held).unstack(), ItemsModel(outcome.model)
    shipped = pd.DataFrame(model.predict(given), given.index, model.targets).stack()
    np.testing.assert_allclose(lines.prediction, shipped[held], atol=1e-4)
    errors = (shipped[held] - truth[held]).to_numpy()[::3]
    assert (summary["predicted"], summary["held_out"]) == (len(lines), len(errors))
    assert summary["models"]["blend"]["score"] == pytest.approx(np.sqrt(np.mean(errors**2)), abs=1e-4)
    assert not summary["scored_before_refit"]


def test_a_large_gate_is_hidden_whole_and_judged_on_a_sample(tmp_path):
    store = stored(tastes(1500), tmp_path)
    splitter = EntrySplitter(store.id_loaders(), np.array(store.columns.names, object), store.n_entries)
    judged, left = (~np.isnan(own.collect().to_dense()) for own in splitter.gate(store.table()))
    assert judged.sum() == pytest.approx(300, rel=0.2)
    assert store.n_entries - left.sum() == pytest.approx(0.05 * store.n_entries, rel=0.1)
    assert not (judged & left).any()


@pytest.mark.parametrize("count", [1, 3, 200])
def test_lists_are_the_sorted_unseen_items_with_ties_to_the_earlier(count):
    rng = np.random.default_rng(0)
    scores = rng.integers(60, size=(50, 200)).astype(np.float32)
    seen = rng.random(scores.shape) < np.linspace(0, 1, 50)[:, None]
    expected = [
        (row, item, rank)
        for row, order in enumerate(np.argsort(-scores, kind="stable"))
        for rank, item in enumerate(order[~seen[row, order]][:count], 1)
    ]
    found = highest_unseen(scores, Block.from_dense(np.where(seen, 1.0, np.nan)), count)
    assert list(zip(*found, strict=True)) == expected
