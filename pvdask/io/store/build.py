"""What every new version of a store needs: blocks written by tasks, or kept, and a manifest of them."""

import hashlib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from pvdask.data.block import Block
from pvdask.data.log import merged_with_days
from pvdask.data.table import Columns, Kind
from pvdask.data.texts import listed_labels
from pvdask.io.location import Location
from pvdask.io.store import ids
from pvdask.io.store.files import Checksums, save_array, save_groups, save_root
from pvdask.io.store.layouts import LOGS, Grid, compact, save_block, save_grid, save_sparse
from pvdask.io.store.manifest import Manifest, digest

_DENSE_FROM = 0.25
_OF_BLOCK = re.compile(r"(?:(?:value|observed|date|row|text/\d+)/c|blocks|repeats)/(\d+)")


@dataclass(frozen=True)
class Written:
    """A block's files, and its record in the manifest."""

    checksums: Checksums
    record: dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """How a version's data was read, and the digests of its snapshot and batches."""

    options: dict[str, Any]
    sources: list[str]
    fields: tuple[str, ...] = ()
    is_whole: bool = True


def layout_for(n_entries: float, n_rows: int, n_columns: int) -> str:
    return "dense" if n_entries >= _DENSE_FROM * n_rows * n_columns else "sparse"


def value_type_of(blocks: Sequence[Written]) -> str:
    return "float32" if all(block.record["float32"] for block in blocks) else "float64"


def write_block(
    folder: Location,
    grid: Grid,
    number: int,
    block: Block,
    days: np.ndarray | None = None,
    hashed: Block | None = None,
) -> Written:
    """The digest covers `hashed` if it is given, and otherwise the block."""
    arrays = compact(block, days)
    content = _digest_arrays(arrays if hashed is None else compact(hashed, days))
    record = {"digest": content, "float32": bool(arrays["value"].dtype != np.float64)}
    return Written(save_block(folder, grid, number, block, arrays), record)


def write_log(folder: Location, grid: Grid, number: int, log: Block, days: np.ndarray | None) -> Written:
    """Each pair's total as the block, and the events beside it."""
    written, arrays = write_block(folder, grid, number, *merged_with_days(log, days)), compact(log, days)
    is_narrow = written.record["float32"] and arrays["value"].dtype != np.float64
    record = {"digest": _digest_arrays(arrays), "float32": bool(is_narrow)}
    return Written(written.checksums | save_sparse(folder, f"{LOGS}/{number}", arrays), record)


def _digest_arrays(arrays: dict[str, np.ndarray]) -> str:
    content = hashlib.sha256()
    for array in arrays.values():
        content.update(array.dtype.name.encode())
        content.update(array.data)
    return content.hexdigest()


def keep_blocks(earlier: Manifest, numbers: Collection[int]) -> dict[int, Written]:
    """Blocks for the next version that stay where they are. Each file names the version that wrote it."""
    kept = {number: Written({}, earlier.blocks[number]) for number in numbers}
    for name, checksum in earlier.files.items():
        if (found := _OF_BLOCK.match(name)) and int(found[1]) in kept:
            has_home = checksum.count(":") > 1
            kept[int(found[1])].checksums[name] = checksum if has_home else f"{checksum}:{earlier.version}"
    return kept


def digest_texts(texts: pa.Array) -> str:
    letters, offsets = ids.text_buffers(texts.fill_null(""))
    content = hashlib.sha256((offsets - offsets[0]).data)
    content.update(letters[offsets[0] : offsets[-1]].data)
    return content.hexdigest()


def conclude(
    folder: Location,
    grid: Grid,
    columns: Columns,
    blocks: Sequence[Written],
    column_counts: np.ndarray,
    labels: tuple[Checksums, str],
    origin: Origin,
    has_dates: bool = False,
    attributes: Sequence[str] = (),
) -> Manifest:
    """Write what is left, and describe the version. `labels` are the other arrays' files and their digest."""
    checksums = {name: checksum for block in blocks for name, checksum in block.checksums.items()}
    checksums |= save_groups(folder, [LOGS] * any(name.startswith(f"{LOGS}/") for name in checksums))
    checksums |= labels[0] | save_grid(folder, grid, has_dates)
    checksums |= save_array(folder, "column_count", column_counts, "column")
    # A zarr reader would take the chunks that lie in other versions' folders for missing data.
    if folder.is_local or all(checksum.count(":") == 1 for checksum in checksums.values()):
        # In a bucket nothing else lies in the group, and each sparse block would cost several requests.
        checksums |= save_root(folder, checksums if folder.is_local or grid.layout == "dense" else None)

    categories = {str(place): list(names) for place, names in listed_labels(columns).items()}
    in_order = {place: sorted(names) for place, names in categories.items()}
    temporal = {str(j): kind for j, kind in enumerate(columns.kinds) if kind in (Kind.DATES, Kind.TIMES)}
    return Manifest(
        version=folder.name,
        layout=grid.layout,
        n_rows=grid.n_rows,
        n_columns=grid.n_columns,
        n_entries=int(column_counts.sum()),
        rows_per_block=grid.rows_per_block,
        value_type=value_type_of(blocks),
        ratings=columns.ratings,
        has_dates=has_dates,
        categories=categories,
        attributes=list(attributes),
        fingerprint=digest([labels[1], in_order, columns.ratings, [b.record["digest"] for b in blocks]]),
        options=origin.options,
        sources=origin.sources,
        fields=list(origin.fields),
        files=dict(sorted(checksums.items())),
        blocks=[block.record for block in blocks],
        kinds=None if columns.ratings or Kind.UNKNOWN in columns.kinds else temporal,
        conventions={str(place): saved for place, saved in columns.conventions.items()},
    )
