import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner

from pvdask.cli.stores import simulate as command
from pvdask.datasets import synthetic_table
from pvdask.datasets.simulate import TRUTH, is_simulated, simulate, simulate_table
from pvdask.exceptions import InputError
from pvdask.io.location import Location
from pvdask.io.readers.ingest import ingest
from pvdask.io.store.options import ReadOptions


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(synthetic_table, "ROWS_A_PART", 3_000)


def written(folder):
    return pd.read_parquet(folder), pd.read_parquet(folder / TRUTH)


def test_a_table_has_six_factors_half_its_cells_and_the_truth_apart(tmp_path):
    folder = Location.of(tmp_path / "tall")
    simulate_table(folder, rows=20_000)
    frame, truth = written(folder.path)
    features = frame.drop(columns="target")
    assert frame.shape == (20_000, 31)
    assert set(frame.dtypes) == {np.dtype("float32")}
    assert features.isna().mean().between(0.48, 0.52).all()
    assert truth["row"].tolist() == np.flatnonzero(frame["target"].isna()).tolist()
    assert 900 < truth["target"].count() == len(truth) < 1_100
    spectrum = np.linalg.eigvalsh(features.cov())[::-1]
    assert spectrum[5] > 4 * spectrum[6]
    assert not frame.duplicated().any()
    assert is_simulated(folder)

    store = ingest(folder, Location.of(tmp_path / "store"), ReadOptions())
    np.testing.assert_array_equal(store.table().collect().to_dense(), frame.to_numpy())
    loaded = [pickle.loads(pickle.dumps(load))() for load in store.id_loaders()]
    assert [len(ids) for ids in loaded] == [part.n_rows for part in store.table().parts]
    assert pa.concat_arrays(loaded).to_pylist() == store.row_ids().tolist()


def test_the_seed_fixes_the_files_and_overwriting_leaves_no_earlier_part(tmp_path):
    contents = []
    for name, seed in ("a", 1), ("b", 1), ("c", 2):
        simulate_table(Location.of(tmp_path / name), rows=7_000, classes=5, seed=seed)
        contents.append([file.read_bytes() for file in sorted((tmp_path / name).glob("*.parquet"))])
    assert contents[0] == contents[1] != contents[2]
    shares = written(tmp_path / "a")[0]["target"].value_counts(normalize=True)
    assert len(shares) == 5
    assert shares.min() > 0.1
    with pytest.raises(InputError, match="--overwrite"):
        simulate_table(Location.of(tmp_path / "a"), rows=10)
    simulate_table(Location.of(tmp_path / "a"), rows=10, overwrite=True)
    assert len(written(tmp_path / "a")[0]) == 10


def test_tables_and_ratings_replace_each_other(tmp_path):
    folder = Location.of(tmp_path)
    simulate(folder, rows=5, columns=2, ratings=6)
    simulate_table(folder, rows=10, overwrite=True)
    assert len(pd.read_parquet(tmp_path)) == 10
    assert is_simulated(folder / "part-00000.parquet")
    simulate(folder, rows=5, columns=2, ratings=6, overwrite=True)
    assert {file.name for file in folder.files()} == {
        "combined_data_1.txt",
        "movie_titles.csv",
        "simulated.json",
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--table --ratings 5", "for ratings"),
        ("--classes 3 --columns 2 --ratings 5", "Add --table"),
        ("--columns 2", "Missing option '--ratings'"),
    ],
)
def test_flags_of_tables_and_ratings_do_not_mix(tmp_path, flags, message):
    result = CliRunner().invoke(command, [str(tmp_path / "out"), "--rows", "10", *flags.split()])
    assert result.exit_code == 2
    assert message in result.output
