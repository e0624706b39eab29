"""Gradient steps from a few entries a row: AER, AERR and AELR.

`terms` are a row's values over their chances of being read, and 0 in unused slots. The slots before `split`
estimate the row x. The others, picked independently, estimate ⟨w, x⟩. So (⟨w, x⟩ − y)·x has no bias.
"""

import numpy as np

from pvdask._loops.jit import jit

AER, AERR, AELR = range(3)
# Work on all weights is done once for this many columns' worth of rows, so a row's cost ignores the width.
COLUMNS_A_ROW = 64


@jit
def project_on_l1_ball(vector: np.ndarray, radius: float) -> np.ndarray:
    """Michelot's method: raise a threshold until what exceeds it sums to the radius."""
    threshold, kept = 0.0, -1
    while True:
        total, above = 0.0, 0
        for place in range(len(vector)):
            size = abs(vector[place])
            total += size * (size > threshold)
            above += size > threshold
        if above == kept or total - above * threshold <= radius:
            return np.sign(vector) * np.maximum(np.abs(vector) - threshold, 0.0)
        threshold, kept = (total - radius) / above, above


@jit
def weights_of(method: int, state: np.ndarray, radius: float) -> np.ndarray:
    """AELR's state is log z⁺, which is −log z⁻. The others' state is their weights."""
    if method != AELR:
        return state
    top = np.abs(state).max()
    plus, minus = np.exp(state - top), np.exp(-state - top)
    return (plus - minus) * (radius / (plus.sum() + minus.sum()))


@jit
def gradient_sum(
    columns: np.ndarray, terms: np.ndarray, targets: np.ndarray, split: int, weights: np.ndarray, limit: float
) -> np.ndarray:
    """Each row's gradient is clipped to ±`limit`."""
    total = np.zeros(len(weights))
    for row in range(len(targets)):
        residual = -targets[row]
        for slot in range(split, columns.shape[1]):
            residual += terms[row, slot] * weights[columns[row, slot]]
        for slot in range(split):
            total[columns[row, slot]] += min(max(residual * terms[row, slot], -limit), limit)
    return total


@jit
def epoch(
    method: int,
    columns: np.ndarray,
    terms: np.ndarray,
    targets: np.ndarray,
    split: int,
    state: np.ndarray,
    step: float,
    radius: float,
    seen: float,
    gain: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The state after these rows, and the weights' mean on the way. For AER, `step` is 2/λ.

    `seen` rows came before. Each row stands for `gain` rows, so that the mean of that many shards' moves is
    as long as the move of one pass over them all.
    """
    batch = -(-len(state) // COLUMNS_A_ROW)
    limit = 1 / step if method == AELR else np.inf
    weights, mean = weights_of(method, state, radius), np.zeros(len(state))
    for start in range(0, len(targets), batch):
        stop = min(start + batch, len(targets))
        total = gradient_sum(
            columns[start:stop], terms[start:stop], targets[start:stop], split, weights, limit
        )
        if method == AER:
            rate = gain / (seen + gain * stop)
            state = project_on_l1_ball((1 - rate * (stop - start)) * state - rate * step * total, radius)
        else:
            state = state - gain * step * total
        if method == AERR:
            state *= min(1.0, radius / np.sqrt(np.sum(state * state)))
        weights = weights_of(method, state, radius)
        mean += weights * ((stop - start) / len(targets))
    return state, mean
