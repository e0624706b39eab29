"""Programs written against a release keep working: its names and flags stay."""

import json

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
        # A parameter that was required may have gained a default.
        required = {own[0]: own[2] for own in parameters if "_empty" in own[2]}
        found[name] = [[own, kind, required.get(own, default)] for own, kind, default in found[name]]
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
