"""The `pvdask similar` command."""

import click

from pvdask.cli.cluster_options import cluster_options
from pvdask.cli.importing import quick_imports
from pvdask.cli.run_options import items_option, only_option
from pvdask.io.store.options import ReadOptions
from pvdask.parallel.cluster.settings import ClusterSettings


@click.command()
@click.argument("model")
@click.option("--out", required=True, metavar="FILE", help="A .csv or .parquet file to write.")
@click.option(
    "--top", type=click.IntRange(min=1), default=10, metavar="N", help="For each item. Default: 10."
)
@click.option(
    "--to", "names", multiple=True, metavar="ITEM", help="An id or a title. Repeatable. Default: all."
)
@items_option
@only_option
@click.option("--exclude", metavar="FILE", help="Never list these items.")
@click.option("--encoding", metavar="NAME", help="Of those files, such as cp1252. Default: UTF-8.")
@click.option("--overwrite", is_flag=True, help="Replace FILE even if it is not an earlier output.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
@cluster_options
def similar(
    model: str,
    out: str,
    top: int,
    names: tuple[str, ...],
    items: str | None,
    only: str | None,
    exclude: str | None,
    encoding: str | None,
    overwrite: bool,
    quiet: bool,
    cluster: ClusterSettings,
) -> None:
    """List the items that go with each item.

    MODEL is a model, a run or a registry that was fitted with --target all.

    \b
    Example:
      pvdask similar runs/shop --top 5 --only in-stock.csv --out similar.csv
    """
    with quick_imports():
        from pvdask.io.location import Location
        from pvdask.parallel.progress_display import show_progress
        from pvdask.workflow.applying import write_similar
        from pvdask.workflow.item_files import ItemFiles

    with show_progress(quiet):
        files, reading = ItemFiles(items, None, only, exclude), ReadOptions(encoding=encoding)
        write_similar(model, Location.of(out), top, names, files, reading, cluster, overwrite)
