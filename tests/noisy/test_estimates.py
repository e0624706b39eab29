"""Each estimate from noisy copies has the clean row's value as its mean, unlike the plug-in estimate."""

from itertools import permutations, product
from math import comb

import numpy as np
import pytest

from pvdask.noisy.allocation import CopyAllocation, SeriesEstimator
from pvdask.noisy.basis import MonomialBasis, series_of
from pvdask.noisy.copies import Copies
from pvdask.noisy.estimates import FeatureEstimates, poisson_sums, squared_losses, squared_sums
from pvdask.noisy.projection import Projection

ROW, BASIS, N_ROWS = np.array([0.6, -0.4]), MonomialBasis.of(np.ones(2), 3, 100), 60_000
CLEAN, NOISE = BASIS.features(ROW[None])[0], 0.4


def estimates_of(kernel="exp", loss="squared", estimator="fixed", stored=None):
    """Skewed noise where there are enough copies, and Gaussian noise where they must be topped up."""
    generator, allocation = np.random.default_rng(0), CopyAllocation.of(kernel, loss, estimator, 2.0, 3, 12)
    draws = allocation.draw(N_ROWS, generator)
    counts = draws.copies if stored is None else np.full(N_ROWS, stored)
    shape = counts.sum(), 2
    noise = generator.exponential(1, shape) - 1 if stored is None else generator.normal(size=shape)
    copies, projection = (
        Copies.of(counts, ROW + NOISE * noise),
        Projection(np.zeros(2), None, None, np.eye(2)),
    )
    return FeatureEstimates.of(
        copies, np.full(N_ROWS, 0.7), allocation, draws, projection, NOISE * np.eye(2), (1,)
    )


def is_centred_on(samples, truth):
    return np.all(
        np.abs(samples.mean(axis=0) - truth) <= 4 * samples.std(axis=0) / np.sqrt(len(samples)) + 1e-9
    )


@pytest.mark.parametrize("kernel", ["poly", "exp", "rbf"])
def test_the_features_make_the_kernel(kernel):
    x, z = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 3))
    degree = 4 if kernel == "poly" else 10
    basis = MonomialBasis.of(np.array([1, 0.5, 0.1]), degree, 1000)
    assert len(basis.factors) == comb(degree + 3, 3)
    found = basis.features(np.array([x, z])).prod(axis=0) @ series_of(kernel, 0.7, degree)[basis.degrees]
    gaussian = np.exp(-0.7 * np.sum((x - z) ** 2)) / np.exp(-0.7 * (x @ x + z @ z))
    assert found == pytest.approx(
        {"poly": (1 + 0.7 * x @ z) ** 4, "exp": np.exp(0.7 * x @ z), "rbf": gaussian}[kernel]
    )


def test_the_loop_takes_the_mean_over_all_products_of_distinct_copies():
    basis, copies = (
        MonomialBasis.of(np.array([1, 0.3, 0.01]), 4, 12),
        np.random.default_rng(0).normal(size=(70, 5, 3)),
    )
    norms, expected = basis.features(np.ones((1, 3)))[0], []
    for monomial in basis.factors:
        orders = permutations(range(5), int((monomial >= 0).sum()))
        expected.append(
            np.mean(
                [copies[:, list(order), monomial[monomial >= 0]].prod(axis=1) for order in orders], axis=0
            )
        )
    found = basis.estimates(copies, SeriesEstimator(5, None).weights(np.full(70, 5), 4))
    assert found == pytest.approx(np.transpose(expected) * norms)


def test_fixed_copies_are_unbiased_over_all_outcomes_of_a_lopsided_noise():
    steps, chances = np.array([[0.9, -0.3], [-0.3, 0.1]]), np.array([0.25, 0.75])
    outcomes = np.array(list(product([0, 1], repeat=3)))
    copies, chances = ROW + steps[outcomes], chances[outcomes].prod(axis=1)
    assert chances @ BASIS.estimates(
        copies, SeriesEstimator(3, None).weights(np.full(8, 3), 3)
    ) == pytest.approx(CLEAN)
    assert chances @ BASIS.features(copies.mean(axis=1)) != pytest.approx(CLEAN, abs=0.05)


@pytest.mark.parametrize("estimator", ["fixed", "random"])
@pytest.mark.parametrize("kernel", ["exp", "rbf"])
def test_feature_estimates(kernel, estimator):
    def clean(rows):
        return BASIS.features(rows) * np.exp(-0.5 * (kernel == "rbf") * np.square(rows).sum(axis=1))[:, None]

    block = estimates_of(kernel, estimator=estimator)
    assert block.topped_up == 0
    assert is_centred_on(block.features(BASIS, 0.5), clean(ROW[None])[0])
    assert not is_centred_on(
        clean(ROW + NOISE * np.random.default_rng(0).normal(size=(N_ROWS, 2))), clean(ROW[None])[0]
    )


@pytest.mark.parametrize("stored", [None, 1, 3, 31])
def test_the_squared_loss_and_its_gradient_with_too_few_copies_or_spare_ones(stored):
    block, weights = estimates_of(stored=stored), np.linspace(-1, 1, len(CLEAN))
    assert block.topped_up == (N_ROWS if stored in (1, 3) else 0)
    sums, residual = squared_sums(block, BASIS, 0, weights) / N_ROWS, CLEAN @ weights - 0.7
    hessian, plug_in = np.split(sums[:-1], 2)
    assert hessian @ weights - sums[-1] == pytest.approx(residual * CLEAN, abs=0.03)
    assert squared_losses(block, BASIS, 0, weights[:, None])[0] / N_ROWS == pytest.approx(
        residual**2, abs=0.02
    )
    if stored == 1:
        assert plug_in @ weights - sums[-1] != pytest.approx(residual * CLEAN, abs=0.1)


@pytest.mark.parametrize("estimator", ["fixed", "random"])
def test_the_poisson_gradient(estimator):
    block, weights = estimates_of(loss="poisson", estimator=estimator), np.zeros(len(CLEAN))
    weights[:3] = 0.1, 0.5, -0.5
    scores, truth = block.features(BASIS, 0) @ weights, np.exp(CLEAN @ weights)
    assert is_centred_on(block.exponentials(scores), truth)
    assert not is_centred_on(np.exp(scores), truth)
    sums = poisson_sums(block, BASIS, 0, weights) / N_ROWS
    tolerance = 0.01 if estimator == "fixed" else 0.2
    assert sums[: len(CLEAN)] @ weights - sums[-1] == pytest.approx((truth - 0.7) * CLEAN, abs=tolerance)
