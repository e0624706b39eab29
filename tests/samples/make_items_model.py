"""Write the sample of today's model of every item: python -m tests.samples.make_items_model"""

import json
import tempfile
from pathlib import Path

import pvdask
from pvdask.cli.main import commands
from pvdask.core.saving import FORMAT_VERSION
from tests.rigs.tastes import tastes

if __name__ == "__main__":
    folder = Path(__file__).with_name(f"model-items-v{FORMAT_VERSION}")
    assert not folder.exists(), "a released format's sample must not change"
    with tempfile.TemporaryDirectory() as scratch:
        tastes(60, 6, seen=0.8).to_csv(f"{scratch}/ratings.csv", index=False)
        flags = ["--target", "all", "--effort", "0.01", "--centres", "30", "--workers", "1"]
        commands.main(
            ["fit", f"{scratch}/ratings.csv", *flags, "--out", f"{scratch}/out"], standalone_mode=False
        )
        model = pvdask.load_model(f"{scratch}/out")
    model.save(folder / "model")
    ratings = {"1": 5, "2": 1.5, "4": 3}
    expected = {"ratings": ratings, "predictions": model.predict(ratings)[0].round(6).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
