import json

import numpy as np
import pandas as pd
import pytest

from pvdask import load_model
from tests.readers.test_idx import idx_bytes
from tests.support import run_module


@pytest.fixture
def simulated_digits(tmp_path):
    """Digit n is a noisy 5 × 5 image whose line n is bright."""
    generator = np.random.default_rng(0)
    for part, count in ("train", 1500), ("t10k", 300):
        labels = generator.integers(0, 3, count).astype("u1")
        images = generator.integers(0, 150, (count, 5, 5)).astype("u1")
        images[np.arange(count), labels] += 100
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(idx_bytes(images))
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    return tmp_path


def test_the_experiment_writes_its_curves_pictures_and_model(simulated_digits, shared_cluster):
    out = simulated_digits / "run"
    flags = "--digits", 2, 0, "--budget", 3, "--runs", 2, "--cluster", shared_cluster.scheduler_address
    result = run_module("pipelines.mnist", "--source", simulated_digits, "--out", out, *flags)
    assert (result.returncode, result.stderr) == (0, "")
    assert "adaptive (the default)" in result.stdout
    curves = json.loads((out / "metrics.json").read_text())["curves"]
    for method in "baseline", "aer", "adaptive":
        assert all(point["pixels_read"] <= 3 * point["images"] for point in curves[method])
        assert curves[method][-1]["squared_error"] < curves[method][0]["squared_error"]
    for method in "ridge", "lasso":
        assert curves[method][-1]["pixels_read"] == pytest.approx(
            curves["adaptive"][-1]["pixels_read"], abs=25
        )
    assert curves["adaptive"][-1]["error"] < 0.05
    assert all((out / name).read_bytes().startswith(b"\x89PNG") for name in ("curves.png", "digits.png"))
    assert (out / "report.html").read_text().count("data:image/png") == 2
    assert set(pd.read_parquet(out / "predictions.parquet")["prediction"]) == {0, 2}
    assert load_model(out / "model").reads_.max() == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [(("--digits", 1, 1), "twice"), (("--digits", 1, 7), "0 images of 7"), (("--budget", 1), "--budget")],
)
def test_bad_flags_give_one_message(simulated_digits, flags, message):
    result = run_module(
        "pipelines.mnist", "--source", simulated_digits, "--out", simulated_digits / "run", *flags
    )
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not (simulated_digits / "run").exists()
