"""The `pvdask predict` command."""

import click

from pvdask.cli.catalog_options import catalog_options
from pvdask.cli.cluster_options import cluster_options
from pvdask.cli.reading import reading_options
from pvdask.cluster.settings import ClusterSettings
from pvdask.readers.options import ReadOptions


@click.command()
@click.argument("model")
@click.argument("source")
@click.option("--out", required=True, metavar="FILE", help="A .csv or .parquet file to write.")
@click.option("--overwrite", is_flag=True, help="Replace FILE even if it is not an earlier output.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
@reading_options
@catalog_options
@cluster_options
def predict(
    model: str,
    source: str,
    out: str,
    overwrite: bool,
    quiet: bool,
    reading: ReadOptions,
    catalog: str | None,
    data_dir: str | None,
    cluster: ClusterSettings,
) -> None:
    """Predict every row of SOURCE with a saved model.

    MODEL is a model folder or a registry. Columns are matched by name, and the --missing and --id of the
    fit still hold.

    \b
    Example:
      pvdask predict runs/outcome/model new-patients.csv --out predictions.csv
    """
    from pvdask.cli.terminal import terminal
    from pvdask.core.location import Location
    from pvdask.readers.catalog import locate
    from pvdask.workflow.applying import apply_model

    with terminal(quiet):
        apply_model(model, locate(source, catalog, data_dir), Location.of(out), reading, cluster, overwrite)
