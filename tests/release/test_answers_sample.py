import json
from pathlib import Path

import numpy as np

from tests.samples.make_answers import answers


def test_the_sample_of_format_2_still_gives_its_answers():
    folder = Path(__file__).parents[1] / "samples/answers-v2"
    found = answers(folder)
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-3, err_msg=name)
