"""The model that `--target all` writes, as `pvdask.load_model` gives it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pvdask.base import save_model
from pvdask.io.location import Location
from pvdask.io.serialization import saved_as
from pvdask.recommender import queries
from pvdask.recommender.known_users import KnownUsers, StoredUsers
from pvdask.recommender.model import FittedItems
from pvdask.recommender.ranking import SCORE


@saved_as("items-view")
@dataclass(frozen=True, eq=False, repr=False)
class ItemsModel:
    """Predicts and recommends items for any user, from that user's history.

    Loaded from a run or a registry, it also knows the users in its store.

    X is one user's history or several users', in any form that `Recommender.recommend` takes.

    Attributes
    ----------
    targets : list of str
        The items of which it has learnt.
    """

    _fitted: FittedItems
    _store: str | None = None

    @property
    def targets(self) -> list[str]:
        return self._fitted.targets

    def predict(self, X: Any = None, items: Iterable[Any] | None = None, *, user: Any = None) -> np.ndarray:
        """Ratings of shape (n_users, n_items), by default of the `targets`.

        An unknown item gets the user's usual rating. Of implicit feedback, the scores that order lists.
        """
        users = queries.users_asked(self._fitted, self._known(user is not None), X, user)
        return queries.predictions_for(self._fitted, users, items)

    def recommend(
        self,
        X: Any = None,
        top: int = 10,
        *,
        user: Any = None,
        items: Any = None,
        exclude: Any = None,
        users: Any = None,
        rank_by: str = SCORE,
    ) -> pd.DataFrame:
        """Each user's best items. See `Recommender.recommend`."""
        known = self._known(user is not None or (X is None and users is not None))
        return queries.recommend(self._fitted.ranking_by(rank_by), known, X, top, user, items, exclude, users)

    def similar_items(
        self, item: Any, top: int = 10, *, items: Any = None, exclude: Any = None
    ) -> pd.DataFrame:
        """See `Recommender.similar_items`."""
        return queries.similar_to(self._fitted, item, top, items, exclude)

    def with_items(self, items: Any) -> "ItemsModel":
        """See `Recommender.with_items`."""
        return replace(self, _fitted=queries.with_items(self._fitted, items))

    def _known(self, is_needed: bool) -> KnownUsers | None:
        return self._stored() if is_needed and self._stored else None

    @cached_property
    def _stored(self) -> StoredUsers | None:
        return StoredUsers(self._fitted, Location.of(self._store)) if self._store else None

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder for `pvdask.load_model`. One that holds other files needs `overwrite`."""
        save_model(self._fitted, path, overwrite)
