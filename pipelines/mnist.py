"""MNIST: tell two digits apart after reading a few pixels of each training image."""

import click

from pvdask import __version__
from pvdask.cli.cluster_options import cluster_options
from pvdask.cli.exits import run_command
from pvdask.cli.reading import catalog_options
from pvdask.exceptions import InputError
from pvdask.parallel.cluster.settings import ClusterSettings


@click.command(context_settings={"show_default": True})
@click.option(
    "--source", required=True, help="The folder of the four idx files, or the catalog name 'mnist'."
)
@click.option(
    "--digits", nargs=2, type=click.IntRange(min=0), default=(3, 5), metavar="A B", help="The two classes."
)
@click.option(
    "--budget", type=click.IntRange(min=2), default=4, metavar="K", help="Pixels read of each training image."
)
@click.option("--runs", type=click.IntRange(min=1), default=5, metavar="N", help="Random splits to average.")
@click.option("--out", default="runs/mnist", metavar="DIR", help="Where the results go.")
@click.option("--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Seed of splits and reads.")
@click.option("--overwrite", is_flag=True, help="Replace files in --out that no run of pvdask wrote.")
@click.option("--quiet", is_flag=True, help="Print nothing but warnings and errors.")
@cluster_options
@catalog_options
@click.version_option(__version__, prog_name="pvdask")
def mnist(
    source: str,
    digits: tuple[int, int],
    budget: int,
    runs: int,
    out: str,
    seed: int,
    overwrite: bool,
    quiet: bool,
    cluster: ClusterSettings,
    catalog: str | None,
    data_dir: str | None,
) -> None:
    """Plot test error against the pixels read in training, for budgeted methods and for ridge and lasso.

    \b
    Example:
      python -m pipelines.mnist --source mnist --digits 3 5 --budget 4
    """
    if digits[0] == digits[1]:
        raise InputError(f"--digits names {digits[0]} twice. Give two different digits.")
    from pipelines.pixel_budget.run import run_experiment
    from pvdask.datasets.catalog import locate
    from pvdask.io.location import Location
    from pvdask.parallel.progress_display import show_progress

    with show_progress(quiet):
        located = locate(source, catalog, data_dir)
        run_experiment(located, digits, budget, runs, seed, Location.of(out), overwrite, cluster)


if __name__ == "__main__":
    run_command(mnist, "python -m pipelines.mnist")
