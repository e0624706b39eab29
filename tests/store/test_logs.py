"""A store of events keeps each event, and what further columns say of items and users."""

import numpy as np
import pandas as pd
import pytest

from pvdask.io.location import Location
from pvdask.io.readers.ingest import ingest
from pvdask.io.store.options import ReadOptions
from pvdask.io.store.rewriting import erase_rows
from pvdask.io.store.store import Store
from tests.rigs.tastes import customers, orders, products

LINES = orders(1100, 40).merge(products()).merge(customers(1100)).sort_values("time", ignore_index=True)
LINES = LINES.assign(till=np.resize(list("abc"), len(LINES)), quantity=1 + LINES.index % 3)
OPTIONS = ReadOptions(expect=("all",))


def stored(frame, tmp_path, name="store", **how):
    frame.to_csv(tmp_path / "lines.csv", index=False)
    return ingest(Location.of(tmp_path / "lines.csv"), Location.of(tmp_path / name), OPTIONS, **how)


def assert_holds(store, lines, hide=()):
    store.verify()
    log, days = (store.table(hide, dates, log=True).collect() for dates in (False, True))
    times = np.rint(days.values * 86_400).astype("datetime64[s]")
    found = zip(
        store.row_ids()[log.entry_rows],
        np.array(store.columns.names)[log.indices],
        times,
        log.values,
        strict=True,
    )
    expected = zip(
        lines.customer, lines.sku, lines.time.to_numpy("datetime64[s]"), lines.quantity, strict=True
    )
    assert sorted(found) == sorted(expected)
    assert sorted(store.table(hide).collect().values) == sorted(
        lines.groupby(["customer", "sku"]).quantity.sum()
    )


@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_events_survive_batches_copies_layers_and_erasure(tmp_path, layout):
    is_late = (LINES.customer == "c5") & LINES.duplicated(["customer", "sku"])
    stored(LINES[~is_late], tmp_path, layout=layout)
    store = stored(LINES[is_late], tmp_path, layout=layout, mode="append")
    assert_holds(store, LINES)
    assert store.fingerprint == stored(LINES[::-1], tmp_path, "whole").fingerprint
    assert_holds(ingest(store.location, Location.of(tmp_path / "copy"), OPTIONS), LINES)
    item = LINES.sku[is_late].iloc[0]
    store.add_layer("probe", [list(store.row_ids()).index("c5")], [store.columns.names.index(item)])
    assert_holds(store, LINES[(LINES.customer != "c5") | (LINES.sku != item)], ["probe"])
    erase_rows(store, ["c5"])
    assert_holds(store := Store.open(store.location), LINES[LINES.customer != "c5"])
    assert len(store.users()) == 1099


def test_a_batch_keeps_the_stores_attributes_and_updates_them(tmp_path):
    store = stored(LINES, tmp_path)
    assert (store.manifest.item_attributes, store.manifest.attributes) == (
        ["name", "aisle", "price"],
        ["segment"],
    )
    batch = LINES[LINES.customer == "c1"][:2].assign(
        sku=["P0", "P99"], name=["Renamed", "New"], aisle=[None, "toys"]
    )
    store = stored(batch, tmp_path, mode="append")
    items = store.items().to_pandas().set_index("")
    assert items.loc[["P0", "P99"], ["name", "aisle"]].to_numpy().tolist() == [
        ["Renamed", "fruit"],
        ["New", "toys"],
    ]
    assert (store.titles["P0"], store.manifest.attributes) == ("Renamed", ["segment"])


def test_the_word_all_in_a_title_does_not_make_spaces_the_separator(tmp_path):
    lines = LINES[:200].assign(name=lambda own: own.name.str.replace("Value", "Value ALL"))
    assert_holds(stored(lines, tmp_path), lines)


def test_films_are_described_by_the_file_beside_their_ratings(tmp_path):
    (tmp_path / "ratings.dat").write_text("1::1::5::978300760\n1::2::3::978302109\n2::1::4::978301968\n")
    (tmp_path / "movies.dat").write_text("1::One (1995)::Comedy|War\n2::Two::Drama\n3::Unrated (2000)::War\n")
    store = ingest(Location.of(tmp_path / "ratings.dat"), Location.of(tmp_path / "store"), OPTIONS)
    expected = {
        "": ["1", "2", "3"],
        "title": ["One (1995)", "Two", "Unrated (2000)"],
        "year": ["1995", "", "2000"],
    }
    pd.testing.assert_frame_equal(
        store.items().to_pandas(), pd.DataFrame(expected | {"genres": ["Comedy|War", "Drama", "War"]})
    )


def test_a_note_on_each_order_is_no_title_and_dropped_columns_leave_the_store(tmp_path):
    store = stored(
        LINES.assign(description=[f"note {n}" for n in LINES.index]).drop(columns="name"), tmp_path, "noted"
    )
    assert (store.titles, store.manifest.item_attributes) == ({}, ["aisle", "price"])
    stored(LINES, tmp_path)
    LINES[:3].to_csv(tmp_path / "batch.csv", index=False)
    options = ReadOptions(expect=("all",), drop=("name", "segment"))
    store = ingest(
        Location.of(tmp_path / "batch.csv"), Location.of(tmp_path / "store"), options, mode="append"
    )
    assert (store.titles, store.manifest.item_attributes, store.users()) == ({}, ["aisle", "price"], None)
