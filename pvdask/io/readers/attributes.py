"""Further columns of events that describe their items or their users, such as a brand or an age."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pvdask.data.names import match_names
from pvdask.exceptions import name_some
from pvdask.io.readers.cells import plain_ids, read_texts
from pvdask.io.readers.roles import Roles, title_among
from pvdask.io.readers.tabular import Format, Piece, Tabular
from pvdask.io.store.options import ReadOptions
from pvdask.io.store.store import ID, Store
from pvdask.parallel import progress, tasks

SIDES = ("item", "user")
# An attribute may differ among the lines of one id, at this share of the rate at which any two lines differ.
# Titles are typed in several ways.
_MOST_CHANGES, _MOST_TITLE_CHANGES = 0.1, 0.4
_EXAMINED_PIECES = 4

_Source = tuple[Piece, Format]


def find_attributes(ids: Mapping[str, pd.Series], further: pd.DataFrame) -> dict[str, list[Any]]:
    """By side, the columns whose value follows from the line's id."""
    owners, title = {side: pd.factorize(ids[side])[0] for side in SIDES}, title_among([*map(str, further)])
    found: dict[str, list[Any]] = {side: [] for side in SIDES}
    for name, column in further.items():
        try:
            values = pd.factorize(column)[0]
        except (TypeError, pa.ArrowException):  # Its cells are lists or the like.
            continue
        changes = {side: _changes(owners[side], values) for side in SIDES}
        side = min(SIDES, key=changes.__getitem__)
        if changes[side] <= (_MOST_TITLE_CHANGES if str(name) == title and side == "item" else _MOST_CHANGES):
            found[side].append(name)
    return found


def _changes(owners: np.ndarray, values: np.ndarray) -> float:
    """How often a line differs from its owner's last, over how often two lines do. Gaps are −1."""
    owners, values = (codes[(values >= 0) & (owners >= 0)] for codes in (owners, values))
    last = np.full(owners.max(initial=0) + 1, -1)
    last[owners] = values
    by_chance = (len(values) - np.sum(last >= 0)) * (1 - np.sum((np.bincount(values) / len(values)) ** 2))
    return float(np.sum(last[owners] != values) / by_chance) if by_chance else np.inf


def describe_attributes(found: Mapping[str, Sequence[Any]], further: Iterable[Any]) -> None:
    parts = [f"{name_some(names, 8)} as attributes of {side}s" for side, names in found.items() if names]
    if parts:
        unused = name_some(name for name in further if name not in chain(*found.values()))
        progress.note(f"Taking {', and '.join(parts)}" + f". Not used: {unused}" * bool(unused))


def read_attributes(
    table: Tabular, roles: Roles, options: ReadOptions, earlier: Store | None
) -> dict[str, tasks.Handle]:
    """By side, a table of ids and their last values. A batch's columns are what they are in the store."""
    header = table.header or ()
    taken = {roles.user, roles.item, roles.rating, roles.date, *table.indexes}
    taken |= set(match_names(options.drop, header).values())
    further = {name: place for place, name in enumerate(header) if place not in taken and name}
    # New data for a model, which has `inherited` roles, teaches it nothing.
    if not further or options.inherited:
        return {}
    sources, found = list(zip(table.pieces, table.formats, strict=True)), {}
    if earlier:
        found = {"item": earlier.manifest.item_attributes or [], "user": earlier.manifest.attributes}
    known = {side: match_names(found.get(side, ()), list(further)) for side in SIDES}
    places = {side: {name: [*further.values()][j] for name, j in known[side].items()} for side in SIDES}
    # A small batch would take many a column for an attribute that the whole data showed not to be one.
    judged = earlier.manifest.fields if earlier and earlier.manifest.item_attributes is not None else ()
    settled = {*match_names(judged, header).values(), *places["item"].values(), *places["user"].values()}
    if unknown := {name: place for name, place in further.items() if place not in settled}:
        examined = sources[:: -(-len(sources) // _EXAMINED_PIECES)]
        for side, names in tasks.run("find-attributes", _examine, examined, roles, unknown, options).items():
            places[side] |= {name: unknown[name] for name in names}
    describe_attributes({side: [header[j] for j in own.values()] for side, own in places.items()}, further)
    tables = {}
    for side, own in places.items():
        if own:
            calls = [(source, getattr(roles, side), own, options) for source in sources]
            parts = tasks.submit_each("read-attributes", _last_in_piece, calls)
            tables[side] = tasks.submit("join-attributes", last_values, parts)
    return tables


def last_values(tables: Sequence[pa.Table]) -> pa.Table:
    """A row for each id, in order, with its last value that is not null in each column."""
    table = pa.concat_tables(tables, promote_options="default")
    last = table.to_pandas(types_mapper=pd.ArrowDtype).groupby(ID, as_index=False).last()
    return pa.Table.from_pandas(last, table.schema, preserve_index=False).replace_schema_metadata()


def without_columns(table: pa.Table, names: Sequence[str]) -> pa.Table:
    return table.drop_columns(
        [table.column_names[j] for j in set(match_names(names, table.column_names).values()) if j]
    )


def _texts(source: _Source, ids: dict[str, int], further: dict[str, int], options: ReadOptions) -> pa.Table:
    piece, form = source
    rows, columns = form.read(piece), {}
    for name, place in ids.items():
        columns[name] = plain_ids(rows.column(form.order[place]), form.order[place] in form.floats)
    texts = (read_texts(rows.column(form.order[place]), options.missing) for place in further.values())
    filled = [pc.if_else(pc.equal(column, ""), None, column) for column in texts]
    return pa.table([*columns.values(), *filled], names=[*columns, *further])


def _examine(
    sources: list[_Source], roles: Roles, further: dict[str, int], options: ReadOptions
) -> dict[str, list[str]]:
    ids = {side: getattr(roles, side) for side in SIDES}
    frame = pa.concat_tables(_texts(source, ids, further, options) for source in sources).to_pandas()
    return find_attributes({side: frame.iloc[:, j] for j, side in enumerate(SIDES)}, frame.iloc[:, 2:])


def _last_in_piece(source: _Source, place: int, further: dict[str, int], options: ReadOptions) -> pa.Table:
    return last_values([_texts(source, {ID: place}, further, options)])
