"""Writing one version of a store from shuffled partitions, with a task for each block."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from pvdask._loops.regroup import count_codes
from pvdask.data.table import Columns, rows_per_block
from pvdask.io.location import Location
from pvdask.io.store import ids
from pvdask.io.store.files import METADATA, TEXTS_PER_CHUNK, Checksums, save_array, save_groups, save_root
from pvdask.io.store.layouts import Grid, compact, save_block
from pvdask.io.store.manifest import Manifest, digest
from pvdask.io.store.shuffle import Partition, RepeatedEntryError, Route, gather_block, route
from pvdask.parallel import tasks

_DENSE_FROM = 0.25
_MERGED_AT_ONCE = 8


@dataclass(frozen=True)
class Contents:
    """The data of a version. Entries in the first `n_earlier` partitions give way to later ones."""

    partitions: Sequence[Partition]
    all_ids: tasks.Handle
    row_labels: pa.Array
    columns: Columns
    n_earlier: int = 0
    titles: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, pa.Array] = field(default_factory=dict)
    fields: tuple[str, ...] = ()
    date_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Written:
    checksums: Checksums
    digest: str
    column_counts: np.ndarray
    single_precision: bool


def merge_ids(partitions: Sequence[Partition]) -> tasks.Handle:
    """The distinct row ids and column ids of all the partitions, in order."""
    handles: list[Any] = list(partitions)
    while True:
        groups = [
            handles[start : start + _MERGED_AT_ONCE] for start in range(0, len(handles), _MERGED_AT_ONCE)
        ]
        handles = [tasks.submit("merge-ids", _merge_ids, group) for group in groups]
        if len(handles) == 1:
            return handles[0]


def build(
    contents: Contents, folder: Location, layout: str | None, options: dict[str, Any], sources: list[str]
) -> Manifest:
    """Write the arrays into `folder`. With no `layout`, the density decides between dense and sparse."""
    n_rows, n_columns = len(contents.row_labels), contents.columns.count
    size = rows_per_block(n_rows, n_columns)
    routes = tasks.run_each(
        "number-rows", route, [(piece, contents.all_ids, size) for piece in contents.partitions]
    )
    if layout is None:
        n_entries = sum(int(piece.record_offsets[-1]) for piece in routes)
        layout = "dense" if n_entries >= _DENSE_FROM * n_rows * n_columns else "sparse"
    single = options["duplicates"] != "mean" and all(piece.single_precision for piece in contents.partitions)
    grid = Grid(layout, n_rows, n_columns, size, "float32" if single else "float64")
    has_dates = any(piece.has_dates for piece in contents.partitions)

    shared = (tasks.broadcast(routes), contents.n_earlier, options["duplicates"], has_dates, grid, folder)
    handles = [tasks.submit("write-rows", _write_block, number, *shared) for number in range(grid.n_blocks)]
    try:
        checksums, labels_digest = _write_labels(contents, folder)
    finally:
        blocks = tasks.gather(handles, "write rows")
    for block in blocks:
        if isinstance(block, RepeatedEntryError):
            raise block
        checksums |= block.checksums
    counts = sum((block.column_counts for block in blocks), np.zeros(n_columns, np.int64))
    checksums |= save_array(folder, "column_count", counts, "column")
    if contents.date_columns:
        is_date = np.isin(contents.columns.names or (), contents.date_columns)
        checksums |= save_array(folder, "column_is_date", is_date, "column")
    members = [name for name in checksums if name.endswith(METADATA)]
    checksums |= save_root(folder, members if layout == "dense" else None)

    categories = {str(place): list(names) for place, names in contents.columns.categories.items()}
    content = [labels_digest, categories, contents.columns.ratings, [block.digest for block in blocks]]
    return Manifest(
        version=folder.name,
        layout=layout,
        n_rows=n_rows,
        n_columns=n_columns,
        n_entries=int(counts.sum()),
        rows_per_block=size,
        value_type="float32" if all(block.single_precision for block in blocks) else "float64",
        ratings=contents.columns.ratings,
        has_dates=has_dates,
        categories=categories,
        attributes=list(contents.attributes),
        fingerprint=digest(content),
        options=options,
        sources=sources,
        fields=list(contents.fields),
        files=dict(sorted(checksums.items())),
    )


def _merge_ids(parts: list[Any]) -> tuple[ids.Ids, ids.Ids]:
    pairs = [part.read_index()[::2] if isinstance(part, Partition) else part for part in parts]
    return ids.union([rows for rows, _ in pairs]), ids.union([columns for _, columns in pairs])


def _write_block(
    number: int,
    routes: list[Route],
    n_earlier: int,
    duplicates: str,
    has_dates: bool,
    grid: Grid,
    folder: Location,
) -> _Written | RepeatedEntryError:
    try:
        block, days = gather_block(routes, n_earlier, grid, number, duplicates)
    except RepeatedEntryError as error:
        return error  # The first in row order is reported, whichever worker is quickest.
    arrays = compact(block, days if has_dates else None)
    content = hashlib.sha256()
    for array in arrays.values():
        content.update(array.dtype.name.encode())
        content.update(array.data)
    checksums = save_block(folder, grid, number, arrays)
    single = arrays["value"].dtype != np.float64
    return _Written(checksums, content.hexdigest(), count_codes(block.indices, grid.n_columns), single)


def _write_labels(contents: Contents, folder: Location) -> tuple[Checksums, str]:
    names = contents.columns.names or ()
    arrays = {"row": contents.row_labels, "column": pa.array(names, pa.string())}
    arrays |= {f"attributes/{place}": values for place, values in enumerate(contents.attributes.values())}
    labels_digest = digest([list(contents.attributes), [_digest_texts(texts) for texts in arrays.values()]])
    if contents.titles:
        arrays["title"] = pa.array([contents.titles.get(name) for name in names], pa.string())
    checksums = save_groups(folder, ["attributes"] if contents.attributes else [])
    for path, texts in arrays.items():
        dimension = "column" if path in ("column", "title") else "row"
        checksums |= save_array(folder, path, texts, dimension, TEXTS_PER_CHUNK)
    return checksums, labels_digest


def _digest_texts(texts: pa.Array) -> str:
    letters, offsets = ids.text_buffers(texts.fill_null(""))
    content = hashlib.sha256((offsets - offsets[0]).data)
    content.update(letters[offsets[0] : offsets[-1]].data)
    return content.hexdigest()
