"""What tests ask of a finished command."""

import pandas as pd


def assert_one_error(result, status, *phrases):
    assert result.returncode == status, result.stderr
    [message] = result.stderr.strip().splitlines()
    assert message.startswith("Error: ")
    assert all(phrase in message for phrase in phrases), message


def assert_same_predictions(out, other):
    found, expected = (pd.read_parquet(folder / "predictions.parquet") for folder in (out, other))
    assert expected["prediction"].nunique() > 10
    pd.testing.assert_frame_equal(found, expected, rtol=0, atol=1e-5)
