"""What the oracle hands out gives unbiased sums, also where long rows differ from short ones."""

from dataclasses import replace

import numpy as np
import pytest

from pvdask._loops import budget_steps
from pvdask.budget.baseline import quadratic_sums
from pvdask.budget.gradient import RoundState, held_out_sums
from pvdask.budget.moments import ColumnSums, Moments
from pvdask.budget.oracle import BudgetedOracle, SamplingDesign
from pvdask.data.block import Block
from pvdask.data.table import Table

ROWS = np.array([[1.0, -1, 2, 1, 0.5, -2], [-2, 1, np.nan, np.nan, 1, np.nan], [3] + [np.nan] * 5])
TARGETS, FILLED, REPEATS = np.array([1.0, -1, 0]), np.nan_to_num(ROWS), 40_000
PRIORITIES, ZEROS, ONES = np.array([1.0, 2, 3, 1, 2, 3]), np.zeros(6), np.ones(6)


def open_oracle(budget, shift=0.0):
    table = Table.of_block(Block.from_dense(np.tile(ROWS + shift, (REPEATS, 1))))
    return BudgetedOracle(table, np.tile(TARGETS, REPEATS), budget, 0, np.arange(6))


def test_a_row_is_opened_once_and_within_the_budget():
    oracle = open_oracle(3)
    with pytest.raises(AssertionError, match="exceed the budget"):
        oracle.read(np.arange(5), [SamplingDesign(ONES, 2), SamplingDesign(ONES, 2)])
    oracle.read(np.arange(5), [SamplingDesign(ONES, 3)])
    with pytest.raises(AssertionError, match="exceed the budget"):
        oracle.read(np.arange(4, 9), [SamplingDesign(ONES, 1)])
    assert oracle.tally()[0][:7].tolist() == [3, 3, 1, 3, 3, 0, 0]


def test_the_gradient_and_the_held_out_loss():
    oracle, weights = open_oracle(4), np.array([0.5, -0.3, 0.2, 0.1, -0.4, 0.3])
    shards = oracle.read(
        np.arange(oracle.n_rows), [SamplingDesign(PRIORITIES, 2), SamplingDesign(np.abs(weights), 2)]
    )
    this = RoundState(budget_steps.AER, 2, ZEROS, ONES, None, None, weights[None], 0, oracle.n_rows)

    def gradient(readings, corrected):
        readings = (
            readings if corrected else replace(readings, chances=np.full(readings.chances.shape, 2 / 6))
        )
        return budget_steps.gradient_sum(*this.terms(readings), readings.targets, 2, weights, np.inf)

    residuals = FILLED @ weights - TARGETS
    assert shards.total("test", gradient, True) / REPEATS == pytest.approx(residuals @ FILLED, abs=0.12)
    assert shards.total("test", gradient, False) / REPEATS != pytest.approx(residuals @ FILLED, abs=1)
    assert shards.total("test", held_out_sums, this)[0, 0] / REPEATS == pytest.approx(
        residuals @ residuals, abs=0.04
    )


def test_the_baselines_quadratic():
    oracle = open_oracle(2)
    shards = oracle.read(np.arange(oracle.n_rows), [SamplingDesign(ONES, 2)])
    found = shards.total("test", quadratic_sums, ZEROS, ONES).toarray() / REPEATS
    assert found == pytest.approx(np.vstack([FILLED.T @ FILLED, TARGETS @ FILLED]), abs=0.25)


def test_column_moments_weigh_long_rows_fairly_and_keep_their_precision():
    oracle = open_oracle(2, shift=1e9)
    shards = oracle.read(np.arange(oracle.n_rows), [SamplingDesign(PRIORITIES, 2)])
    moments = Moments.of(ColumnSums.of(shards, 6), oracle)
    assert moments.means - 1e9 == pytest.approx(np.nanmean(ROWS, axis=0), abs=0.03)
    assert moments.variances == pytest.approx(np.nanvar(ROWS, axis=0), abs=0.06)
    unweighted = np.concatenate(shards.each("test", lambda readings: readings.values[readings.columns == 0]))
    assert unweighted.mean() - 1e9 > np.mean(ROWS[:, 0]) + 0.5
