"""Write the sample of today's model of every item: python -m tests.samples.make_items_model"""

import json
import tempfile
from pathlib import Path

from pvdask.io.location import Location
from pvdask.io.readers.ingest import ingest
from pvdask.io.serialization import FORMAT_VERSION
from pvdask.io.store.options import ReadOptions
from pvdask.recommender.items_model import ItemsModel
from pvdask.workflow.fit_items import learn_items
from pvdask.workflow.settings import ModelSettings, RunSettings
from tests.rigs.tastes import niches

if __name__ == "__main__":
    folder = Path(__file__).with_name(f"model-items-v{FORMAT_VERSION}")
    assert not folder.exists(), "a released format's sample must not change"
    settings = RunSettings("sample", "", model=ModelSettings(effort=0.01, centres=30))
    with tempfile.TemporaryDirectory() as scratch:
        niches(300).query("item < 12").to_csv(f"{scratch}/ratings.csv", index=False)
        store = ingest(Location.of(scratch) / "ratings.csv", Location.of(scratch) / "store", ReadOptions())
        model = ItemsModel(learn_items(store, settings, None, None, Location.of(scratch)).model)
    model.save(folder / "model")
    ratings = {"1": 5, "2": 1.5, "4": 3}
    expected = {"ratings": ratings, "predictions": model.predict(ratings)[0].round(6).tolist()}
    expected["list"] = model.recommend(ratings, 3).target.tolist()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
