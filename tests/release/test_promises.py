"""Programs written against a release keep working: its names, flags, columns, keys and results stay."""

import json

import pandas as pd
import pytest

from tests.release import record

pytestmark = pytest.mark.parametrize(
    "release", sorted(record.SAMPLES.glob("release-*")), ids=lambda folder: folder.name
)


def promised(release, name):
    return json.loads((release / f"{name}.json").read_text())


def test_every_call_still_binds(release):
    found = record.signatures()
    for name, parameters in promised(release, "signatures").items():
        positional = [own for own in parameters if own[1] != "KEYWORD_ONLY"]
        assert found[name][: len(positional)] == positional, name
        assert all(own in found[name] for own in parameters), name
        added = [own for own in found[name] if own not in parameters]
        assert all("_empty" not in default for _, _, default in added), name


def test_every_flag_and_choice_is_still_taken(release):
    found = record.flags()
    for command, flags in promised(release, "flags").items():
        for flag, choices in flags.items():
            assert set(choices) <= set(found[command][flag]), (command, flag)


@pytest.fixture(scope="module", params=record.RUNS)
def run(request, shared_cluster, tmp_path_factory):
    return request.param, record.outputs(shared_cluster, request.param, tmp_path_factory.mktemp("run"))


def test_a_run_writes_what_it_did(release, run):
    name, found = run
    expected = promised(release, "runs")[name]
    assert set(expected["keys"]) <= set(found["keys"])
    assert found["measure"] == expected["measure"]
    assert found["scores"] == pytest.approx(expected["scores"], abs=1e-4)
    for file, columns in expected["files"].items():
        if release.name == "release-0.1.0" and name != "every item":
            # Its intervals had one width for all rows, and so covered some kinds of row far too seldom.
            columns = {key: own for key, own in columns.items() if key not in ("lower", "upper")}
        assert set(expected["files"][file]) <= set(found["files"][file])
        frame = pd.DataFrame(found["files"][file])
        assert list(frame.columns[:3]) == ["row", "target", "prediction"]
        pd.testing.assert_frame_equal(frame[list(columns)], pd.DataFrame(columns), rtol=0, atol=1e-4)
