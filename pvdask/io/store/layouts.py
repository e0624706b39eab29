"""How a block of rows is stored in zarr arrays, in the dense and in the sparse layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from pvdask._loops.chunks import expand
from pvdask.data.block import Block
from pvdask.exceptions import InputError
from pvdask.io.location import Location
from pvdask.io.store.files import (
    METADATA,
    Checksums,
    Files,
    save_array,
    save_chunk,
    save_groups,
    save_metadata,
)

# A dense block is cut into chunks of this many columns, so that a wide one never lies in memory whole.
_STRIP = 1_024
_GLANCE = 64
# A block in which users came back to items also has its events one by one in this group.
LOGS = "repeats"


@dataclass(frozen=True)
class Grid:
    layout: str
    n_rows: int
    n_columns: int
    rows_per_block: int
    value_type: str

    @property
    def n_blocks(self) -> int:
        return -(-self.n_rows // self.rows_per_block)

    def rows(self, number: int) -> slice:
        return slice(number * self.rows_per_block, min((number + 1) * self.rows_per_block, self.n_rows))

    @property
    def chunks(self) -> tuple[int, int]:
        """The shape of a dense chunk."""
        return min(self.rows_per_block, self.n_rows), min(_STRIP, self.n_columns)

    @property
    def strips(self) -> list[slice]:
        return [
            slice(start, min(start + _STRIP, self.n_columns)) for start in range(0, self.n_columns, _STRIP)
        ]


@dataclass(frozen=True)
class Recoding:
    """Code c of column j becomes values[starts[j] + c]. A column whose start is negative stays as it is."""

    starts: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, new_values: Mapping[int, Sequence[int] | np.ndarray], n_columns: int) -> "Recoding | None":
        if not new_values:
            return None
        starts = np.full(n_columns, -1, np.int32)
        starts[list(new_values)] = np.cumsum([0, *map(len, new_values.values())])[:-1]
        return cls(starts, np.concatenate(list(new_values.values())))

    @classmethod
    def between(
        cls, old: Mapping[int, Sequence[str]], new: Mapping[int, Sequence[str]], n_columns: int
    ) -> "Recoding | None":
        """From one order of each column's labels to another. None if no code changes."""
        changed = {}
        for place, labels in old.items():
            if labels != new[place][: len(labels)]:
                codes = {label: code for code, label in enumerate(new[place])}
                changed[place] = [codes[label] for label in labels]
        return cls.of(changed, n_columns)

    def apply(self, block: Block, value_type: type | None = None) -> Block:
        starts, values = self.starts[block.indices], block.values.astype(value_type or block.values.dtype)
        coded = np.flatnonzero(starts >= 0)
        values[coded] = self.values[starts[coded] + values[coded].astype(np.int32)]
        return Block(block.indptr, block.indices, values, block.n_columns)


def narrowed(values: np.ndarray, *types: type) -> np.ndarray:
    """The values in the first of these types that holds them exactly, else as they are."""
    for narrow in types:
        with np.errstate(invalid="ignore", over="ignore"):
            if not np.array_equal(values[:_GLANCE].astype(narrow), values[:_GLANCE]):
                continue
            cast: np.ndarray = values.astype(narrow, copy=False)
        if cast is values or np.array_equal(cast, values):
            return cast
    return values


def compact(block: Block, days: np.ndarray | None) -> dict[str, np.ndarray]:
    """The sparse layout's arrays. They depend only on the content, so the fingerprint hashes them too."""
    arrays = {
        "indptr": block.indptr,
        "indices": block.indices.astype(np.uint16) if block.n_columns <= 2**16 else block.indices,
        "value": narrowed(block.values, np.uint8, np.float32),
    }
    return arrays if days is None else arrays | {"date": narrowed(days, np.uint16, np.int32)}


def save_grid(folder: Location, grid: Grid, has_dates: bool) -> Checksums:
    """Write the metadata that the blocks share."""
    if grid.layout == "sparse":
        return save_groups(folder, ["blocks"])
    types = {"value": grid.value_type, "observed": "bool"} | ({"date": "float64"} if has_dates else {})
    checksums: Checksums = {}
    for path, data_type in types.items():
        shape = grid.n_rows, grid.n_columns
        checksums |= save_metadata(folder, path, data_type, ("row", "column"), shape, grid.chunks)
    return checksums


def save_block(
    folder: Location, grid: Grid, number: int, block: Block, arrays: dict[str, np.ndarray]
) -> Checksums:
    """`arrays` are those that `compact` makes of the block."""
    if grid.layout == "dense":
        return _save_dense(folder, grid, number, block, arrays.get("date"))
    return save_sparse(folder, f"blocks/{number}", arrays)


def save_sparse(folder: Location, group: str, arrays: dict[str, np.ndarray]) -> Checksums:
    checksums = save_groups(folder, [group])
    for name, values in arrays.items():
        checksums |= save_array(
            folder, f"{group}/{name}", values, "boundary" if name == "indptr" else "entry"
        )
    return checksums


def sparse_group(files: Files, grid: Grid, number: int, log: bool) -> str | None:
    """The group that holds a block, or its log if that is asked for and differs. None if it is dense."""
    if log and f"{LOGS}/{number}/{METADATA}" in files.checksums:
        return f"{LOGS}/{number}"
    return None if grid.layout == "dense" else f"blocks/{number}"


def block_files(files: Files, grid: Grid, number: int, field: str, group: str | None) -> Files:
    """The files that `load_block` needs. `field` is "value" or "date"."""
    if group is None:
        paths, chunks = [field], [f"c/{number}/{strip}" for strip in range(len(grid.strips))]
    else:
        paths, chunks = [f"{group}/{name}" for name in (field, "indptr", "indices")], ["c/0"]
    return files.only(f"{path}/{name}" for path in paths for name in (METADATA, *chunks))


def load_block(files: Files, grid: Grid, number: int, field: str, group: str | None) -> Block:
    value_type = grid.value_type if field == "value" else "float64"
    if group is None:
        return _load_dense(files, grid, number, field, value_type)
    indptr, indices, values = (files.array(f"{group}/{name}") for name in ("indptr", "indices", field))
    if field == "date" and values.dtype.kind != "f":  # Whole days need only half the memory.
        value_type = "float32"
    indices, values = indices.astype(np.int32, copy=False), values.astype(value_type, copy=False)
    # Compiled loops check no bounds, and whoever made this store could have made its checksums too.
    span = grid.rows(number)
    bounded = len(indptr) == span.stop - span.start + 1 and indptr[0] == 0 and (np.diff(indptr) >= 0).all()
    in_range = indices.view(np.uint32).max(initial=0) < grid.n_columns
    if not (bounded and in_range and indptr[-1] == len(indices) == len(values)):
        raise InputError(f"The store {files.root} is damaged: {group} is invalid. Ingest its source again.")
    return Block(indptr, indices, values, grid.n_columns)


def _save_dense(
    folder: Location, grid: Grid, number: int, block: Block, days: np.ndarray | None
) -> Checksums:
    checksums: Checksums = {}
    for field, values, value_type in ("value", block.values, grid.value_type), ("date", days, "float64"):
        if values is None:
            continue
        with np.errstate(over="ignore"):  # If the type is too narrow, the block is written again.
            whole = Block(block.indptr, block.indices, values.astype(value_type, copy=False), grid.n_columns)
        for place, strip in enumerate(grid.strips):
            dense = np.full(grid.chunks, np.nan, value_type)
            expand(*strip_of(whole, strip).arrays, dense)
            layers = {field: dense, "observed": dense == dense} if field == "value" else {field: dense}
            for path, layer in layers.items():
                checksums |= save_chunk(folder, path, layer, grid.chunks, (number, place))
    return checksums


def strip_of(block: Block, strip: slice) -> Block:
    width = strip.stop - strip.start
    if width == block.n_columns:
        return block
    numbers = np.full(block.n_columns, -1, np.int32)
    numbers[strip] = np.arange(width)
    return block.renumber(numbers, width)


def _load_dense(files: Files, grid: Grid, number: int, field: str, value_type: str) -> Block:
    blocks = []
    for place in range(len(grid.strips)):
        # A missing entry is NaN, so `observed` is there only for other readers of zarr.
        blocks.append(Block.from_dense(files.chunk(field, (number, place)).astype(value_type, copy=False)))
    while len(blocks) > 1:
        blocks = [reduce(Block.beside, blocks[at : at + 2]) for at in range(0, len(blocks), 2)]
    return blocks[0]
