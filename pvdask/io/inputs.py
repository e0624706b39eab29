"""Whatever users hold as X, as a Table."""

import os
import sys
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse
from sklearn.utils import check_array

from pvdask.data.block import Block
from pvdask.data.table import FEW_ROWS, Columns, Part, Table, rows_per_block
from pvdask.exceptions import InputError, name_some
from pvdask.io.dates import as_days
from pvdask.io.location import Location
from pvdask.io.store.store import Store
from pvdask.parallel import tasks

_TEXT = pd.StringDtype, pd.CategoricalDtype


def as_table(X: Any) -> Table:
    if isinstance(X, Table):
        return X
    if isinstance(X, str | os.PathLike):
        return Store.open(Location.of(X)).table()
    if _is(X, "xarray", "Dataset"):
        return _from_dataset(X)
    if _is(X, "xarray", "DataArray"):
        return _from_data_array(X)
    if _is(X, "dask.dataframe", "DataFrame"):
        return _from_dask_frame(X)
    if _is(X, "pyarrow", "Table") or _is(X, "polars", "DataFrame"):
        X = X.to_pandas()
    if isinstance(X, pd.DataFrame):
        if (table := _from_few_rows(X)) is not None:
            return table
        categories = {j: _categories(X.iloc[:, j]) for j in range(X.shape[1]) if _holds_text(X.iloc[:, j])}
        columns = Columns(X.shape[1], _names(X.columns), categories)
        return _from_array(_frame_numbers(X, columns), columns)
    return _from_array(X)


def row_ids(X: Any, n_rows: int) -> np.ndarray:
    """As text: a store's ids, a data frame's index if it has a name, or else numbers from 0."""
    if isinstance(X, str | os.PathLike):
        return Store.open(Location.of(X)).row_ids()
    index = _named_index(X)
    return np.array([str(label) for label in (range(n_rows) if index is None else index)], object)


def id_loaders(X: Any, table: Table) -> list[Callable[[], pa.Array]]:
    """For each block of `as_table(X)`, a function that gives its part of `row_ids`."""
    if isinstance(X, str | os.PathLike):
        return Store.open(Location.of(X)).id_loaders()
    if (index := _named_index(X)) is not None:
        return [partial(_as_text, index[start:stop]) for start, stop in pairwise(table.offsets)]
    return [partial(_as_text, pd.RangeIndex(start, stop)) for start, stop in pairwise(table.offsets)]


def _named_index(X: Any) -> pd.Index | None:
    index = X.indexes.get("row") if _is(X, "xarray", "Dataset") else getattr(X, "index", None)
    return index if isinstance(index, pd.Index) and any(index.names) else None


def _as_text(index: pd.Index) -> pa.Array:
    is_whole = index.dtype.kind in "iu" and not index.hasnans
    return pa.array(index).cast(pa.string()) if is_whole else pa.array(list(map(str, index)), pa.string())


def as_block(X: Any) -> Block:
    """All of X in this process."""
    return (
        _checked_block(X, None)
        if isinstance(X, np.ndarray) or scipy.sparse.issparse(X)
        else as_table(X).collect()
    )


def _is(X: Any, module: str, name: str) -> bool:
    """isinstance, without importing a library that the caller has not."""
    return module in sys.modules and isinstance(X, getattr(sys.modules[module], name))


def _names(labels: pd.Index) -> tuple[str, ...] | None:
    """Only the default 0, 1, 2, ... names nothing: other numbers, as in pivoted ratings, are ids."""
    names = labels.tolist()
    if names == list(range(len(names))):
        return None
    if labels.has_duplicates:
        raise InputError(
            f"X has several columns named {name_some(labels[labels.duplicated()])}. Rename them."
        )
    return tuple(map(str, names))


def _from_few_rows(frame: pd.DataFrame) -> Table | None:
    """pandas takes longer to hand over one column than a model to score a row, so all come at once.

    None leaves more rows, and rarer kinds of column, to the general way.
    """
    if not 0 < len(frame) <= FEW_ROWS or frame.shape[1] < 2:
        return None
    dtypes = frame.dtypes.tolist()
    others = [j for j, own in enumerate(dtypes) if not (isinstance(own, np.dtype) and own.kind in "fiub")]
    cells, categories = frame.to_numpy(object if others else np.float64, copy=True), {}
    gaps = pd.isna(cells)
    for j in others:
        if not (isinstance(dtypes[j], _TEXT) or (dtypes[j] == np.dtype(object) and _is_text(cells[:, j]))):
            return None
        texts = [None if gap else str(cell) for cell, gap in zip(cells[:, j], gaps[:, j], strict=True)]
        categories[j] = tuple(sorted({text for text in texts if text is not None}))
        cells[:, j] = [np.nan if text is None else categories[j].index(text) for text in texts]
    single = not others and set(dtypes) == {np.dtype(np.float32)}
    columns = Columns(len(dtypes), _names(frame.columns), categories)
    block = _checked_block(cells.astype(np.float32 if single else np.float64), columns)
    return Table((Part(block, block.n_rows),), columns)


def _from_array(X: Any, columns: Columns | None = None) -> Table:
    if _is(X, "dask.array", "Array"):
        return _from_dask_array(X, columns)
    block = _checked_block(X, columns)
    return Table.of_block(block, columns)


def _checked_block(X: Any, columns: Columns | None) -> Block:
    if np.ma.isMaskedArray(X):
        X = np.ma.filled(X.astype(np.result_type(X.dtype, np.float32)), np.nan)
    if scipy.sparse.issparse(X) and X.format in ("coo", "csr", "csc"):
        _refuse_repeats(X)
    if not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in (np.float64, np.float32)):
        X = check_array(X, accept_sparse="csr", dtype=[np.float64, np.float32], ensure_all_finite=False)
    block = Block.from_scipy(X) if scipy.sparse.issparse(X) else Block.from_dense(X)
    if np.isfinite(block.values).all():
        return block
    infinite = np.unique(block.indices[np.isinf(block.values)])
    if len(infinite):
        names = map((columns or Columns(block.n_columns)).name, infinite)
        raise InputError(f"X holds infinity in column {name_some(names)}. Use NaN for what is missing.")
    return block.keep(~np.isnan(block.values))


def _refuse_repeats(X: Any) -> None:
    if X.has_canonical_format:
        return
    summed = X.tocsr(copy=True)
    summed.sum_duplicates()
    if summed.nnz < X.nnz:
        raise InputError(
            f"X stores {X.nnz - summed.nnz:,} entries at positions that already hold one, and SciPy would "
            "add them up. Keep one value for each row and column."
        )


def _from_dask_array(X: Any, columns: Columns | None) -> Table:
    import dask

    if np.isnan(X.shape).any():
        X = X.copy().compute_chunk_sizes()
    if X.ndim != 2 or 0 in X.shape:
        raise InputError(f"X has the shape {X.shape}. Give rows × columns, with at least one of each.")
    X = X.rechunk((rows_per_block(*X.shape), -1))
    blocks = [dask.delayed(_checked_block)(chunk, columns) for chunk in X.to_delayed().ravel()]
    client = tasks.active_client()
    sources = client.compute(blocks) if client else [partial(b.compute, scheduler="sync") for b in blocks]
    return Table(tuple(map(Part, sources, X.chunks[0])), columns or Columns(X.shape[1]))


def _from_dask_frame(X: Any) -> Table:
    text = [j for j in range(X.shape[1]) if _holds_text(X._meta.iloc[:, j])]  # noqa: SLF001
    categories = {j: _categories(X[X.columns[j]].drop_duplicates().compute()) for j in text}
    columns = Columns(X.shape[1], _names(X.columns), categories)
    numbers = X.map_partitions(partial(_frame_numbers, columns=columns), meta=np.empty((0, X.shape[1])))
    return _from_dask_array(numbers, columns)


def _from_dataset(X: Any) -> Table:
    if "value" in X and "observed" in X:
        return _from_data_array(X["value"].where(X["observed"]))
    if len(X.dims) != 1:
        raise InputError("An xarray Dataset needs 'value' and 'observed', or variables along one dimension.")
    return as_table(X.to_dataframe()[list(X.data_vars)])


def _from_data_array(X: Any) -> Table:
    if set(X.dims) == {"row", "column"}:
        X = X.transpose("row", "column")
    named = X.ndim == 2 and X.dims[1] in X.indexes
    return _from_array(X.data, Columns(X.shape[1], _names(X.indexes[X.dims[1]])) if named else None)


def _holds_text(column: pd.Series) -> bool:
    if column.dtype == object:
        return _is_text(column)
    return isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.is_string_dtype(column.dtype)


def _is_text(objects: Any) -> bool:
    return pd.api.types.infer_dtype(objects) in ("string", "mixed", "mixed-integer")


def _categories(column: pd.Series) -> tuple[str, ...]:
    return tuple(sorted({str(value) for value in column.dropna().unique()}))


def _frame_numbers(frame: pd.DataFrame, columns: Columns) -> np.ndarray:
    single = len(frame.columns) and (frame.dtypes == np.float32).all()
    numbers = np.empty(frame.shape, np.float32 if single else np.float64, order="F")
    for position, (_, column) in enumerate(frame.items()):
        if position in columns.categories:
            codes = pd.Index(columns.categories[position]).get_indexer(column.astype(object).map(str))
            numbers[:, position] = np.where(column.isna(), np.nan, codes)
        elif (days := as_days(column)) is not None:
            numbers[:, position] = days
        else:
            numbers[:, position] = column.to_numpy(np.float64, na_value=np.nan)
    return numbers
