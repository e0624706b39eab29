"""The files that say more of items and users: --items, --users, --only and --exclude."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass

import pandas as pd

from pvdask.exceptions import InputError
from pvdask.io.location import Location
from pvdask.io.readers.files import list_files
from pvdask.io.readers.listings import read_listing
from pvdask.io.readers.sources import listing_digest
from pvdask.io.store.options import ReadOptions
from pvdask.recommender.attributes import Attributes
from pvdask.recommender.catalogue import Catalogue
from pvdask.recommender.frames import named_columns
from pvdask.recommender.listing import Request
from pvdask.recommender.model import FittedItems
from pvdask.recommender.queries import items_in, request_of
from pvdask.workflow.settings import RunSettings


@dataclass(frozen=True)
class ItemFiles:
    """Each is named after its flag."""

    items: str | None = None
    users: str | None = None
    only: str | None = None
    exclude: str | None = None

    @classmethod
    def of(cls, run: RunSettings) -> "ItemFiles":
        return cls(run.items, run.users, run.only, run.exclude)

    @property
    def digest(self) -> str:
        given = zip(self.flags, self.locations, strict=True)
        return "".join(f"{flag} {listing_digest(list_files(file))}" for flag, file in given)

    @property
    def locations(self) -> list[Location]:
        return [Location.of(file) for file in astuple(self) if file]

    @property
    def flags(self) -> list[str]:
        return [f"--{name}" for name, file in vars(self).items() if file]

    def extended(self, model: FittedItems, reading: ReadOptions) -> FittedItems:
        """With the --items."""
        if not self.items:
            return model
        is_id = Catalogue(model.items, ()).has
        return model.with_items(read_attributes(self.items, "item", named_columns(model), reading, is_id))

    def limits(
        self, items: Catalogue, columns: Mapping[str, str], reading: ReadOptions
    ) -> tuple[pd.DataFrame | None, pd.DataFrame | None]:
        """The lines of --only and of --exclude. `columns` are the events', by role."""
        only, exclude = (
            None if file is None else read_listing(Location.of(file), reading, items.has, [*columns.values()])
            for file in (self.only, self.exclude)
        )
        if only is not None and (only.empty or not any(map(items.has, items_in(only, columns.get("item"))))):
            raise InputError(
                f"{self.only} names no item, so every list would be empty. Give ids such as "
                f"{items.items[0]!r}, or titles."
            )
        return only, None if exclude is None or exclude.empty else exclude

    def request(self, model: FittedItems, top: int, reading: ReadOptions) -> Request:
        request = request_of(model, top, *self.limits(model.catalogue, named_columns(model), reading))
        if request.allowed is not None and not request.allowed.any():
            raise InputError(f"{self.exclude} would leave no item to list. Check the file.")
        return request


def read_attributes(
    file: str, side: str, columns: Mapping[str, str], reading: ReadOptions, is_id: Callable[[str], bool]
) -> Attributes:
    if (frame := read_listing(Location.of(file), reading, is_id, [*columns.values()])).empty:
        raise InputError(f"{file} has no rows. Give a line for each {side}, with the id first.")
    return Attributes.of(frame, side, columns.get(side), file)
