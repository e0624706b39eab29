"""Write the samples of models that do more than predict: python -m tests.samples.make_answers"""

import json
from pathlib import Path

import numpy as np

import pvdask
from pvdask.io.serialization import FORMAT_VERSION
from tests.rigs.tastes import niches

ROWS = np.array([[0.5, np.nan, np.nan], [np.nan, -1, 2]])


def answers(folder):
    auto, imputer, recommender = (
        pvdask.load_model(folder / own) for own in ("auto", "imputer", "recommender")
    )
    found = {
        "intervals": auto.predict_interval(ROWS, 0.8),
        "shares": auto.explain(ROWS),
        "gains": auto.expected_gain(ROWS).fillna(-1),
        "importances": auto.column_importances_,
        "filled": imputer.transform(ROWS),
        "list": recommender.recommend(user=1, top=3)[["target", "score"]],
    }
    return {name: np.array(own, float).round(6).tolist() for name, own in found.items()}


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"answers-v{FORMAT_VERSION}")
    assert not folder.exists(), "a released format's sample must not change"
    rng = np.random.default_rng(0)
    complete = rng.normal(size=(120, 3)) + rng.normal(size=(120, 1))
    X = np.where(rng.random(complete.shape) < 0.2, np.nan, complete)
    pvdask.AutoRegressor(models=["sgd", "constant"]).fit(X, complete @ [1, 2, 3]).save(folder / "auto")
    pvdask.Imputer().fit(X).save(folder / "imputer")
    pvdask.Recommender().fit(niches(60).drop(columns="rating").query("item < 30")).save(
        folder / "recommender"
    )
    (folder / "expected.json").write_text(json.dumps(answers(folder)) + "\n")
