"""What parameter averaging costs the budgeted gradient methods, against one serial pass."""

from unittest.mock import patch

import numpy as np

from benchmarks.common import print_table
from benchmarks.digit_pairs import PAIRS, all_images, trial
from pvdask.budget import oracle
from pvdask.parallel import tasks

# A pair has about 12,600 training images, so these make 1, 2 and about 13 shards.
BLOCK_ROWS = (10**9, oracle.FEWEST_BLOCK_ROWS, 1024)


def main() -> None:
    images, labels = all_images()

    def median_error(name: str, block_rows: int) -> str:
        with patch.object(oracle, "FEWEST_BLOCK_ROWS", block_rows):
            calls = [(images, labels, pair, name, 0) for pair in PAIRS[::3]]
            return f"{np.median(tasks.run_each('fit-pairs', trial, calls), axis=0)[1]:.3f}"

    lines = ([name, *(median_error(name, rows) for rows in BLOCK_ROWS)] for name in ("aer", "aerr", "aelr"))
    print("Median squared error over 15 pairs of digits:\n")
    print_table(["method", "one serial pass", "2 shards (the default here)", "13 shards"], lines)


if __name__ == "__main__":
    main()
