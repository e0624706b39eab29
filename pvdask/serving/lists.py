"""A model of every item, answering requests for one user's list."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from pvdask.data.names import match_names
from pvdask.exceptions import InputError, name_some, warn
from pvdask.recommender.attributes import Attributes
from pvdask.recommender.frames import histories_in, history_of
from pvdask.recommender.histories import Histories
from pvdask.recommender.known_users import KnownUsers
from pvdask.recommender.listing import Request
from pvdask.recommender.model import FittedItems
from pvdask.recommender.predictor import UNKNOWN
from pvdask.recommender.queries import described_users, lists_for, request_of
from pvdask.serving.bodies import Recommend, Record
from pvdask.serving.tables import Answer, blaming


class ListModel:
    def __init__(self, model: FittedItems, users: Callable[[], KnownUsers | None]) -> None:
        self.model, self._users = model, users

    def warm_up(self) -> None:
        lists_for(self.model, history_of(self.model, self.model.targets[:1]), Request(10))

    def recommend(self, body: Recommend) -> Answer:
        with blaming("events"):
            history, described, today = self._given(body), None, 0.0
        if body.user is not None:
            history, known = replace(history, users=np.array([str(body.user)], object)), self._users()
            if known and known.ids.places(history.users)[0] != UNKNOWN:
                history = known.histories(history.users).followed_by(history, self.model.today)
            elif not body.attributes:
                warn(f"No events of the user {body.user!r} are on record.")
            described, today = (known.attributes, known.last_day) if known else (None, 0.0)
        if body.attributes:
            with blaming("attributes"):
                described = self._described(history.users, body.attributes)
        with blaming("exclude" if body.items is None else "items"):
            request = request_of(self.model, body.top, body.items, body.exclude, described)
        with blaming("attributes"):
            return Answer(lists_for(self.model, history, replace(request, today=today)).to_dict("records"))

    def _described(self, users: np.ndarray, values: Record) -> Attributes:
        if ridge := self.model.user_ridge:
            names = ridge.ridge.columns.names or ()
            if unknown := name_some(name for name in values if name not in match_names(values, names)):
                raise InputError(f"The model knows no attribute {unknown}. It has {name_some(names, 12)}.")
            values = {name: None for name in names if name not in match_names(names, list(values))} | values
        return described_users(self.model, Attributes(pd.DataFrame([values], users)))

    def _given(self, body: Recommend) -> Histories:
        if not body.events:
            return history_of(self.model, [])
        frame = pd.DataFrame([event.model_dump() for event in body.events])
        frame["rating"] = frame["rating"].astype(float).fillna(self.model.liked_value)
        roles = ["item", "rating", *["time"] * bool(frame["time"].notna().any())]
        return histories_in(self.model, frame, {role: role for role in roles})
