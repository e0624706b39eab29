"""How a block of rows is stored in zarr arrays, in the dense and in the sparse layout."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from pvdask.data.block import Block
from pvdask.exceptions import InputError
from pvdask.io.location import Location
from pvdask.io.store.files import METADATA, Checksums, Files, save_array, save_chunk, save_groups

# A dense block is cut into chunks of this many columns, so that a wide one never lies in memory whole.
_STRIP = 1_024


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
    def strips(self) -> list[slice]:
        return [
            slice(start, min(start + _STRIP, self.n_columns)) for start in range(0, self.n_columns, _STRIP)
        ]


def narrowed(values: np.ndarray, *types: type) -> np.ndarray:
    """The values in the first of these types that holds them exactly, else as they are."""
    for narrow in types:
        with np.errstate(invalid="ignore", over="ignore"):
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
    return arrays if days is None else arrays | {"date": narrowed(days, np.uint16)}


def save_block(folder: Location, grid: Grid, number: int, arrays: dict[str, np.ndarray]) -> Checksums:
    if grid.layout == "dense":
        return _save_dense(folder, grid, number, arrays)
    checksums = save_groups(folder, [f"blocks/{number}", *(["blocks"] if number == 0 else [])])
    for name, values in arrays.items():
        dimension = "boundary" if name == "indptr" else "entry"
        checksums |= save_array(folder, f"blocks/{number}/{name}", values, dimension)
    return checksums


def block_files(files: Files, grid: Grid, number: int, field: str) -> Files:
    """The files that `load_block` needs. `field` is "value" or "date"."""
    if grid.layout == "dense":
        paths, chunks = [field, "observed"], [f"c/{number}/{strip}" for strip in range(len(grid.strips))]
    else:
        paths, chunks = [f"blocks/{number}/{name}" for name in (field, "indptr", "indices")], ["c/0"]
    return files.only(f"{path}/{name}" for path in paths for name in (METADATA, *chunks))


def load_block(files: Files, grid: Grid, number: int, field: str) -> Block:
    value_type = grid.value_type if field == "value" else "float32"
    if grid.layout == "dense":
        return _load_dense(files, grid, number, field, value_type)
    indptr, indices, values = (
        files.array(f"blocks/{number}/{name}") for name in ("indptr", "indices", field)
    )
    indices, values = indices.astype(np.int32, copy=False), values.astype(value_type, copy=False)
    # Compiled loops check no bounds, and whoever made this store could have made its checksums too.
    span = grid.rows(number)
    bounded = len(indptr) == span.stop - span.start + 1 and indptr[0] == 0 and (np.diff(indptr) >= 0).all()
    in_range = indices.view(np.uint32).max(initial=0) < grid.n_columns
    if not (bounded and in_range and indptr[-1] == len(indices) == len(values)):
        raise InputError(
            f"The store {files.root} is damaged: blocks/{number} is invalid. Ingest its source again."
        )
    return Block(indptr, indices, values, grid.n_columns)


def _save_dense(folder: Location, grid: Grid, number: int, arrays: dict[str, np.ndarray]) -> Checksums:
    chunks = (min(grid.rows_per_block, grid.n_rows), min(_STRIP, grid.n_columns))
    shape = grid.n_rows, grid.n_columns
    checksums: Checksums = {}
    for field, value_type in (("value", grid.value_type), ("date", "float32")):
        if field not in arrays:
            continue
        values, indices = arrays[field].astype(value_type), arrays["indices"].astype(np.int32)
        block = Block(arrays["indptr"], indices, values, grid.n_columns)
        for place, strip in enumerate(grid.strips):
            dense = strip_of(block, strip).to_dense()
            layers = {field: dense, "observed": ~np.isnan(dense)} if field == "value" else {field: dense}
            for path, layer in layers.items():
                checksums |= save_chunk(
                    folder, path, layer, ("row", "column"), shape, chunks, (number, place)
                )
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
        values, observed = (files.chunk(path, (number, place)) for path in (field, "observed"))
        blocks.append(Block.from_dense(np.where(observed, values, np.nan).astype(value_type, copy=False)))
    while len(blocks) > 1:
        blocks = [reduce(Block.beside, blocks[at : at + 2]) for at in range(0, len(blocks), 2)]
    return blocks[0]
