import numpy as np
import pandas as pd
import pytest

from pvdask.io.inputs import as_table
from pvdask.preprocessing.profile import Profile


def patients(n_rows, seed):
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "weight": random.normal(75, 15, n_rows),
            "lab": np.where(random.random(n_rows) < 0.85, np.nan, random.lognormal(0, 1, n_rows)),
            "clinic": random.choice(["north", "south", "west"], n_rows),
            "street": [f"street {number}" for number in random.zipf(1.5, n_rows)],
            "id": [f"p{seed}-{number}" for number in range(n_rows)],
            "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 1000, n_rows), "D"),
        }
    )


NEW = patients(1000, 1)


@pytest.fixture(scope="module")
def profile():
    return Profile.of(as_table(patients(3000, 0)))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {}),
        ({"seen": pd.Timestamp("2022-11-01")}, {}),
        ({"weight": NEW.weight * 1.3}, {"shifted": ["weight"]}),
        ({"weight": NEW.weight * 1000}, {"shifted": ["weight"], "outlying": ["weight"]}),
        ({"weight": NEW.weight.mask(NEW.index == 7, 1e9)}, {"outlying": ["weight"]}),
        ({"weight": NEW.weight.mask(NEW.index % 2 == 0)}, {"gaps": ["weight"]}),
        ({"lab": np.nan}, {"gaps": ["lab"]}),
        ({"lab": NEW.lab.fillna(0)}, {"gaps": ["lab"], "shifted": ["lab"]}),
        ({"clinic": NEW.clinic.mask(NEW.index < 15, "east")}, {"unknown": ["clinic"]}),
        ({"clinic": "west"}, {"shifted": ["clinic"]}),
    ],
)
def test_a_change_is_found_in_its_column_alone(changes, expected, profile):
    drift = profile.compare(as_table(NEW.assign(**changes).iloc[:, ::-1], profile.columns))
    kinds = "unknown", "outlying", "gaps", "shifted"
    assert {kind: list(found) for kind in kinds if (found := getattr(drift, kind))} == expected
    assert bool(drift) == bool(expected)


def test_rows_are_flagged_for_their_own_cells(profile):
    clinic, weight = NEW.clinic.mask(NEW.index < 15, "east"), NEW.weight.mask(NEW.index % 2 == 0)
    table = as_table(NEW.assign(clinic=clinic, street="street 1", weight=weight), profile.columns)
    drift = profile.compare(table)
    assert drift.unknown == {"clinic": 15}
    np.testing.assert_array_equal(profile.flags(table, drift)["unknown_category"], NEW.index < 15)
    table = as_table(NEW.assign(weight=weight), profile.columns)
    np.testing.assert_array_equal(profile.flags(table, profile.compare(table))["shifted"], weight.isna())


@pytest.mark.filterwarnings("ignore:.*differ only in their spelling")
def test_held_out_rows_of_real_tables_raise_no_alarm(real_data):
    files, alarms = sorted((real_data / "tables").glob("*.parquet")), {}
    for file in files:
        frame = pd.read_parquet(file).drop(columns="target").sample(frac=1, random_state=0)[:8000]
        profile = Profile.of(as_table(frame[len(frame) // 4 :]))
        if drift := profile.compare(as_table(frame[: len(frame) // 4], profile.columns)):
            alarms[file.stem] = drift.sentences
    assert (len(files), alarms) == (19, {})
