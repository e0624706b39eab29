import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import pvdask
from pvdask import InputError
from tests.samples.make_models import rows

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLES / "models-v1/svr", tmp_path / "model")


@pytest.mark.parametrize("name", ["ridge", "debiased", "budgeted", "noisy", "svr", "run"])
def test_a_model_of_format_1_predicts_as_it_did(name):
    expected = json.loads((SAMPLES / "models-v1/predictions.json").read_text())[name]
    found = pvdask.load_model(SAMPLES / "models-v1" / name).predict(rows()[:6])
    pd.testing.assert_frame_equal(pd.DataFrame(found.tolist()), pd.DataFrame(expected), atol=1e-5)


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-4] + b"oops")]
)
def test_a_damaged_array_is_named(folder, damage):
    file = min((folder / "arrays").iterdir())
    damage(file)
    with pytest.raises(InputError, match=f"damaged: arrays/{file.name}"):
        pvdask.load_model(folder)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 99', "version 99.*Upgrade"),
        ("karma-svr", "os.system", "checksum"),
        ("}", "", "cannot be read"),
    ],
)
def test_a_newer_or_altered_manifest_is_refused(folder, old, new, message):
    (folder / "model.json").write_text((folder / "model.json").read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        pvdask.load_model(folder)


def test_saving_replaces_a_model_but_not_a_users_files(folder):
    other = pvdask.load_model(SAMPLES / "models-v1/debiased")
    other.save(folder)
    assert isinstance(pvdask.load_model(folder), pvdask.AveragedSGDRegressor)
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="overwrite=True"):
        other.save(folder)
    other.save(folder, overwrite=True)
    assert (folder / "notes.txt").read_text() == "mine"
