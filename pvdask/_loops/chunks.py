"""The passes over a table's values and ids on their way into a store's chunks."""

import numpy as np

from pvdask._loops.jit import jit


@jit
def add_by_bit(values: np.ndarray, bitmap: np.ndarray, offset: int, addends: np.ndarray) -> np.ndarray:
    """Each value plus addends[its bit in Arrow's bitmap]. A branch on random gaps would be mispredicted."""
    sums = np.empty(len(values), values.dtype)
    for row in range(len(values)):
        bit = np.uint64(row + offset)
        sums[row] = (
            values[row] + addends[(bitmap[bit >> np.uint64(3)] >> (bit & np.uint64(7))) & np.uint64(1)]
        )
    return sums


@jit
def expand(indptr: np.ndarray, indices: np.ndarray, values: np.ndarray, dense: np.ndarray) -> None:
    """Write compressed sparse rows into the top left of `dense`."""
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            dense[row, np.uint32(indices[entry])] = values[entry]


@jit
def extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two lowest and the two highest values, and how often each comes. NaN is passed over."""
    # The highest are kept negated, so that both ends are found alike.
    ends, counts = np.full((2, 2), np.inf), np.zeros((2, 2), np.int64)
    low, high = np.inf, -np.inf
    for value in values:
        if (value <= low) | (value >= high):
            for side in range(2):
                signed = -value if side else value
                if signed < ends[side, 0]:
                    ends[side, 1], counts[side, 1] = ends[side, 0], counts[side, 0]
                    ends[side, 0], counts[side, 0] = signed, 0
                elif ends[side, 0] < signed < ends[side, 1]:
                    ends[side, 1], counts[side, 1] = signed, 0
                if signed == ends[side, 0]:
                    counts[side, 0] += 1
                elif signed == ends[side, 1]:
                    counts[side, 1] += 1
            low, high = ends[0, 1], -ends[1, 1]
    return ends, counts


@jit
def hash_texts(letters: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The upper half of each text's FNV-1a hash."""
    hashes = np.empty(len(offsets) - 1, np.uint32)
    for text in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for place in range(offsets[text], offsets[text + 1]):
            state = (state ^ np.uint64(letters[place])) * np.uint64(0x100000001B3)
        hashes[text] = state >> np.uint64(32)
    return hashes
