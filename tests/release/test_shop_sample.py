"""A shop's store and model, as a release wrote them, open whole."""

import json

import pytest

import pvdask
from pvdask.io.location import Location
from pvdask.io.store.store import Store
from tests.release.record import SAMPLES
from tests.samples.make_shop import answers


@pytest.mark.parametrize("folder", sorted(SAMPLES.glob("shop-v*")), ids=lambda folder: folder.name)
def test_it_keeps_its_events_attributes_and_lists(folder):
    expected, store = (
        json.loads((folder / "expected.json").read_text()),
        Store.open(Location.of(folder / "store")),
    )
    store.verify()
    assert len(store.table(log=True).collect().values) == expected["events"] > store.n_entries
    assert (store.items().column_names[1:], store.users().column_names[1:]) == (["aisle"], ["segment"])
    found = answers(pvdask.load_model(folder / "model"))
    assert found == [[item, pytest.approx(score, abs=1e-5), why] for item, score, why in expected["lists"]]
