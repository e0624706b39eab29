import json

import numpy as np
import pytest

import pvdask
from pvdask.io.location import Location
from pvdask.model_selection.splitters import RowSplitter
from pvdask.workflow.registry import Registry
from tests.rigs.commands import QUICK_KERNEL, by_id, invoke, patients

FRAME = patients(900).drop(columns="outcome")
GATED = RowSplitter(0).gate(by_id(FRAME.id))


@pytest.fixture
def retrain(shared_cluster, tmp_path):
    def run(frame, *flags, registry="registry"):
        frame.to_csv(tmp_path / "data.csv", index=False)
        settings = "--target", "level", "--id", "id", *QUICK_KERNEL, "--effort", "0.01"
        places = "--registry", tmp_path / registry, "--out", tmp_path / "out"
        invoke(shared_cluster, "fit", tmp_path / "data.csv", *settings, *places, *flags)
        return json.loads((tmp_path / "out/metrics.json").read_text())

    return run


def test_a_batch_warm_starts_and_a_repeat_changes_nothing(retrain, tmp_path, capsys):
    assert retrain(FRAME[:700])["retraining"]["promoted"]
    second = retrain(FRAME[700:], "--ingest", "append")
    assert second["data"]["rows"] == 900
    assert second["targets"]["level"]["warm_start"]
    assert [(v["version"], v["current"]) for v in second["retraining"]["history"]] == [
        ("v0001", False),
        ("v0002", True),
    ]
    capsys.readouterr()
    assert retrain(FRAME[700:], "--ingest", "append") == second
    assert "Nothing new" in capsys.readouterr().out
    np.testing.assert_array_equal(
        *(pvdask.load_model(tmp_path / name).predict(FRAME) for name in ("registry", "out/model"))
    )


def test_a_worse_candidate_is_kept_but_not_promoted(retrain, tmp_path):
    retrain(FRAME)
    before = pvdask.load_model(tmp_path / "registry").predict(FRAME)
    account = retrain(FRAME.assign(level=FRAME.level.where(GATED, -FRAME.level)))["retraining"]
    assert not account["promoted"]
    scores = account["history"][1]["scores"]["level"]
    assert scores["candidate"] > 2 * scores["current"]
    np.testing.assert_array_equal(pvdask.load_model(tmp_path / "registry").predict(FRAME), before)


def test_no_version_trains_on_the_gate(retrain, tmp_path):
    retrain(FRAME, registry="one")
    retrain(FRAME.assign(level=FRAME.level.mask(GATED, 3), a=FRAME.a.mask(GATED, 5)), registry="two")
    np.testing.assert_array_equal(
        *(pvdask.load_model(tmp_path / name).predict(FRAME) for name in ("one", "two"))
    )


def test_a_missed_promotion_is_made_up_but_a_rollback_stands(retrain, tmp_path, monkeypatch):
    retrain(FRAME[:800])
    with monkeypatch.context() as patch:
        patch.setattr(Registry, "promote", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            retrain(FRAME)
    registry = Registry(Location.of(tmp_path / "registry"))
    retrain(FRAME)
    assert registry.current().name == "v0002"
    registry.rollback()
    retrain(FRAME)
    assert registry.current().name == "v0001"
