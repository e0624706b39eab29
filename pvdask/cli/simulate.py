"""The `pvdask simulate` command."""

import click


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--rows", type=int, required=True, metavar="N", help="Customers.")
@click.option("--columns", type=int, required=True, metavar="D", help="Films.")
@click.option("--ratings", type=int, required=True, metavar="R", help="Ratings in all.")
@click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same files.")
@click.option("--per-film", is_flag=True, help="Write training_set/mv_*.txt instead of combined_data_N.txt.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier simulation in DIR. Other files are kept.")
@click.option("--quiet", is_flag=True, help="Print only warnings and errors.")
def simulate(
    folder: str,
    rows: int,
    columns: int,
    ratings: int,
    seed: int,
    per_film: bool,
    overwrite: bool,
    quiet: bool,
) -> None:
    """Write simulated ratings in the Netflix Prize's format.

    A few customers and films hold most of the ratings, and people tend to rate what they like.

    \b
    Example, and one of the Prize's own size:
      pvdask simulate data/small --rows 5000 --columns 500 --ratings 200000
      pvdask simulate data/full --rows 480189 --columns 17770 --ratings 100480507
    """
    from pvdask.datasets import simulate as simulator
    from pvdask.io.location import Location
    from pvdask.parallel import progress
    from pvdask.parallel.progress_display import show_progress

    location = Location.of(folder)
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
