import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.karma.kernel import Kernel
from pvdask.karma.linear_part import LinearRows
from pvdask.karma.linear_systems import Cholesky
from pvdask.karma.loss_search import cross_validate
from pvdask.karma.params import CHOICES, KernelParams
from pvdask.karma.problem import Loss
from pvdask.karma.scaling import Scaling, learn_relevance
from pvdask.model_selection.folds import Folds
from pvdask.parallel import tasks
from pvdask.preprocessing.moments import ColumnMoments
from tests.tables import long_tailed, low_rank

X = long_tailed(90, 50)
X[3] = np.nan
BLOCK = Block.from_dense(X)

recipes = st.builds(
    KernelParams,
    degree=st.integers(1, 4),
    rarity=st.sampled_from([0, 0.5]),
    cosine=st.sampled_from([0, 0.5, 1]),
    gamma=st.sampled_from([0.1, 1]),
    mask_weight=st.sampled_from([0, 2]),
    mean_weight=st.sampled_from([0, 0.3]),
    **{part: st.sampled_from(choices) for part, choices in CHOICES.items()},
)


def fitted(recipe):
    scaling = Scaling.of(recipe, ColumnMoments.of(Table.of_block(BLOCK)))
    scaled, totals = scaling.apply(BLOCK, "float64")
    kernel = Kernel.fit(recipe, scaling, totals, "float64")
    panel = kernel.panel(BLOCK)
    return kernel, panel, scaled, totals


@given(recipes)
def test_every_member_is_a_kernel_of_unit_diagonal(recipe):
    kernel, panel, _, totals = fitted(recipe)
    gram = kernel.matrix(panel, panel)
    assert gram.diagonal().mean() == pytest.approx(1, rel=1e-6)
    np.testing.assert_allclose(gram.diagonal(), kernel.diagonal(totals), atol=1e-6)
    assert np.linalg.eigvalsh(gram).min() > -1e-6
    assert np.linalg.eigvalsh(kernel.matrix(panel, panel, beyond_linear=True)).min() > -1e-6


@given(recipes)
def test_every_member_follows_its_formula(recipe):
    kernel, panel, scaled, totals = fitted(recipe)
    values, mask = scaled.to_dense(0), ~np.isnan(scaled.to_dense())
    squares = (values**2).sum(axis=1)
    values = values / (squares[:, None] / squares.mean() + 0.05) ** (recipe.cosine / 2)
    values /= np.sqrt((values**2).sum(axis=1).mean())
    weights = kernel.scaling.overlap_weights
    o = (mask * weights / weights.min()) @ mask.T
    if recipe.overlap == "cosine":
        own = np.sqrt(np.maximum(o.diagonal(), 1e-9))
        o = o / np.outer(own, own)
    gamma, distances = recipe.gamma, cdist(values, values)
    base = {
        "linear": values @ values.T,
        "poly": ((1 + gamma * values @ values.T) ** 3 - 1) / ((1 + gamma) ** 3 - 1),
        "rbf": np.exp(-gamma * distances**2) / (1 - np.exp(-2 * gamma)),
        "laplace": np.exp(-gamma * distances) / (1 - np.exp(-np.sqrt(2) * gamma)),
    }[recipe.base]
    mask_channel = o if recipe.overlap == "cosine" else o / o.diagonal().mean()
    r = totals[2] / totals[2].std()
    expected = sum(o**power for power in range(recipe.degree)) * (
        base + recipe.mask_weight * mask_channel + recipe.mean_weight * np.outer(r, r)
    )
    np.testing.assert_allclose(kernel.matrix(panel, panel), expected / expected.diagonal().mean(), atol=1e-5)


@given(recipes, st.sampled_from([1, 9]))
def test_explicit_features_give_the_linear_part(recipe, n_vectors):
    kernel, panel, _, _ = fitted(recipe)
    linear = kernel.matrix(panel, panel) - kernel.matrix(panel, panel, beyond_linear=True)
    vectors, rows = np.random.default_rng(0).normal(size=(n_vectors, len(X))), LinearRows.of(BLOCK, kernel)
    np.testing.assert_allclose(rows.multiply(rows.accumulate(vectors)), vectors @ linear, atol=1e-8)


def test_moments_ignore_chunking_and_survive_a_large_offset():
    values = low_rank(3000)[0] + 1e9
    moments = ColumnMoments.of(Table.of_block(Block.from_dense(values)))
    np.testing.assert_allclose(moments.means, np.nanmean(values, axis=0))
    np.testing.assert_allclose(moments.squares / moments.counts, np.nanvar(values, axis=0), rtol=1e-5)


def test_leave_one_out_equals_refitting():
    kernel, panel, _, _ = fitted(KernelParams(2, "standard", mask_weight=1))
    gram, y = kernel.matrix(panel, panel), np.random.default_rng(0).normal(size=(2, len(X))) + 3
    found = Cholesky(gram).leave_one_out(y, 0.3)
    for row in (0, 3, 50):
        rest = np.arange(len(X)) != row
        system = np.block([[gram[rest][:, rest] + 0.3 * np.eye(89), np.ones((89, 1))], [np.ones(89), 0]])
        solution = np.linalg.solve(system, np.vstack([y[:, rest].T, [0, 0]]))
        np.testing.assert_allclose(found[:, row], np.append(gram[row, rest], 1) @ solution)


def test_relevance_finds_the_column_and_leaves_its_fold_out():
    rng = np.random.default_rng(0)
    values, folds = rng.normal(size=(600, 5)), np.arange(600) % 2
    table, y = Table.of_block(Block.from_dense(values)), np.where(folds, values[:, 1], values[:, 4])
    found = learn_relevance(
        table, y[None], Folds.numbered(folds), KernelParams(scaling="standard"), ColumnMoments.of(table)
    )
    assert [relevance.argmax() for relevance in found[:2]] == [1, 4]
    assert set(np.argsort(found[2])[-2:]) == {1, 4}


@pytest.mark.parametrize("loss", [Loss("hinge", 0.07), Loss("epsilon_insensitive", 1, 0.1)])
def test_a_folds_targets_reach_none_of_its_scores(loss):
    kernel, panel, _, _ = fitted(KernelParams(2, "standard", mask_weight=1))
    gram, folds = tasks.broadcast(kernel.matrix(panel, panel)), np.arange(len(X)) % 5
    y = np.sign(np.random.default_rng(0).normal(size=(1, len(X))) - 1)
    before, after = (
        cross_validate([gram] * 5, own, Folds.numbered(folds), [[loss]], None)[loss]
        for own in (y, np.where(folds == 0, -y, y))
    )
    np.testing.assert_array_equal(before[:, folds == 0], after[:, folds == 0])
    assert not np.allclose(before, after)
