"""The `pvdask predict` command."""

import click

from pvdask.cli.cluster_options import cluster_options
from pvdask.cli.importing import quick_imports
from pvdask.cli.reading import catalog_options, reading_options, time_option
from pvdask.cli.run_options import (
    events_option,
    exclude_option,
    items_option,
    only_option,
    rank_by_option,
    threshold_option,
    users_option,
    without_option,
)
from pvdask.io.databases.addresses import FORMS, Database, DatabaseTable, Query
from pvdask.io.store.options import ReadOptions
from pvdask.parallel.cluster.settings import ClusterSettings


@click.command()
@click.argument("model")
@click.argument("source", required=False)
@click.option("--out", required=True, metavar="FILE", help="A .csv or .parquet file to write, or a database.")
@click.option(
    "--out-table", metavar="NAME", help="The table to write in that database. Only pvdask's own is replaced."
)
@click.option(
    "--probe", metavar="FILE", help="With a model of all items, predict these pairs of user and item."
)
@click.option(
    "--top",
    type=click.IntRange(min=1),
    metavar="N",
    help="With a model of all items, write each user's N best items.",
)
@click.option(
    "--parts", is_flag=True, help="Make --out a folder of Parquet files, which the workers write themselves."
)
@click.option(
    "--coverage", type=float, metavar="P", help="Of the intervals from lower to upper. Default: 0.9."
)
@rank_by_option
@items_option
@users_option
@only_option
@exclude_option
@threshold_option
@without_option
@events_option
@click.option("--overwrite", is_flag=True, help="Replace FILE even if it is not an earlier output.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
@reading_options
@time_option
@catalog_options
@cluster_options
def predict(
    model: str,
    source: str | Query | None,
    out: str,
    out_table: str | None,
    probe: str | None,
    top: int | None,
    parts: bool,
    rank_by: str,
    items: str | None,
    users: str | None,
    only: str | None,
    exclude: str | None,
    coverage: float | None,
    threshold: float | None,
    without: tuple[str, ...],
    events: str | None,
    overwrite: bool,
    quiet: bool,
    reading: ReadOptions,
    catalog: str | None,
    data_dir: str | None,
    cluster: ClusterSettings,
) -> None:
    """Predict every row of SOURCE with a saved model.

    MODEL is a model, a run or a registry. Columns are matched by name, and the --missing and --id of the
    fit still hold. For a model fitted with --target all, SOURCE holds users' ratings or events, or
    only their ids. A registry adds the events in its store. With --users, SOURCE may be left out.

    \b
    Examples:
      pvdask predict runs/outcome/model new-patients.csv --out predictions.csv
      pvdask predict runs/netflix/model new-ratings.csv --top 10 --out best.csv
      pvdask predict runs/outcome sqlite:///clinic.db --table new --out sqlite:///clinic.db --out-table risk
    """
    if source is None and not users:
        raise click.UsageError("Missing argument 'SOURCE'.")
    database = Database.of(out)
    if (database is None) != (out_table is None):
        raise click.UsageError(f"To write a table, give both --out-table NAME and --out as {FORMS}.")
    if database and parts:
        raise click.UsageError("--parts writes a folder of files, not a table. Drop it.")
    with quick_imports():
        from pvdask.datasets.catalog import locate
        from pvdask.io.location import Location
        from pvdask.parallel.progress_display import show_progress
        from pvdask.workflow.applying import apply_model
        from pvdask.workflow.item_files import ItemFiles

    with show_progress(quiet):
        located = None if source is None else locate(source, catalog, data_dir)
        apply_model(
            model,
            located,
            DatabaseTable.of(database, out_table or "") if database else Location.of(out),
            reading,
            cluster,
            overwrite,
            probe,
            top,
            threshold,
            parts,
            rank_by,
            coverage,
            without,
            events,
            ItemFiles(items, users, only, exclude),
        )
