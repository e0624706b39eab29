"""Named mask layers: (row, column) pairs that a table can hide, kept apart from the data."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from pvdask._loops.regroup import find_entries
from pvdask.data.block import Block
from pvdask.exceptions import InputError
from pvdask.io.location import Location
from pvdask.io.store.files import METADATA, Checksums, Files, save_array, save_groups
from pvdask.io.store.layouts import Grid

_PAIRS_PER_CHUNK = 2**17


@dataclass(frozen=True)
class Hidden:
    """One block's share of a layer, whose pairs are held as row × columns + column, in order."""

    files: Files
    path: str
    start: int
    stop: int
    first_row: int

    def apply(self, block: Block) -> Block:
        if self.start == self.stop:
            return block
        rows, columns = np.divmod(self.files.array(self.path, self.start, self.stop), block.n_columns)
        rows -= self.first_row
        inside = (rows >= 0) & (rows < block.n_rows)
        found = find_entries(block.indptr, block.indices, rows[inside], columns[inside])
        kept = np.ones(len(block.indices), bool)
        kept[found[found >= 0]] = False
        return block.keep(kept)


def layer_keys(name: str, rows: np.ndarray, columns: np.ndarray, grid: Grid) -> np.ndarray:
    if not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
        raise InputError(f"{name!r} cannot name a layer. Use letters, digits, '-' and '_'.")
    rows, columns = np.asarray(rows, np.int64), np.asarray(columns, np.int64)
    if rows.shape != columns.shape or rows.ndim != 1:
        raise InputError(f"A layer needs as many rows as columns, not {rows.shape} and {columns.shape}.")
    if ((rows < 0) | (rows >= grid.n_rows) | (columns < 0) | (columns >= grid.n_columns)).any():
        raise InputError(f"Layer {name!r} has pairs outside the store's {grid.n_rows} × {grid.n_columns}.")
    keys = np.sort(rows * grid.n_columns + columns)
    return keys[np.diff(keys, prepend=-1) > 0]


def describe(name: str, keys: np.ndarray, grid: Grid) -> dict[str, Any]:
    """The manifest's entry. The path follows the content, so a run never loses a layer that it is using."""
    borders = np.arange(grid.n_blocks + 1) * grid.rows_per_block * grid.n_columns
    path = f"layers/{name}-{hashlib.sha256(keys.data).hexdigest()[:16]}"
    return {"path": path, "offsets": np.searchsorted(keys, borders).tolist()}


def save_layer(folder: Location, layer: dict[str, Any], keys: np.ndarray) -> Checksums:
    return save_groups(folder, ["layers"]) | save_array(folder, layer["path"], keys, "pair", _PAIRS_PER_CHUNK)


def block_share(files: Files, layer: dict[str, Any], grid: Grid, number: int) -> Hidden:
    start, stop = layer["offsets"][number : number + 2]
    chunks = (f"c/{chunk}" for chunk in range(start // _PAIRS_PER_CHUNK, -(-stop // _PAIRS_PER_CHUNK)))
    own = files.only(f"{layer['path']}/{name}" for name in (METADATA, *chunks))
    return Hidden(own, layer["path"], start, stop, grid.rows(number).start)
