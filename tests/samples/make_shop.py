"""Write the samples of a shop's store and model in today's format: python -m tests.samples.make_shop"""

import json
import tempfile
from pathlib import Path

import pvdask
from pvdask.io.location import Location
from pvdask.io.readers.ingest import ingest
from pvdask.io.serialization import FORMAT_VERSION
from pvdask.io.store.options import ReadOptions
from tests.rigs.tastes import customers, orders, products


def answers(model):
    grown = model.with_items(products(84)[80:])
    lists = [
        model.recommend(user="c1", top=3),
        model.recommend(user="c2", top=12),
        model.recommend(users=customers(1).assign(customer="new"), top=3),
        grown.recommend(user="c3", items=products(84).sku[80:]),
    ]
    return [[line.target, line.score, str(line.because)] for own in lists for line in own.itertuples()]


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"shop-v{FORMAT_VERSION}")
    assert not folder.exists(), "a released format's sample must not change"
    lines = orders(24, 120).merge(products()[["sku", "aisle"]]).merge(customers())
    with tempfile.TemporaryDirectory() as scratch:
        lines.to_csv(f"{scratch}/orders.csv", index=False)
        source, options = Location.of(scratch) / "orders.csv", ReadOptions(expect=("all",))
        ingest(source, Location.of(folder / "store"), options, layout="sparse")
    (model := pvdask.Recommender(effort=1e-6).fit(folder / "store")).save(folder / "model")
    (folder / "expected.json").write_text(json.dumps({"events": len(lines), "lists": answers(model)}) + "\n")
    for lock in folder.glob("*/.*.lock"):
        lock.unlink()
