import numpy as np
import pytest
from scipy.optimize import brentq

from pvdask._loops import multiply
from pvdask.karma.online import solve_online_dense
from pvdask.karma.problem import Loss, Problem

LOSSES = {
    Loss("epsilon_insensitive", 2, 0.3): lambda y, f: np.maximum(abs(y - f) - 0.3, 0),
    Loss("squared_epsilon_insensitive", 2, 0.3): lambda y, f: np.maximum(abs(y - f) - 0.3, 0) ** 2,
    Loss("squared", 2): lambda y, f: (y - f) ** 2,
    Loss("hinge", 2): lambda y, f: np.maximum(1 - y * f, 0),
    Loss("squared_hinge", 2): lambda y, f: np.maximum(1 - y * f, 0) ** 2,
}
rng = np.random.default_rng(0)
Y, POINTS = np.sign(rng.normal(size=(1, 41))), 3 * rng.normal(size=(1, 41))


@pytest.mark.parametrize("loss", LOSSES)
def test_the_intercept_gives_the_least_loss(loss):
    shifts = np.linspace(-5, 5, 20_001)[:, None]
    least = loss.C * LOSSES[loss](Y, POINTS + shifts).sum(axis=1).min()
    found, intercept = Problem.of(Y, loss).primal(np.zeros_like(Y), POINTS)
    assert found[0] == pytest.approx(least, rel=1e-4)
    assert found[0] == pytest.approx(loss.C * LOSSES[loss](Y, POINTS + intercept).sum())


@pytest.mark.parametrize("loss", LOSSES)
def test_the_proximal_step(loss):
    problem = Problem.of(Y, loss)

    def response(shift):
        pulls = 0.7 * POINTS - shift
        shrunk = np.sign(pulls) * np.maximum(abs(pulls) - loss.epsilon, 0)
        return np.clip(shrunk / (0.7 + problem.ridge), problem.lower, problem.upper)

    expected = response(brentq(lambda shift: response(shift).sum(), -50, 50))
    assert abs(expected).sum() > 1
    np.testing.assert_allclose(problem.project(POINTS, 0.7), expected, atol=1e-9)


def test_online_steps_follow_the_papers_recipe():
    features = np.random.default_rng(1).normal(size=(41, 5))
    gram, C, n = features @ features.T, 0.1, 41
    problem = Problem.of(POINTS, Loss("epsilon_insensitive", C, 0.1))
    y = POINTS[0] - problem.primal(0 * POINTS, 0 * POINTS)[1]
    a, total, rho = np.zeros(n), np.zeros(n), 1 / (C * n)
    for t, row in enumerate(np.random.default_rng(7).permutation(n), 1):
        error = gram[row] @ a - y[row]
        a *= 1 - 1 / t
        a[row] = -np.sign(error) * (abs(error) > 0.1) / (rho * t)
        total += a
    np.testing.assert_allclose(solve_online_dense(gram, problem, seed=7).coefficients[0], total / n)


def test_a_tile_is_multiplied_both_ways():
    tile, left, right = (np.random.default_rng(2).normal(size=shape) for shape in ((7, 37), (2, 7), (2, 37)))
    by_row, by_column = multiply.multiply_both_ways(tile, left, right)
    np.testing.assert_allclose(by_row, right @ tile.T)
    np.testing.assert_allclose(by_column, left @ tile)
    sums = np.ones((2, 10), np.int64)
    multiply.add_fixed_point(by_row, 1000.0, sums, 3)
    np.testing.assert_array_equal(sums, 1 + np.pad(np.trunc(by_row * 1000), ((0, 0), (3, 0))))
