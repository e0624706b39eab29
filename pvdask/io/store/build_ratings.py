"""Writing a version of a store of ratings from shuffled partitions, with a task for each block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pvdask._loops.regroup import count_codes
from pvdask.data.block import Block
from pvdask.data.log import has_repeats, merged
from pvdask.data.table import Columns, Table, rows_per_block
from pvdask.io.location import Location
from pvdask.io.store import ids
from pvdask.io.store.build import (
    Origin,
    Written,
    conclude,
    digest_texts,
    keep_blocks,
    layout_for,
    write_block,
    write_log,
)
from pvdask.io.store.files import Checksums, save_array, save_groups
from pvdask.io.store.layouts import Grid, narrowed
from pvdask.io.store.manifest import Manifest, digest
from pvdask.io.store.shuffle import (
    Entries,
    Partition,
    RepeatedEntryError,
    Route,
    gather_block,
    route,
    write_partition,
)
from pvdask.io.store.store import ID, Store
from pvdask.io.store.versions import Draft
from pvdask.parallel import tasks

_MERGED_AT_ONCE = 8
_DIMENSIONS = {"column": "column", "title": "column", "item_attributes": "item"}


@dataclass(frozen=True)
class Ratings:
    """A source's ratings, and the labels of the whole version. Those of users stay with the workers."""

    partitions: Sequence[Partition]
    all_ids: tasks.Handle
    earlier_ids: tasks.Handle | None
    n_users: int
    columns: Columns
    titles: dict[str, str]
    # A table of the ids, and then the attributes.
    users: tasks.Handle | None
    items: pa.Table | None

    @classmethod
    def of(
        cls,
        partitions: Sequence[Partition],
        earlier: Store | None,
        titles: dict[str, str],
        users: tasks.Handle | None,
        described: pa.Table | None,
    ) -> "Ratings":
        earlier_ids = tasks.submit("read-ids", _ids_of, earlier) if earlier else None
        all_ids = _all_ids([*partitions, earlier_ids] if earlier else list(partitions))
        n_users, items = tasks.run("list-items", _count_users, all_ids)
        columns = Columns(len(items), tuple(ids.as_text(items).to_pylist()), ratings=True)
        return cls(partitions, all_ids, earlier_ids, n_users, columns, titles, users, described)

    def user(self, row: int) -> str:
        return tasks.run("name-user", _user_at, self.all_ids, row)


def held_users(store: Store) -> tasks.Handle | None:
    return tasks.submit("read-users", Store.users, store) if store.manifest.attributes else None


def _all_ids(handles: list[Partition | tasks.Handle]) -> tasks.Handle:
    """The distinct row ids and column ids of partitions and of an earlier store, in order."""
    while True:
        groups = [
            handles[start : start + _MERGED_AT_ONCE] for start in range(0, len(handles), _MERGED_AT_ONCE)
        ]
        handles = tasks.submit_each("merge-ids", _merge_ids, zip(groups))
        if len(handles) == 1:
            return handles[0]


def shuffle_store(
    store: Store, numbers: Sequence[int], scratch: Location, duplicates: str, kept: np.ndarray | None = None
) -> list[Partition]:
    """These blocks of a store, each as a partition. The boolean array `kept` may leave out users."""
    log = duplicates == "sum"
    parts, loaders = store.table(log=log).parts, store.id_loaders()
    dates = store.table(dates=True, log=log).loaders() if store.has_dates else [None] * len(parts)
    each = [
        (loaders[n], dates[n], scratch / str(n), None if kept is None else kept[store.grid.rows(n)])
        for n in numbers
    ]
    items = tasks.broadcast(ids.encode(store.files.texts("column"))[0])
    table = Table(tuple(parts[number] for number in numbers), store.columns)
    return table.map("copy-ratings", _shuffle_block, items, each=each)


def build_ratings(
    ratings: Ratings, earlier: Store | None, draft: Draft, layout: str | None, origin: Origin
) -> Manifest:
    """The `earlier` store's entries give way to the source's, or add up. Unchanged blocks are kept."""
    n_rows, n_columns, folder = ratings.n_users, ratings.columns.count, draft.folder
    size, duplicates = rows_per_block(n_rows, n_columns), origin.options["duplicates"]

    def routes_of(partitions: Sequence[Partition]) -> list[tasks.Handle]:
        return tasks.submit_each(
            "number-rows", route, [(piece, ratings.all_ids, size) for piece in partitions]
        )

    routes = routes_of(ratings.partitions)
    rated = tasks.run("count-ratings", _ratings_by_block, routes)
    n_entries = int(rated.sum())
    layout = layout or layout_for(n_entries + (earlier.n_entries if earlier else 0), n_rows, n_columns)
    single = duplicates not in ("mean", "sum") and all(piece.single_precision for piece in ratings.partitions)
    single &= earlier is None or earlier.grid.value_type == "float32"
    grid = Grid(layout, n_rows, n_columns, size, "float32" if single else "float64")
    has_dates = any(piece.has_dates for piece in ratings.partitions) or bool(earlier and earlier.has_dates)

    blocks: dict[int, Written] = {}
    counts, before = np.zeros(n_columns, np.int64), []
    if earlier is not None:
        if has_dates == earlier.has_dates and _can_keep(earlier, grid, ratings.columns):
            unchanged = tasks.run(
                "compare-users", _unchanged, ratings.earlier_ids, ratings.all_ids, grid, rated
            )
            blocks = keep_blocks(earlier.manifest, unchanged)
        changed = [number for number in range(earlier.grid.n_blocks) if number not in blocks]
        if blocks:
            counts[: earlier.grid.n_columns] = earlier.column_counts - _column_counts(earlier, changed)
        before = routes_of(shuffle_store(earlier, changed, draft.scratch / "earlier", duplicates))

    all_routes = tasks.submit("join-routes", list, before + routes)
    shared = (all_routes, len(before), duplicates, has_dates, grid, folder)
    numbers = [number for number in range(grid.n_blocks) if number not in blocks]
    described = (ratings.all_ids, tasks.broadcast(ratings.titles), ratings.users, ratings.items, folder, size)
    labelling = tasks.submit("write-labels", _write_labels, *described)
    try:
        handles = tasks.submit_each("write-rows", _write_block, [(number, *shared) for number in numbers])
        results = tasks.gather(tasks.submit_each("list-blocks", itemgetter(0), zip(handles)), "write rows")
    finally:
        labels, attributes = tasks.gather([labelling])[0]
    for number, result in zip(numbers, results, strict=True):
        if isinstance(result, RepeatedEntryError):
            raise result
        blocks[number] = result
    counts += tasks.reduce(handles, _add_counts)[1] if handles else 0
    in_order = [blocks[number] for number in range(grid.n_blocks)]
    manifest = conclude(
        folder, grid, ratings.columns, in_order, counts, labels, origin, has_dates, attributes
    )
    names = ratings.items.column_names[1:] if ratings.items else []
    return replace(manifest, item_attributes=names, is_whole=origin.is_whole)


def _can_keep(earlier: Store, grid: Grid, columns: Columns) -> bool:
    """Whether a block with the same users and ratings has the same files as before."""
    old = earlier.grid
    if not earlier.manifest.blocks or (old.layout, old.rows_per_block) != (grid.layout, grid.rows_per_block):
        return False
    if grid.layout == "dense":
        # The array's type was chosen before repeats were merged, so it may be wider than the manifest's.
        same_type = earlier.files.metadata("value")["data_type"] == grid.value_type
        same_type &= not earlier.has_dates or earlier.files.metadata("date")["data_type"] == "float64"
        return same_type and old.chunks == grid.chunks and earlier.columns.names == columns.names
    same_places = earlier.columns.names == (columns.names or ())[: old.n_columns]
    return same_places and (old.n_columns <= 2**16) == (grid.n_columns <= 2**16)


def _unchanged(
    earlier_ids: tuple[ids.Ids, ids.Ids], all_ids: tuple[ids.Ids, ids.Ids], grid: Grid, rated: np.ndarray
) -> list[int]:
    """The blocks that have the same users as before, and none of the source's ratings."""
    before, now = ids.as_text(earlier_ids[0]), ids.as_text(all_ids[0])
    unrated = np.flatnonzero(rated == 0).tolist()
    return [number for number in unrated if before[grid.rows(number)].equals(now[grid.rows(number)])]


def _ratings_by_block(routes: list[Route]) -> np.ndarray:
    return np.diff(np.sum([piece.record_offsets for piece in routes], 0))


def _count_users(all_ids: tuple[ids.Ids, ids.Ids]) -> tuple[int, ids.Ids]:
    return len(all_ids[0]), all_ids[1]


def _user_at(all_ids: tuple[ids.Ids, ids.Ids], row: int) -> str:
    return str(all_ids[0][row])


def _add_counts(results: list[tuple[Any, np.ndarray]]) -> tuple[None, np.ndarray]:
    return None, np.array([counts for _, counts in results]).sum(axis=0, dtype=np.int64)


def _column_counts(store: Store, numbers: Sequence[int]) -> np.ndarray:
    parts = store.table().parts
    table = Table(tuple(parts[number] for number in numbers), store.columns)
    return np.asarray(table.reduce("count-entries", _count) if numbers else 0, np.int64)


def _count(block: Block) -> np.ndarray:
    return count_codes(block.indices, block.n_columns)


def _ids_of(store: Store) -> tuple[ids.Ids, ids.Ids]:
    return ids.encode(store.files.texts("row"))[0], ids.encode(store.files.texts("column"))[0]


def _merge_ids(parts: list[Any]) -> tuple[ids.Ids, ids.Ids]:
    pairs = [part.read_index()[::2] if isinstance(part, Partition) else part for part in parts]
    return ids.union([rows for rows, _ in pairs]), ids.union([columns for _, columns in pairs])


def _shuffle_block(
    block: Block,
    job: tuple[Callable[[], pa.Array], Callable[[], Block] | None, Location, np.ndarray | None],
    items: ids.Ids,
) -> Partition:
    load_ids, load_dates, location, kept = job
    days = None if load_dates is None else narrowed(load_dates().values.astype(float), np.int32)
    users = load_ids()
    if kept is not None:
        days = None if days is None else days[kept[block.entry_rows]]
        block, users = block.take(np.flatnonzero(kept)), users.filter(kept)
    entries = Entries.of_block(block, ids.encode(users)[0])
    return write_partition(replace(entries, column_ids=items, days=days), location)


def _write_block(
    number: int,
    routes: list[Route],
    n_earlier: int,
    duplicates: str,
    has_dates: bool,
    grid: Grid,
    folder: Location,
) -> tuple[Written | RepeatedEntryError, np.ndarray]:
    try:
        block, days = gather_block(routes, n_earlier, grid, number, duplicates)
    except RepeatedEntryError as error:
        # The first in row order is reported, whichever worker is quickest.
        return error, np.zeros(0, np.int32)
    write = write_log if has_repeats(block) else write_block
    return write(folder, grid, number, block, days if has_dates else None), _count(merged(block))


def _write_labels(
    all_ids: tuple[ids.Ids, ids.Ids],
    titles: dict[str, str],
    users: pa.Table | None,
    described: pa.Table | None,
    folder: Location,
    rows_per_block: int,
) -> tuple[tuple[Checksums, str], list[str]]:
    """It gives the files with their digest, and the attributes' names."""
    rows, items = map(ids.as_text, all_ids)
    arrays, attributes = {"row": rows, "column": items}, []
    if users is not None:
        attributes, places = users.column_names[1:], pc.index_in(rows, users[ID].combine_chunks())
        for place, name in enumerate(attributes):
            arrays[f"attributes/{place}"] = users[name].take(places).combine_chunks()
    names = attributes + (described.column_names if described else [])
    for place, column in enumerate(described.columns if described else ()):
        arrays[f"item_attributes/{place}"] = column.combine_chunks()
    labels_digest = digest([names, [digest_texts(texts) for texts in arrays.values()]])
    if titles:
        arrays["title"] = pa.array([titles.get(name) for name in items.to_pylist()], pa.string())
    checksums = save_groups(folder, ["attributes"] * bool(attributes) + ["item_attributes"] * bool(described))
    for path, texts in arrays.items():
        dimension = _DIMENSIONS.get(path.partition("/")[0], "row")
        chunk = rows_per_block if dimension == "row" else 2**18
        checksums |= save_array(folder, path, texts, dimension, chunk)
    return (checksums, labels_digest), attributes
