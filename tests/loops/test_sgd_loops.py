from itertools import product

import numpy as np
import pytest

from pvdask._loops import linear_features, sgd
from pvdask._loops.rows import column_moments
from pvdask.data.block import Block


def rows_with_gaps(n_rows=30, n_columns=6, share=0.6):
    generator = np.random.default_rng(0)
    dense = generator.normal(size=(n_rows, n_columns)).astype(np.float32)
    dense[generator.random(dense.shape) > share] = np.nan
    dense[3] = np.nan
    return dense


def layouts(dense):
    yield Block.from_dense(dense).arrays
    yield np.arange(len(dense) + 1) * dense.shape[1], None, np.nan_to_num(dense).ravel()


def mean_gradient_over_masks(row, target, weights, rates, corrections):
    """In the complete row's terms: the loop sees x/√p and w/√p."""
    total = 0
    for mask in map(np.array, product([False, True], repeat=len(row))):
        block = Block.from_dense(np.where(mask, row / np.sqrt(rates), np.nan)[None].astype(np.float32))
        gradient = sgd.gradient_sum(
            *block.arrays, np.array([target]), np.arange(1), weights / np.sqrt(rates), corrections
        )
        total += np.where(mask, rates, 1 - rates).prod() * gradient / np.sqrt(rates)
    return total


def test_the_debiased_gradient_averages_to_the_full_one_and_the_plain_one_does_not():
    row, weights = np.random.default_rng(1).normal(size=(2, 5))
    rates = np.array([0.25, 0.5, 0.75, 0.875, 1], np.float32)
    full = (row @ weights - 0.7) * row
    assert mean_gradient_over_masks(row, 0.7, weights, rates, 1 - rates) == pytest.approx(full, abs=1e-5)
    assert mean_gradient_over_masks(row, 0.7, weights, rates, None) != pytest.approx(full, abs=0.01)


def test_the_gradient_sum_is_that_of_the_zero_filled_rows():
    dense, rows = rows_with_gaps(), np.arange(2, 25)
    targets, weights = np.linspace(-1, 1, 30), np.linspace(1, 2, 6)
    filled = np.nan_to_num(dense)[rows]
    for arrays in layouts(dense):
        found = sgd.gradient_sum(*arrays, targets, rows, weights, None)
        assert found == pytest.approx((filled @ weights - targets[rows]) @ filled)


@pytest.mark.parametrize("corrections", [None, np.linspace(0, 0.6, 6, dtype=np.float32)])
@pytest.mark.parametrize("alpha", [0.0, 0.1, 100.0])
def test_the_lazy_epoch_equals_plain_steps(corrections, alpha):
    dense, rows, step = rows_with_gaps(), np.random.default_rng(2).permutation(30), 0.1
    filled, anchor = np.nan_to_num(dense).astype(float), np.linspace(-1, 1, 6, dtype=np.float32)
    norms, moved = np.square(filled).sum(axis=1), np.zeros(6)
    for row, norm in zip(filled[rows], norms[rows], strict=True):
        change = (row @ moved) * row - (0 if corrections is None else corrections * row**2 * moved)
        moved = (moved - step * change / (1 + step * norm) - step * anchor) / (1 + step * alpha)
    for arrays in layouts(dense):
        found = sgd.epoch(*arrays, norms, rows, anchor, corrections, step, alpha)
        assert found == pytest.approx(moved, rel=1e-4)


def test_column_moments_keep_their_precision_far_from_zero():
    dense = rows_with_gaps().astype(float) + 1e9
    block = Block.from_dense(dense)
    counts, means, squares = column_moments(block.indices, block.values, 6)[:3]
    assert counts.tolist() == (~np.isnan(dense)).sum(axis=0).tolist()
    assert means == pytest.approx(np.nanmean(dense, axis=0), abs=1e-5)
    assert squares / counts == pytest.approx(np.nanvar(dense, axis=0))


@pytest.mark.parametrize(("mask_weight", "relative"), [(0.0, False), (0.7, False), (0.7, True)])
def test_expanded_features(mask_weight, relative):
    dense, rows = rows_with_gaps(), np.arange(30)[::-1].copy()
    means, scales, prior = np.linspace(-1, 1, 6), np.linspace(1, 2, 6), linear_features.PRIOR_ENTRIES
    seen, expected = ~np.isnan(dense[rows]), np.nan_to_num((dense[rows] - means) * scales)
    lengths = seen.sum(axis=1, keepdims=True) + prior
    level = expected.sum(axis=1, keepdims=True) / lengths * relative
    gain = np.sqrt((4 + prior) / lengths) ** relative
    if mask_weight:
        pairs = np.stack([gain * (expected - level) * seen, gain * mask_weight * seen], axis=2)
        expected = np.hstack([pairs.reshape(30, 12), np.ones((30, 1)), 2 * level, np.log(gain)])
    block = Block.from_dense(dense)
    *arrays, norms = linear_features.expand(*block.arrays, rows, means, scales, mask_weight, 4.0, relative)
    assert Block(*arrays, expected.shape[1]).to_dense(0) == pytest.approx(expected, abs=1e-5)
    assert norms == pytest.approx(np.square(expected).sum(axis=1), rel=1e-5)


def test_the_expected_rest_is_the_gaussian_conditional_mean():
    dense, weights = rows_with_gaps(), np.linspace(-1, 2, 6)
    covariance = 0.6 ** np.abs(np.subtract.outer(range(6), range(6)))
    found = linear_features.expected_rest(*Block.from_dense(dense).arrays, covariance, weights)
    for row, value in zip(dense, found, strict=True):
        seen = ~np.isnan(row)
        fill = covariance[~seen][:, seen] @ np.linalg.solve(covariance[seen][:, seen], row[seen])
        assert value == pytest.approx(fill @ weights[~seen])
