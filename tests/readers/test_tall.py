"""Tables of many blocks, which workers write as they read them."""

import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pvdask._loops.chunks import extremes
from pvdask.exceptions import InputError, PvdaskWarning
from pvdask.io.readers import parquet, repeats, tabular
from pvdask.io.store import build_table
from pvdask.parallel import tasks
from tests.readers.reading import columns_of, read, write


def frame_of(n_rows):
    random = np.random.default_rng(0)
    values = random.normal(size=(n_rows, 3)).astype(np.float32)
    values[random.random(values.shape) < 0.5] = np.nan
    frame = pd.DataFrame(values, columns=list("abc"))
    return frame.assign(kind=random.choice(list("xyz"), n_rows), id=[f"row {n}" for n in range(n_rows)])


@pytest.mark.parametrize("kind", ["parquet", "csv", "ratings"])
def test_the_driver_gets_bytes_and_starts_tasks_by_the_block(kind, client, tmp_path, monkeypatch):
    monkeypatch.setattr(build_table, "rows_per_block", lambda n_rows, n_columns: 4_096)
    monkeypatch.setattr("pvdask.io.store.build_ratings.rows_per_block", lambda n_rows, n_columns: 4_096)
    monkeypatch.setattr(parquet, "_CELLS_A_PIECE", 5 * 10_000)
    monkeypatch.setattr(tabular, "PIECE_BYTES", 300_000)
    monkeypatch.setattr(repeats, "_IDS_A_BUCKET", 30_000)
    tally, really_submit, really_gather = Counter(), tasks.submit_each, tasks.gather

    def submit_each(name, function, calls, near=None):
        handles = really_submit(name, function, calls, near)
        tally["tasks"] += len(handles)
        return handles

    def gather(handles, label=None):
        results = really_gather(handles, label)
        tally["bytes"] += len(pickle.dumps(results))
        return results

    monkeypatch.setattr(tasks, "submit_each", submit_each)
    monkeypatch.setattr(tasks, "gather", gather)
    tallies = []
    for n_blocks in 4, 40:
        frame, options = frame_of(4_096 * n_blocks), {"id_column": "id"}
        if kind == "ratings":
            frame, options = frame[["id", "kind", "a"]].set_axis(["user", "item", "rating"], axis=1), {}
        content = frame.to_csv(index=False) if kind == "csv" else frame.to_parquet(row_group_size=5_000)
        tally.clear()
        store = read(write(tmp_path / str(n_blocks), content), **options)
        tallies.append(tally + Counter(manifest=len(store.manifest.to_bytes())))
        assert store.grid.n_blocks == n_blocks
        assert max(len(pickle.dumps(load)) for load in store.id_loaders()) < 600
    for name, most in {"tasks": 4, "bytes": 600, "manifest": 500}.items():
        assert 0 < (tallies[1][name] - tallies[0][name]) / 36 <= most, name


def test_the_store_does_not_depend_on_files_row_groups_or_workers(client, tmp_path, monkeypatch):
    frame = frame_of(5_000)
    monkeypatch.setattr(parquet, "_CELLS_A_PIECE", 5 * 300)
    for number, (start, stop) in enumerate(
        zip(range(0, 2_000, 100), [*range(100, 2_000, 100), 5_000], strict=True)
    ):
        part = frame[start:stop][frame.columns[:: 1 if number % 2 == 0 else -1]]
        write(tmp_path / f"parts/{number}.parquet", part.to_parquet(index=False))
    parts = read(tmp_path / "parts", id_column="id")
    expected = frame.drop(columns="id").astype(object).where(frame.notna(), None).to_dict("list")
    assert columns_of(parts) == expected
    assert pa.concat_arrays([load() for load in parts.id_loaders()]).to_pylist() == frame["id"].tolist()
    batches = [frame[:2_500], frame[2_400:]]
    for number, batch in enumerate(batches):
        source = write(
            tmp_path / f"{number}.csv", batch.astype(dict.fromkeys("abc", float)).to_csv(index=False)
        )
        appended = read(source, tmp_path / "appended", mode="append", id_column="id")
    assert appended.fingerprint == parts.fingerprint


def test_columns_of_numbers_are_read_once(tmp_path, monkeypatch):
    cells, really_read = Counter(), parquet.ParquetRows.column

    def column(rows, position):
        cells[position] += len(rows)
        return really_read(rows, position)

    monkeypatch.setattr(parquet.ParquetRows, "column", column)
    monkeypatch.setattr(tabular, "_SAMPLED_ROWS", 10)
    monkeypatch.setattr(parquet, "_CELLS_A_PIECE", 5 * 1_500)
    read(write(tmp_path / "t", frame_of(6_000).to_parquet(row_group_size=1_500)), drop=("id",))
    assert cells == {0: 6_010, 1: 6_010, 2: 6_010, 3: 12_010}


@pytest.mark.parametrize(
    ("first", "later", "layout", "value_type"),
    [
        (1.0, 0.1, "dense", "float64"),
        (1.0, 1e300, "dense", "float64"),
        (1.0, None, "sparse", "float32"),
        (None, 2.0, "dense", "float32"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_first_rows_unlike_the_others_change_nothing(first, later, layout, value_type, tmp_path, monkeypatch):
    monkeypatch.setattr(tabular, "_SAMPLED_ROWS", 100)
    values = [first] * 100 + [later] * 2_000
    store = read(write(tmp_path / "t", pd.DataFrame({"x": values}, dtype=float).to_parquet()))
    assert (columns_of(store), store.layout, store.grid.value_type) == ({"x": values}, layout, value_type)
    assert (
        len([file for file in store.location.files() if file.name[0] != "."]) == len(store.manifest.files) + 1
    )


def test_parquet_numbers_are_read_as_their_text_would_be(tmp_path):
    columns = {
        "single": pa.array([-0.0, None, float("nan"), -200, 1.5], pa.float32()),
        "half": pa.array(np.array([1, 2, 3, -200, 0.5], np.float16)),
        "whole": pa.array([2**24 + 1, None, 0, -200, 7]),
        "empty": pa.array([None] * 5, pa.float64()),
    }
    pq.write_table(pa.table(columns), tmp_path / "t")
    text = "single,half,whole,empty\n0,1,16777217,\n,2,,\n,3,0,\n,,,\n1.5,0.5,7,\n".replace(
        "\n,,,\n", "\n?,,,\n"
    )
    assert (
        read(tmp_path / "t", missing=("-200",)).fingerprint
        == read(write(tmp_path / "t.csv", text)).fingerprint
    )


def test_infinity_and_sentinels_in_a_late_row_group_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_CELLS_A_PIECE", 500)
    frame = pd.DataFrame({"x": np.arange(3_000.0) % 50 + 1})
    frame.loc[[600, 1_700, 2_900], "x"] = -200
    with pytest.warns(PvdaskWarning, match="-200 stands apart"):
        read(write(tmp_path / "t", frame.to_parquet(row_group_size=500)))
    frame.loc[2_222, "x"] = -np.inf
    with pytest.raises(InputError, match=r"row 2223: column 'x' holds numbers, but here it has '-inf'"):
        read(write(tmp_path / "t", frame.to_parquet(row_group_size=500)), tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_repeated_ids_are_found_across_pieces_and_buckets(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_CELLS_A_PIECE", 5 * 500)
    monkeypatch.setattr(repeats, "_IDS_A_BUCKET", 400)
    frame = frame_of(3_000)
    frame.loc[2_990:, "id"] = frame["id"][:10].tolist()
    with pytest.warns(PvdaskWarning, match=r"have the id ('row \d'(, )?){3} and 7 more"):
        read(write(tmp_path / "t", frame.to_parquet(row_group_size=500)), id_column="id")


@pytest.mark.parametrize("n_values", [1, 2, 3, 40])
def test_extremes_are_those_of_sorting(n_values):
    values = np.random.default_rng(n_values).integers(n_values, size=200) - 5.0
    distinct, counts = np.unique(values, return_counts=True)
    ends, tallies = extremes(np.insert(values, [0, 50], np.nan))
    for side, step in enumerate([1, -1]):
        assert (step * ends[side])[tallies[side] > 0].tolist() == distinct[::step][:2].tolist()
        assert tallies[side][tallies[side] > 0].tolist() == counts[::step][:2].tolist()
