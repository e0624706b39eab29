"""The commands that make and examine data: `ingest`, `inspect`, `verify` and `simulate`."""

import json
from typing import TYPE_CHECKING, Any

import click

from pvdask.cli.cluster_options import cluster_options
from pvdask.cli.reading import catalog_options, reading_options, time_option
from pvdask.io.databases.addresses import Query
from pvdask.io.store.options import ReadOptions
from pvdask.parallel.cluster.settings import ClusterSettings

if TYPE_CHECKING:
    from pvdask.io.store.store import Store

_LISTED_COLUMNS, _LISTED_ITEMS, _LISTED_CATEGORIES = 50, 10, 5


@click.command()
@click.argument("source")
@click.argument("store")
@click.option(
    "--layout", type=click.Choice(["dense", "sparse"]), help="Default: by the share of entries present."
)
@click.option(
    "--ingest",
    "mode",
    type=click.Choice(["replace", "append"]),
    help="Whether SOURCE is the whole data or a batch to add. Default: the whole, unless most is lost.",
)
@click.option("--overwrite", is_flag=True, help="Write the store into a folder that holds other files.")
@reading_options
@time_option
@catalog_options
@cluster_options
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
def ingest(
    source: str | Query,
    store: str,
    layout: Any,
    mode: Any,
    overwrite: bool,
    reading: ReadOptions,
    catalog: str | None,
    data_dir: str | None,
    cluster: ClusterSettings,
    quiet: bool,
) -> None:
    """Read ratings or a table into a store.

    SOURCE is a file, a folder, an archive, a store, an s3:// address, a name in the catalog or a database.

    \b
    Examples:
      pvdask ingest nf_prize_dataset.tar.gz stores/netflix
      pvdask ingest sensors.csv stores/sensors --missing -200
      pvdask ingest monday.csv stores/ratings --ingest append
    """
    from contextlib import ExitStack

    from pvdask.datasets.catalog import locate
    from pvdask.io.location import Location
    from pvdask.io.readers import ingest as reader
    from pvdask.io.store.versions import check_place
    from pvdask.parallel import progress
    from pvdask.parallel.cluster.reach import check_reach
    from pvdask.parallel.progress_display import show_progress
    from pvdask.workflow.sources import with_defaults, within_reach

    destination = Location.of(store)
    with show_progress(quiet), ExitStack() as stack:
        located = locate(source, catalog, data_dir)
        check_place(destination, overwrite)
        location, client = stack.enter_context(located.fetched()), None
        # The work releases the GIL, so this process's threads serve unless workers are asked for.
        if cluster.is_asked_for:
            from pvdask.parallel.cluster.connect import connect

            client = stack.enter_context(connect(cluster))
        check_reach(client, located.inputs, [destination])
        with progress.stage("ingest"), within_reach(client, location, destination) as reachable:
            options = with_defaults(reading, located.reading)
            written = reader.ingest(
                reachable, destination, options, layout=layout, mode=mode, overwrite=overwrite
            )
        progress.note(f"{destination}: {_summary(written)}")


@click.command()
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print the facts as JSON, with every column.")
def inspect(store: str, as_json: bool) -> None:
    """Show what a store holds.

    \b
    Example:
      pvdask inspect stores/patients
    """
    from pvdask.io.location import Location
    from pvdask.io.store.store import Store
    from pvdask.parallel import progress
    from pvdask.parallel.progress_display import show_progress

    opened = Store.open(Location.of(store))
    facts = _facts(opened)
    if as_json:
        click.echo(json.dumps(facts, indent=1))
        return
    with show_progress(quiet=False):
        progress.note("\n".join([_summary(opened), *_details(facts), "", *_column_lines(facts)]))


@click.command()
@click.argument("store")
def verify(store: str) -> None:
    """Check every file of a store against its manifest.

    \b
    Example:
      pvdask verify stores/patients
    """
    from pvdask.io.location import Location
    from pvdask.io.store.store import Store
    from pvdask.parallel import progress
    from pvdask.parallel.progress_display import show_progress

    opened = Store.open(Location.of(store))
    with show_progress(quiet=False):
        opened.verify()
        progress.note(
            f"{opened.location} is intact: all {len(opened.manifest.files):,} files match the manifest"
        )


def _summary(store: "Store") -> str:
    n_rows, n_columns = store.n_rows, store.manifest.n_columns
    share = f"{store.n_entries / max(n_rows * n_columns, 1) * 100:.3g}%"
    if store.manifest.ratings:
        return f"{store.n_entries:,} ratings by {n_rows:,} users of {n_columns:,} items ({share} present)"
    missing = n_rows * n_columns - store.n_entries
    values = f"{store.n_entries:,} values and {missing:,} missing ({share} present)"
    return f"{n_rows:,} rows, {n_columns:,} columns, {values}"


def _facts(store: "Store") -> dict[str, Any]:
    from pvdask.data.texts import listed_labels
    from pvdask.io.store.versions import home

    manifest, columns, listed = store.manifest, store.columns, listed_labels(store.columns)
    return {
        "kind": "ratings" if columns.ratings else "table",
        "rows": store.n_rows,
        "entries": store.n_entries,
        "layout": store.layout,
        "blocks": store.grid.n_blocks,
        "bytes": sum(int(checksum.partition(":")[0]) for checksum in manifest.files.values()),
        "dates": store.has_dates,
        "attributes": manifest.attributes,
        "item_attributes": manifest.item_attributes or [],
        "layers": {name: layer["offsets"][-1] for name, layer in manifest.layers.items()},
        "batches": len(manifest.sources),
        "fingerprint": store.fingerprint,
        "format_version": manifest.format_version,
        "zarr_group": str(home(store.location, manifest.version)) if "zarr.json" in manifest.files else None,
        "columns": [
            {
                "name": columns.name(place),
                "entries": int(count),
                "title": store.titles.get(columns.name(place)),
                "categories": listed.get(place),
                "text": place in columns.categories and place not in listed,
            }
            for place, count in enumerate(store.column_counts)
        ],
    }


def _details(facts: dict[str, Any]) -> list[str]:
    from dask.utils import format_bytes

    details = {
        "layout": f"{facts['layout']}, {format_bytes(facts['bytes'])}",
        "also holds": ", ".join(["dates"] * facts["dates"] + facts["attributes"] + facts["item_attributes"]),
        "layers": ", ".join(f"{name} ({count:,} pairs)" for name, count in facts["layers"].items()),
        "batches": facts["batches"] if facts["batches"] > 1 else "",
        "fingerprint": facts["fingerprint"],
        "zarr group": f"{facts['zarr_group'] or 'none'} (store format {facts['format_version']})",
    }
    return [f"{name:<12} {text}" for name, text in details.items() if text]


def _column_lines(facts: dict[str, Any]) -> list[str]:
    from pvdask.exceptions import name_some

    def holds(column: dict[str, Any]) -> str:
        if (labels := column["categories"]) is None:
            return "text" if column["text"] else "numbers"
        return f"categories: {name_some(labels, _LISTED_CATEGORIES)}"

    columns = facts["columns"]
    if facts["kind"] == "ratings":
        top = sorted(columns, key=lambda column: -column["entries"])[:_LISTED_ITEMS]
        rows = [
            ("most rated", "ratings", ""),
            *((c["name"], f"{c['entries']:,}", c["title"] or "") for c in top),
        ]
    else:
        rows = [("column", "missing", "holds")]
        rows += [
            (c["name"], f"{facts['rows'] - c['entries']:,}", holds(c)) for c in columns[:_LISTED_COLUMNS]
        ]
    widths = [max(len(row[place]) for row in rows) for place in (0, 1)]
    lines = [f"{name:<{widths[0]}}  {count:>{widths[1]}}  {rest}".rstrip() for name, count, rest in rows]
    more = len(columns) - len(rows) + 1
    return [*lines, f"and {more:,} more, which --json lists"] if more else lines


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--rows", type=int, required=True, metavar="N", help="Customers, or a table's rows.")
@click.option("--columns", type=int, metavar="D", help="Films, or a table's columns (default: 30).")
@click.option("--ratings", type=int, metavar="R", help="Ratings in all.")
@click.option("--table", is_flag=True, help="Write a table as Parquet, instead of ratings.")
@click.option("--classes", type=int, metavar="K", help="Give the table a target of K classes, not a number.")
@click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same files.")
@click.option("--per-film", is_flag=True, help="Write training_set/mv_*.txt instead of combined_data_N.txt.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier simulation in DIR. Other files are kept.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
def simulate(
    folder: str,
    rows: int,
    columns: int | None,
    ratings: int | None,
    table: bool,
    classes: int | None,
    seed: int,
    per_film: bool,
    overwrite: bool,
    quiet: bool,
) -> None:
    """Write simulated ratings in the Netflix Prize's format, or a tall table.

    A few customers and films hold most of the ratings, and people tend to rate what they like.

    A table's columns mix 6 factors and noise, and half of the cells are missing. Its column `target` is
    not linear in the factors. 5% of the rows lack it, and _truth.parquet has theirs.

    \b
    Examples, the second of the Prize's own size:
      pvdask simulate data/small --rows 5000 --columns 500 --ratings 200000
      pvdask simulate data/full --rows 480189 --columns 17770 --ratings 100480507
      pvdask simulate data/tall --table --rows 5000000
    """
    from pvdask.datasets import simulate as simulator
    from pvdask.io.location import Location
    from pvdask.parallel import progress
    from pvdask.parallel.progress_display import show_progress

    location = Location.of(folder)
    if table:
        if ratings is not None or per_film:
            raise click.UsageError("--ratings and --per-film are for ratings. Leave them out, or --table.")
        with show_progress(quiet):
            width = {} if columns is None else {"columns": columns}
            simulator.simulate_table(
                location, rows=rows, classes=classes, seed=seed, overwrite=overwrite, **width
            )
            progress.note(f"Wrote {rows:,} simulated rows to {location}")
        return
    if classes is not None:
        raise click.UsageError("--classes is for a table. Add --table.")
    if columns is None or ratings is None:
        raise click.UsageError(
            f"Missing option '--{'columns' if columns is None else 'ratings'}', or --table."
        )
    with show_progress(quiet):
        simulator.simulate(
            location,
            rows=rows,
            columns=columns,
            ratings=ratings,
            seed=seed,
            per_film=per_film,
            overwrite=overwrite,
        )
        progress.note(f"Wrote {ratings:,} simulated ratings to {location}")
