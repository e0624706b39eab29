"""What a `Recommender` holds of its users: their events, their attributes, and their lists ready made.

A list with predicted ratings takes a solve for each draw of the factors. A fit does that once for every
known user, as other recommenders do when they keep users' factors.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pvdask.data.block import Block
from pvdask.data.names import label_text
from pvdask.io.serialization import saved_as
from pvdask.recommender.attributes import Attributes
from pvdask.recommender.frames import some_items
from pvdask.recommender.histories import Histories
from pvdask.recommender.known_users import KnownUsers
from pvdask.recommender.lines import Listed
from pvdask.recommender.listing import Request, all_listed
from pvdask.recommender.model import FittedItems

_READY_TOP = 10


@saved_as("items-held-users")
@dataclass(frozen=True, eq=False)
class HeldUsers:
    ids: np.ndarray
    block: Block
    days: np.ndarray | None
    # See `Attributes.as_texts`.
    attributes: dict[str, np.ndarray] | None
    lists: Listed | None = None

    @cached_property
    def known(self) -> KnownUsers:
        return KnownUsers.of_histories(self._histories, Attributes.of_texts(self.attributes))

    @property
    def _histories(self) -> Histories:
        return Histories(self.ids, self.block, self.days)

    def all_lists(self, model: FittedItems) -> Listed:
        events = model.events_of(self._histories)
        return all_listed(model, events, Request(_READY_TOP, users=self.known.attributes))

    def ready(self, model: FittedItems, user: Any, top: int) -> pd.DataFrame | None:
        """None unless the lists of all these users are held, and are long enough."""
        ids = [*map(label_text, some_items(user))]
        rows = [self.known.ids.exact.get(name) for name in ids]
        if self.lists is None or top > _READY_TOP or None in rows or not rows:
            return None
        if "_lines" not in vars(self):
            starts = np.searchsorted(self.lists.rows, np.arange(len(self.ids) + 1))
            # The copy puts columns of one type together, which makes a slice quicker.
            vars(self)["_lines"] = (
                starts,
                model.line_format.frame(self.ids[self.lists.rows], self.lists).copy(),
            )
        starts, lines = vars(self)["_lines"]
        spans = [range(starts[row], min(starts[row] + top, starts[row + 1])) for row in rows]  # type: ignore[operator]
        found = (
            lines.iloc[spans[0].start : spans[0].stop].copy()
            if len(spans) == 1
            else lines.take([line for span in spans for line in span])
        )
        found.index = pd.RangeIndex(len(found))
        return found
