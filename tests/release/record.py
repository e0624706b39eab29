"""What a release promises, as plain values: python -m tests.release.record

Run it on a release, once. Its files are then kept as they are, beside those of earlier releases.
"""

import inspect
import json
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd

import pvdask
from pvdask.cli.main import commands
from tests.rigs.commands import invoke, results
from tests.support import worker_cluster

SAMPLES = Path(__file__).parents[1] / "samples"
PIPELINES = ("jester", "mnist", "movielens", "netflix")
_PAPER = "--kernel=paper", "--degree=2"
_RATINGS = (
    "--kernel=scaling=centred,centre_rows=true,cosine=0.5,overlap=cosine,mask_weight=0.7,mean_weight=0.2,"
    "base=linear,power=3,gamma=0.5,factors=0,steps=0,patterns=0,relevance=0,rarity=0,link=false"
)
RUNS = {
    "number": ("table", "--target=level", "--id=id", "--drop=ill", "--model=karma-svr", "--C=0.3", *_PAPER),
    "blend": ("table", "--target=level", "--drop=id", "--model=karma-ridge", "--model=sgd", *_PAPER),
    "classes": ("table", "--target=ill", "--id=id", "--drop=level", "--model=karma-svc", "--C=1", *_PAPER),
    "budget": ("table", "--target=level", "--id=id", "--drop=ill", "--budget=3", "--seed=4"),
    "item": ("ratings", "--target=3", "--task=regression", "--model=karma-ridge", "--degree=2", _RATINGS),
    "every item": ("ratings", "--target=all", "--top=2", "--model=karma-ridge", "--degree=2", "--alpha=1"),
}


def _waves(count, *rates):
    """Stands in for random numbers, so that no library's version can change the data."""
    return np.sin(np.arange(1, count + 1)[:, None] ** 1.5 * rates)


def _table():
    values = _waves(240, 1, 2, 3, 5).round(2)
    level = (values @ [1, -1, 0.5, 0] + 0.3 * _waves(240, 7)[:, 0]).round(2)
    frame = pd.DataFrame(np.where(_waves(240, 11, 13, 17, 19) < 0.8, values, np.nan), columns=list("abcd"))
    frame = frame.assign(id=[f"p{row:03}" for row in range(240)], ward=np.tile(["east", "west"], 120))
    frame = frame.assign(level=level, ill=np.where(level > 0.3, "yes", "no"))
    frame.loc[::12, ["level", "ill"]] = None
    return frame


def _ratings():
    stars = np.clip(np.round(3 + 1.2 * _waves(150, 1, 2) @ _waves(12, 3, 5).T), 1, 5)
    users, items = np.nonzero(_waves(150, *range(7, 19)) < 0.9)
    return pd.DataFrame({"user": users + 1, "item": items + 1, "rating": stars[users, items]})


def _parameters(function):
    return [
        [name, own.kind.name, repr(own.default)]
        for name, own in inspect.signature(function).parameters.items()
    ]


def _methods(cls):
    return {
        name: _parameters(member)
        for name, member in inspect.getmembers(cls, inspect.isfunction)
        if not name.startswith(("_", "set_", "get_")) and member.__module__.startswith("pvdask")
    }


def signatures():
    found = {}
    for name in pvdask.__all__:
        member = getattr(pvdask, name)
        is_error = inspect.isclass(member) and issubclass(member, Exception)
        found[name] = [] if is_error else _parameters(member)
        if inspect.isclass(member) and not is_error:
            found |= {f"{name}.{method}": own for method, own in _methods(member).items()}
    for name, folder in [("run", "models-v1/run"), ("every item", "model-items-v1/model")]:
        methods = _methods(type(pvdask.load_model(SAMPLES / folder)))
        found |= {f"{name}.{method}": own for method, own in methods.items()}
    return found


def flags():
    """Each command's flags and arguments, with their choices."""
    found = {name: commands.get_command(None, name) for name in commands.list_commands(None)}
    found |= {f"pipelines.{name}": getattr(import_module(f"pipelines.{name}"), name) for name in PIPELINES}
    return {
        name: {flag: list(getattr(own.type, "choices", [])) for own in command.params for flag in own.opts}
        for name, command in found.items()
    }


def _keys(node, path=""):
    if isinstance(node, dict):
        return {
            own for key, value in node.items() for own in (f"{path}/{key}", *_keys(value, f"{path}/{key}"))
        }
    return {own for item in node for own in _keys(item, path)} if isinstance(node, list) else set()


def outputs(cluster, name, folder):
    source, *words = RUNS[name]
    # The recorded lists are those by predicted rating.
    words += ["--rank-by=rating"] * ("--top=2" in words)
    (_table() if source == "table" else _ratings()).to_csv(folder / "data.csv", index=False)
    invoke(cluster, "fit", folder / "data.csv", *words, "--quiet", "--out", folder / "out")
    metrics = results(folder / "out")[0]
    [target] = metrics["targets"].values()
    files = {file.name: pd.read_parquet(file)[:20] for file in (folder / "out").glob("*.parquet")}
    return {
        "keys": sorted(_keys(metrics)),
        "measure": target["measure"],
        "scores": {model: own["score"] for model, own in target["models"].items()},
        "files": {file: frame.round(6).to_dict("list") for file, frame in files.items()},
    }


if __name__ == "__main__":
    destination = SAMPLES / f"release-{pvdask.__version__}"
    destination.mkdir()
    with worker_cluster(1) as started:
        runs = {name: outputs(started, name, Path(tempfile.mkdtemp())) for name in RUNS}
    for file, content in {"signatures": signatures(), "flags": flags(), "runs": runs}.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (destination / f"{file}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
