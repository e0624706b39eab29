"""A source's own cells, with its gaps filled: the work of `pvdask impute`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add, itemgetter
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from pvdask.base import columns_of
from pvdask.data.block import Block
from pvdask.data.table import Part, Table
from pvdask.datasets.catalog import Located
from pvdask.exceptions import InputError
from pvdask.imputation.cells import natural
from pvdask.imputation.estimator import Filler, Imputer, filler_of
from pvdask.io.location import Location
from pvdask.io.predictions import write_slices
from pvdask.io.readers.ingest import open_table
from pvdask.io.readers.pieces import LineError
from pvdask.io.readers.tables import names_of
from pvdask.io.readers.tabular import stored_column
from pvdask.io.store.build_table import Segment
from pvdask.io.store.options import ReadOptions
from pvdask.parallel import progress, tasks
from pvdask.parallel.cluster.settings import ClusterSettings
from pvdask.workflow.applying import check_destination, workspace
from pvdask.workflow.models import load_saved
from pvdask.workflow.sources import with_defaults, within_reach


@dataclass(frozen=True)
class _Layout:
    names: list[str]
    # Text stays as it is in a CSV file. In Parquet, it gets the types that were read.
    is_text: bool
    to_text: bool
    draw_column: str


def impute_source(
    source: Located,
    out: Location,
    reading: ReadOptions,
    cluster: ClusterSettings,
    overwrite: bool,
    draws: int | None,
    seed: int,
    model: str | None,
) -> None:
    check_destination(out, [source.location], overwrite, lambda _: False)
    imputer, reading = load_saved(model) if model else Imputer(seed), with_defaults(reading, source.reading)
    if not isinstance(imputer, Imputer):
        raise InputError(f"{model} holds a model that predicts. Give a saved Imputer, or drop --model.")
    if model:
        known = columns_of(imputer)
        texts = [known.name(place) for place in known.categories]
        reading = with_defaults(
            reading, {"categorical": texts, "missing": known.missing, "dates": known.date_order}
        )
    with (
        workspace(source, cluster, out.parent) as (client, place, scratch),
        within_reach(client, source.location, place) as reachable,
    ):
        try:
            with progress.stage("read"):
                tabular, parsed = open_table(reachable, reading, place)
                loaded = tasks.submit_each(
                    "load-rows", _load, ((parsed.load, own) for own in parsed.segments)
                )
                parsed.review(
                    tasks.reduce(tasks.submit_each("add-stats", itemgetter(1), zip(loaded)), _added)
                )
        except LineError as error:
            raise error.explained() from None
        blocks = tasks.submit_each("load-rows", itemgetter(0), zip(loaded))
        table = Table(tuple(map(Part, blocks, (own.n_rows for own in parsed.segments))), parsed.columns)
        with progress.stage("fit"):
            imputer = imputer if model else imputer.fit(table)
        names, file = names_of(tabular, reading)[0], scratch / f"filled{Path(out.name).suffix}"
        draw_column = next(own for n in range(len(names) + 1) if (own := "draw" + "_" * n) not in names)
        layout = _Layout(names, tabular.separator is not None, file.suffix.lower() == ".csv", draw_column)
        pieces = list(zip(blocks, tabular.pieces, tabular.formats, strict=True))

        def slices() -> Iterator[pa.Table]:
            for draw in range(draws) if draws else [None]:
                shared = tasks.broadcast(
                    (filler_of(imputer, draw), parsed.columns, parsed.commas, layout, draw)
                )
                yield from tasks.stream(
                    "fill-gaps", _filled, [(n, *own, shared) for n, own in enumerate(pieces)]
                )

        with progress.stage("fill"):
            count = write_slices(
                slices(),
                None,
                file,
                as_given=layout.is_text,
                header=tabular.header is not None or bool(draws),
            )
        Location.of(file).copy_to(out)
    progress.note(f"Wrote {count:,} rows to {out}")


def _load(load: Any, segment: Segment) -> tuple[Block, dict[Any, Any]]:
    loaded = load(*segment.arguments)
    return loaded.rows(0, segment.n_rows), loaded.findings


def _added(parts: list[dict[Any, Any]]) -> dict[Any, Any]:
    return {key: reduce(add, (own[key] for own in parts)) for key in parts[0]}


def _filled(
    number: int, block: Block, piece: Any, form: Any, shared: tuple[Filler, Any, Any, _Layout, int | None]
) -> pa.Table:
    filler, columns, commas, layout, draw = shared
    rows = form.read(piece)
    cells = [stored_column(rows, place) for place in form.order[: len(layout.names)]]
    frame = pa.table(cells, layout.names).to_pandas(types_mapper=pd.ArrowDtype)
    if layout.is_text and not layout.to_text:
        for place, name in enumerate(columns.names):
            own = natural(block.column(place), columns, place)
            kind = pa.string() if place in columns.categories else None
            frame[name] = pd.arrays.ArrowExtensionArray(pa.array(own, kind, from_pandas=True))
    if block.n_rows:
        frame = filler.frame(frame, Table.of_block(block, columns), number, commas)
    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    return table if draw is None else table.append_column(layout.draw_column, pa.repeat(draw + 1, len(table)))
