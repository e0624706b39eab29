"""A complete store: its entries, its labels and its mask layers."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from pvdask._loops.regroup import find_entries
from pvdask.data.block import Block
from pvdask.data.log import has_repeats, ordinals
from pvdask.data.table import Columns, Kind, Part, Table, block_sizes
from pvdask.data.texts import Texts, stored_texts
from pvdask.exceptions import InputError, name_some
from pvdask.io.location import Location
from pvdask.io.store import ids, versions
from pvdask.io.store.files import METADATA, Files, save_array, save_groups
from pvdask.io.store.layouts import Grid, Recoding, block_files, load_block, sparse_group
from pvdask.io.store.manifest import MANIFEST, Manifest
from pvdask.io.store.options import ReadOptions
from pvdask.parallel import tasks

if TYPE_CHECKING:
    import pandas as pd

# The name of the first column in a table of attributes. No attribute has it.
ID = ""
_CHECKING_TASKS = 16
_PAIRS_PER_CHUNK = 2**17
_IDS_PER_CHUNK_IN_FORMAT_1 = 2**18

# One block's part of a mask layer: the files that hold it, the array's path, and its start and stop there.
_LayerPart = tuple[Files, str, int, int]


class Store:
    def __init__(self, location: Location, manifest: Manifest) -> None:
        self.location, self.manifest = location, manifest
        self.layout, self.fingerprint = manifest.layout, manifest.fingerprint
        self.n_rows, self.n_entries, self.has_dates = manifest.n_rows, manifest.n_entries, manifest.has_dates
        self.grid = Grid(
            self.layout, self.n_rows, manifest.n_columns, manifest.rows_per_block, manifest.value_type
        )

    @classmethod
    def open(cls, location: Location) -> "Store":
        return cls(location, Manifest.read(location))

    @property
    def files(self) -> Files:
        return Files(self.location, self.manifest.version, self.manifest.files)

    @property
    def options(self) -> ReadOptions:
        return ReadOptions.from_dict(self.manifest.options)

    @property
    def has_ids(self) -> bool:
        """Without ids, rows are identified by their positions."""
        return self.manifest.ratings or bool(self.options.id_column)

    @cached_property
    def columns(self) -> Columns:
        names = tuple(self.files.texts("column").to_pylist())
        categories: dict[int, Sequence[str]] = {
            place: Texts(tuple(self._text_loaders(f"text/{place}")), self.grid.rows_per_block, self.n_rows)
            for place in range(len(names))
            if f"text/{place}/{METADATA}" in self.manifest.files
        }
        categories |= {place: tuple(sorted(labels)) for place, labels in self.stored_categories.items()}
        options, ratings = self.options, self.manifest.ratings
        kinds = () if ratings else self._kinds()
        columns = Columns(len(names), names, categories, ratings, kinds, options.missing, options.dates)
        return replace(
            columns, conventions={int(j): saved for j, saved in (self.manifest.conventions or {}).items()}
        )

    def _kinds(self) -> tuple[str, ...]:
        temporal, usual = self.manifest.kinds, Kind.NUMBERS
        if temporal is None:  # Format 1 marks dates, but does not tell times from numbers.
            has_dates = "column_is_date/zarr.json" in self.manifest.files
            dated = np.flatnonzero(self.files.array("column_is_date")) if has_dates else ()
            temporal, usual = dict.fromkeys(map(str, dated), Kind.DATES), Kind.UNKNOWN
        counts = enumerate(self.column_counts.tolist())
        return tuple(temporal.get(str(place), usual if count else Kind.EMPTY) for place, count in counts)

    @property
    def stored_categories(self) -> dict[int, tuple[str, ...]]:
        """The labels in the order of their codes in the files, where each batch's new ones come last."""
        return {int(place): tuple(labels) for place, labels in self.manifest.categories.items()}

    @cached_property
    def column_counts(self) -> np.ndarray:
        """How many entries each column has."""
        return self.files.array("column_count")

    @cached_property
    def titles(self) -> dict[str, str]:
        if "title/zarr.json" not in self.manifest.files:
            return {}
        titles = self.files.texts("title").to_pylist()
        return {self.columns.name(place): title for place, title in enumerate(titles) if title}

    @cached_property
    def date_columns(self) -> tuple[str, ...]:
        """The names of a table's columns whose values are days since 1970."""
        return tuple(self.columns.name(j) for j, kind in enumerate(self.columns.kinds) if kind == Kind.DATES)

    def row_ids(self) -> np.ndarray:
        return self.files.texts("row").to_numpy(zero_copy_only=False)

    def id_loaders(self) -> list[Callable[[], pa.Array]]:
        """For each block of `table()`, a small function that loads its rows' ids as text, on any worker."""
        if self.has_ids:
            return self._text_loaders("row")
        return [partial(_row_numbers, span.start, span.stop) for span in self._spans]

    @property
    def _spans(self) -> list[slice]:
        return list(map(self.grid.rows, range(self.grid.n_blocks)))

    def _text_loaders(self, path: str) -> list[Callable[[], pa.Array]]:
        size, files = (
            self.grid.rows_per_block if self.manifest.blocks else _IDS_PER_CHUNK_IN_FORMAT_1,
            self.files,
        )
        chunks = (
            files.only([f"{path}/{METADATA}", f"{path}/c/{span.start // size}"]) for span in self._spans
        )
        return [
            partial(chunk.texts, path, span.start, span.stop)
            for chunk, span in zip(chunks, self._spans, strict=True)
        ]

    def attribute_texts(self) -> dict[str, pa.Array]:
        return {
            name: self.files.texts(f"attributes/{place}")
            for place, name in enumerate(self.manifest.attributes)
        }

    def attribute_loaders(self, name: str) -> list[Callable[[], pa.Array]]:
        """Like `id_loaders`. Empty text means missing."""
        return self._text_loaders(f"attributes/{self.manifest.attributes.index(name)}")

    def users(self) -> pa.Table | None:
        """The ids, and then the attributes, if there are any."""
        texts = self.attribute_texts()
        return pa.table({ID: self.files.texts("row"), **texts}) if texts else None

    def attributes(self) -> "pd.DataFrame":
        """What is known of each row besides its entries, as text. Empty text means missing."""
        import pandas as pd

        texts = {
            name: values.to_numpy(zero_copy_only=False) for name, values in self.attribute_texts().items()
        }
        return pd.DataFrame(texts, index=pd.RangeIndex(self.n_rows), dtype=object)

    def items(self) -> pa.Table | None:
        """Like `users`. It may have items that are in no entry."""
        if not (names := self.manifest.item_attributes):
            return None
        texts = [self.files.texts(f"item_attributes/{place}") for place in range(len(names) + 1)]
        return pa.table(texts, names=[ID, *names])

    def table(
        self, hide: Sequence[str] = (), dates: bool = False, hashed: bool = False, log: bool = False
    ) -> Table:
        """The entries, less those of the layers in `hide`. With `dates`, they hold days since 1970.

        An entry of text holds its row's number, which is its code in `Texts`, or if `hashed` the text's hash.
        With `log`, repeated events are not added up.
        """
        if dates and not self.has_dates:
            raise InputError(f"The store {self.location} has no dates. Ingest ratings that have them.")
        if unknown := set(hide) - set(self.manifest.layers):
            known = name_some(self.manifest.layers) or "none"
            raise InputError(f"The store {self.location} has no layer {name_some(unknown)}. It has {known}.")
        field, files, grid = "date" if dates else "value", self.files, self.grid
        parts, texts = [], [] if hashed else list(stored_texts(self.columns))
        recoding = Recoding.between(self.stored_categories, self.columns.categories, grid.n_columns)
        for number, size in enumerate(block_sizes(self.n_rows, grid.rows_per_block)):
            hidden = [self._layer_part(name, number) for name in hide]
            group = sparse_group(files, grid, number, log)
            load = partial(_load, block_files(files, grid, number, field, group), grid, number, field, group)
            parts.append(Part(partial(load, hidden, recoding, texts), size))
        return Table(tuple(parts), self.columns)

    def _layer_part(self, name: str, number: int) -> _LayerPart:
        layer = self.manifest.layers[name]
        path, (start, stop) = layer["path"], layer["offsets"][number : number + 2]
        chunks = (f"c/{chunk}" for chunk in range(start // _PAIRS_PER_CHUNK, -(-stop // _PAIRS_PER_CHUNK)))
        return self.files.only(f"{path}/{file}" for file in (METADATA, *chunks)), path, start, stop

    def add_layer(self, name: str, rows: np.ndarray, columns: np.ndarray) -> None:
        """Save these (row, column) positions as a mask layer, replacing any layer of that name."""
        keys = _layer_keys(name, rows, columns, self.grid)
        # The path follows from the content, so a run never loses a layer that it is using.
        path = f"layers/{name}-{hashlib.sha256(keys.data).hexdigest()[:16]}"
        borders = np.arange(self.grid.n_blocks + 1) * self.grid.rows_per_block * self.grid.n_columns
        layer = {"path": path, "offsets": np.searchsorted(keys, borders).tolist()}
        if self.manifest.layers.get(name) == layer:
            return
        folder = versions.home(self.location, self.manifest.version)
        checksums = save_groups(folder, ["layers"]) | save_array(folder, path, keys, "pair", _PAIRS_PER_CHUNK)

        def with_layer(manifest: Manifest) -> Manifest:
            return replace(manifest, files=manifest.files | checksums, layers=manifest.layers | {name: layer})

        while True:
            text = (self.location / MANIFEST).read()
            latest = Manifest.from_bytes(text, self.location)
            if latest.version != self.manifest.version:
                raise versions.changed_meanwhile(self.location)
            if (self.location / MANIFEST).swap(text, with_layer(latest).to_bytes()):
                self.manifest = with_layer(self.manifest)
                return

    def verify(self) -> None:
        """Read every file, and raise an error that names those which are lost, truncated or altered."""
        names = list(self.manifest.files)
        batches = [(self.files.only(names[start::_CHECKING_TASKS]),) for start in range(_CHECKING_TASKS)]
        faults = sorted(chain(*tasks.run_each("check-files", Files.faults, batches)))
        if faults:
            raise self.files.damaged(faults)


def _row_numbers(start: int, stop: int) -> pa.Array:
    return ids.as_text(np.arange(start, stop))


def _load(
    files: Files,
    grid: Grid,
    number: int,
    field: str,
    group: str | None,
    layers: list[_LayerPart],
    recoding: Recoding | None,
    texts: list[int],
) -> Block:
    block = load_block(files, grid, number, field, group)
    if texts:
        rows = grid.rows(number).start + block.entry_rows
        block = replace(block, values=np.where(np.isin(block.indices, texts), rows, block.values))
    for layer_files, path, start, stop in layers:
        if start < stop:
            block = _hide(
                block, layer_files.array(path, start, stop) - grid.rows(number).start * grid.n_columns
            )
    return block if recoding is None else recoding.apply(block)


def _hide(block: Block, keys: np.ndarray) -> Block:
    rows, columns = np.divmod(keys, block.n_columns)
    inside = (rows >= 0) & (rows < block.n_rows)
    found = find_entries(block.indptr, block.indices, rows[inside], columns[inside])
    kept = np.ones(len(block.indices), bool)
    kept[found[found >= 0]] = False
    return block.keep(kept[np.arange(len(kept)) - ordinals(block)] if has_repeats(block) else kept)


def _layer_keys(name: str, rows: np.ndarray, columns: np.ndarray, grid: Grid) -> np.ndarray:
    """A layer's distinct pairs, each as row × columns + column, in order."""
    if not re.fullmatch(r"\w[\w-]*", name, re.ASCII):
        raise InputError(f"{name!r} cannot name a layer. Use letters, digits, '-' and '_'.")
    rows, columns = np.asarray(rows, np.int64), np.asarray(columns, np.int64)
    if rows.shape != columns.shape or rows.ndim != 1:
        raise InputError(f"A layer needs as many rows as columns, not {rows.shape} and {columns.shape}.")
    if ((rows < 0) | (rows >= grid.n_rows) | (columns < 0) | (columns >= grid.n_columns)).any():
        raise InputError(f"Layer {name!r} has pairs outside the store's {grid.n_rows} × {grid.n_columns}.")
    keys = np.sort(rows * grid.n_columns + columns)
    return keys[np.diff(keys, prepend=-1) > 0]
