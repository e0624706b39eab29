"""The parts of metrics.json that describe the run and its data."""

import json
import math
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import numpy as np

from pvdask import __version__
from pvdask.data.block import Block
from pvdask.data.table import Table
from pvdask.datasets.catalog import Located
from pvdask.datasets.simulate import is_simulated
from pvdask.io.store.store import Store
from pvdask.workflow.run_model import row_counts
from pvdask.workflow.settings import RunSettings

FORMAT_VERSION = 1

_LIBRARIES = ("numpy", "scipy", "numba", "dask", "distributed", "zarr", "scikit-learn")
_PICTURE_ROWS, _PICTURE_COLUMNS = 48, 96
_SAMPLED_BLOCKS = 8


def describe_run(settings: RunSettings, source: Located, store: Store) -> dict[str, Any]:
    versions = {"pvdask": __version__, "python": platform.python_version()}
    return {
        "format_version": FORMAT_VERSION,
        "title": settings.title,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "seed": settings.model.seed,
        "versions": versions | {name: version(name) for name in _LIBRARIES},
        "data": {
            "source": settings.source,
            "simulated": is_simulated(source.location),
            "credit": source.credit,
            "fingerprint": store.fingerprint,
            "kind": "ratings" if store.columns.ratings else "table",
            "layout": store.layout,
            "rows": store.n_rows,
            "columns": store.columns.count,
            "observed": store.n_entries,
            "gaps": _gaps(store),
        },
    }


def as_json(metrics: dict[str, Any]) -> bytes:
    return json.dumps(_finite(metrics), indent=1, ensure_ascii=False).encode(errors="replace")


def _finite(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _finite(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_finite(value) for value in node]
    node = node.item() if isinstance(node, np.generic) else node
    return None if isinstance(node, float) and not math.isfinite(node) else node


def _gaps(store: Store) -> dict[str, Any]:
    """The observed share in each cell of a coarse grid over a sample of rows, the fullest rows first."""
    table, columns = store.table(), store.columns
    table = Table(table.parts[:: -(-len(table.parts) // _SAMPLED_BLOCKS)], columns).persist()
    named = columns.count <= _PICTURE_COLUMNS and not columns.ratings
    column_cells = _cells(np.arange(columns.count) if named else -store.column_counts, _PICTURE_COLUMNS)
    row_cells = _cells(-row_counts(table), _PICTURE_ROWS)
    sizes = np.outer(np.bincount(row_cells), np.bincount(column_cells))
    counts = sum(
        table.map("picture-gaps", _count_cells, column_cells, sizes.shape, each=table.split(row_cells))
    )
    return {"shares": np.round(counts / sizes, 6).tolist(), **({"columns": columns.names} if named else {})}


def _cells(keys: np.ndarray, most: int) -> np.ndarray:
    ranks = np.argsort(np.argsort(keys, kind="stable"))
    return ranks * min(most, len(keys)) // len(keys)


def _count_cells(
    block: Block, row_cells: np.ndarray, column_cells: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    cells = np.repeat(row_cells * shape[1], block.row_counts) + column_cells[block.indices]
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
