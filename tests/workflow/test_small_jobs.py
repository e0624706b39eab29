"""A small job starts no cluster unless one is asked for, and gives what a cluster would."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import pvdask
from pvdask import InputError
from pvdask.cli.main import commands
from pvdask.data.table import FEW_ROWS
from pvdask.io.inputs import as_table
from pvdask.workflow import sources
from tests.rigs.commands import QUICK_KERNEL, invoke, patients
from tests.support import worker_cluster

FRAME = patients(300).drop(columns="outcome")
FLAGS = "--target=level", "--id=id", *QUICK_KERNEL, "--effort=0.01"


@pytest.fixture(scope="module")
def night(shared_cluster, tmp_path_factory):
    """A folder with data.csv, and a registry that has been trained on it."""
    folder = tmp_path_factory.mktemp("night")
    FRAME.to_csv(folder / "data.csv", index=False)
    invoke(shared_cluster, *fit_in(folder))
    return folder


def fit_in(folder):
    return "fit", f"{folder}/data.csv", *FLAGS, f"--registry={folder}/registry"


def predict_in(folder, out):
    return "predict", f"{folder}/registry", f"{folder}/data.csv", f"--out={out}"


def test_a_small_file_is_predicted_without_a_cluster(night, shared_cluster, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "pvdask", *predict_in(night, tmp_path / "here.csv")]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Wrote 300 predictions" in result.stdout
    assert "distributed" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    invoke(shared_cluster, *predict_in(night, tmp_path / "there.csv"))
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / name) for name in ("here.csv", "there.csv")))


def test_a_large_file_gets_a_cluster_unasked(night, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sources, "_SMALL_BYTES", 100)
    monkeypatch.setattr("pvdask.parallel.cluster.local.CPU_COUNT", 1)
    commands.main(predict_in(night, tmp_path / "out.csv"), standalone_mode=False)
    assert "Dashboard" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["large and untouched", "small and written again"])
def test_a_night_with_nothing_new_starts_no_cluster(night, source, monkeypatch, capsys):
    if source.startswith("large"):
        monkeypatch.setattr(sources, "_SMALL_BYTES", 100)
    else:
        FRAME.to_csv(night / "data.csv", index=False)
    commands.main(fit_in(night), standalone_mode=False)
    said = capsys.readouterr().out
    assert "Nothing new" in said
    assert "Dashboard" not in said


def test_a_night_with_new_rows_gets_a_cluster(shared_cluster, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("pvdask.parallel.cluster.local.CPU_COUNT", 1)
    FRAME[:200].to_csv(tmp_path / "data.csv", index=False)
    invoke(shared_cluster, *fit_in(tmp_path))
    FRAME[200:].to_csv(tmp_path / "data.csv", index=False)
    capsys.readouterr()
    commands.main([*fit_in(tmp_path), "--ingest=append"], standalone_mode=False)
    said = capsys.readouterr().out
    assert "Dashboard" in said
    assert "Version v0002" in said
    assert pvdask.open_store(tmp_path / "registry/store").sizes["row"] == 300


def test_workers_too_small_to_fit_are_refused_before_any_work(night, tmp_path):
    with worker_cluster(1, "380MB") as cluster, pytest.raises(InputError, match=r"memory.*--memory-limit"):
        invoke(cluster, "fit", night / "data.csv", *FLAGS, "--out", tmp_path)
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize(
    "model", [pvdask.KarmaRidge(kernel="paper", degree=2), pvdask.KarmaRidge(kernel="learned", effort=0.01)]
)
def test_a_row_alone_is_predicted_as_among_many_and_sends_no_task(model, shared_cluster):
    X = FRAME.drop(columns=["id", "level"])
    together = model.fit(X, FRAME.level).predict(X)
    with shared_cluster.get_client():
        before = shared_cluster.scheduler.n_tasks
        alone = [model.predict(X.iloc[[place]])[0] for place in range(6)]
        assert shared_cluster.scheduler.n_tasks == before
    np.testing.assert_allclose(alone, together[:6], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([1.5, np.nan, 3], dtype=np.float32),
        pd.Series([True, False, True]),
        pd.Series([2**60, 0, -1]),
        pd.Series([1, None, 3], dtype="Int64"),
        pd.Series(["b", None, "a"], dtype="string"),
        pd.Series(["b", np.nan, 7], dtype=object),
        pd.Series([2.5, None, 7], dtype=object),
        pd.Series([None, None, None], dtype=object),
        pd.Series(["b", None, "a"], dtype="category"),
        pd.Series([10, None, 2], dtype="category"),
        pd.Series([10, 3, 2], dtype="category"),
        pd.Series([True, None, False], dtype="category"),
        pd.Series(pd.to_datetime(["2020-01-01", None, "2021-05-06"])),
    ],
    ids=lambda column: str(column.dtype),
)
def test_a_few_rows_are_read_as_many_are(column):
    few = pd.DataFrame({"x": column, "y": np.float32([0.1, np.nan, 0])})
    tables = as_table(few), as_table(pd.concat([few] * FEW_ROWS))
    assert tables[0].columns == tables[1].columns
    np.testing.assert_array_equal(*(table.collect().to_dense()[:3] for table in tables), strict=True)
