"""Training rows as one choice of hyperparameters sees them, and its kernel."""

from dataclasses import dataclass

import numpy as np

from pvdask.data.table import Table
from pvdask.karma.feature_maps import FeatureMaps
from pvdask.karma.kernel import Kernel
from pvdask.karma.params import KernelParams
from pvdask.karma.scaling import Scaling, learn_relevance
from pvdask.karma.sizing import SolverPlan
from pvdask.preprocessing.moments import ColumnMoments


@dataclass(frozen=True, eq=False)
class Prepared:
    # With the views' columns, in the plan's groups.
    table: Table
    moments: ColumnMoments
    views: FeatureMaps
    kernel: Kernel
    diagonal: np.ndarray

    @classmethod
    def of(
        cls, table: Table, targets: np.ndarray, moments: ColumnMoments, recipe: KernelParams, plan: SolverPlan
    ) -> "Prepared":
        views = FeatureMaps.learn(table, moments, recipe.views, plan.seed)
        table, moments = views.extended(table, moments, plan.group_sizes(table.n_rows))
        relevance = None
        if recipe.relevance:
            relevance = learn_relevance(table, targets, np.full(table.n_rows, -1), recipe, moments)[-1]
        scaling = Scaling.of(recipe, moments, relevance)
        plan.check_room(table.n_rows, scaling)
        totals = scaling.totals(table)
        kernel = Kernel.fit(recipe, scaling, totals, "float64")
        return cls(table, moments, views, kernel, kernel.diagonal(totals))
