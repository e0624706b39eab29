"""Real data as it came, period by period, through a registry: how often ordinary data or a model is rejected.

Before each real batch, spoilt copies of it are tried, to show what the checks catch.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import numpy as np
import pandas as pd

from benchmarks.common import data_folder, print_table
from pvdask.cli.main import commands
from pvdask.io.location import Location
from pvdask.io.readers.ingest import ingest
from pvdask.io.store.store import Store
from pvdask.parallel import progress
from pvdask.workflow.data_checks import check_data
from pvdask.workflow.models import load_saved

Spoil = Callable[[pd.DataFrame], pd.DataFrame]
Replay = tuple[pd.DataFrame, pd.Series, list[str], dict[str, Spoil]]


def shuffled(column: str) -> Spoil:
    return lambda frame: frame.assign(**{column: np.random.default_rng(0).permutation(frame[column])})


def netflix(target: str) -> Replay:
    file = data_folder() / "netflix-sample/combined_data_1.txt"
    lines = pd.read_csv(file, names=["user", "rating", "date"], dtype={"user": str})
    is_film = lines.rating.isna()
    frame = lines.assign(item=lines.user.where(is_film).ffill().str.rstrip(":"))[~is_film]
    target = target or frame.item.mode()[0]
    spoils = {"×10": lambda own: own.assign(rating=10 * own.rating), "shuffled": shuffled("rating")}
    flags = [f"--target={target}", "--model=karma-ridge", "--degree=1"]
    return frame[["user", "item", "rating", "date"]], frame.date.str[:7], flags, spoils


def groceries(target: str) -> Replay:
    frame = pd.read_parquet(data_folder() / "raw/groceries.parquet")
    frame = frame[["household_id", "product_id", "transaction_timestamp"]].set_axis(
        ["user", "item", "time"], axis=1
    )
    days = frame.time.dt.floor("D")

    def replayed(own: pd.DataFrame) -> pd.DataFrame:
        return pd.concat([frame[days == own.time.min().floor("D") - pd.Timedelta(days=1)], own])

    def pushed(own: pd.DataFrame) -> pd.DataFrame:
        accounts = {
            "user": [f"x{n}" for n in range(30)],
            "item": own["item"].iloc[-1],
            "time": own.time.max(),
        }
        return pd.concat([own, pd.DataFrame(accounts)])

    spoils = {"users shuffled": shuffled("user"), "items shuffled": shuffled("item")}
    weeks = frame.time.dt.to_period("W").dt.start_time.astype(str)
    return (
        frame,
        weeks,
        ["--target=all"],
        spoils | {"the day before again": replayed, "30 new accounts": pushed},
    )


def weather(target: str) -> Replay:
    frame = pd.read_parquet(data_folder() / "tables/weather_aus.parquet")
    spoils = {"°F": lambda own: own.assign(MaxTemp=1.8 * own.MaxTemp + 32), "shuffled": shuffled("target")}
    return (
        frame,
        frame.Year.astype(int).astype(str),
        [f"--target={target or 'target'}", "--model=sgd", "--alpha=0.001"],
        spoils,
    )


class Outcomes(progress.Listener, list[str]):
    def run_ended(self, outcome: str, version: str | None) -> None:
        self.append(outcome)


def catches(registry: Path, source: Path, mode: str) -> bool:
    class CheckedError(Exception):
        pass

    def review(staged: Store) -> None:
        model = load_saved(registry)
        raise CheckedError(check_data(store, staged, model, model.targets))

    store = Store.open(Location.of(registry / "store"))
    try:
        ingest(Location.of(source), store.location, store.options, mode=mode, review=review)
    except CheckedError as checked:
        return bool(checked.args[0])
    return False


def nights(replay: Replay, mode: str) -> Iterator[list[object]]:
    frame, periods, flags, spoils = replay
    with tempfile.TemporaryDirectory() as scratch:
        source, registry = Path(scratch, "data.parquet"), Path(scratch, "registry")
        for period in sorted(periods.unique()):
            batch, caught = frame[periods == period], []
            earlier = frame[(periods < period) & (mode == "replace")]
            for spoil in spoils.values():
                pd.concat([earlier, spoil(batch)]).sort_index().to_parquet(source, index=False)
                caught.append(catches(registry, source, mode) if registry.exists() else "")
            pd.concat([earlier, batch]).sort_index().to_parquet(source, index=False)
            words = [source, *flags, f"--registry={registry}", f"--ingest={mode}"]
            with progress.listening(outcomes := Outcomes()), warnings.catch_warnings(record=True) as said:
                commands.main(["fit", *map(str, words), "--quiet"], standalone_mode=False)
            why = said[-1].message if "rejected" in outcomes[0] else ""
            yield [period, len(batch), outcomes[0], *caught, why]


@click.command(help=__doc__)
@click.argument("data", type=click.Choice(["netflix", "weather", "groceries"]))
@click.option("--ingest", "mode", type=click.Choice(["append", "replace"]), default="append")
@click.option("--target", default="", help="Default: the most rated film, or rain tomorrow.")
@click.option("--first", default="2003-12", help="The first run gets all up to this period.")
@click.option("--effort", default=1.0)
def main(data: str, mode: str, target: str, first: str, effort: float) -> None:
    frame, periods, flags, spoils = {"netflix": netflix, "weather": weather, "groceries": groceries}[data](
        target
    )
    replay = frame, periods.clip(lower=first), [*flags, f"--effort={effort}"], spoils
    header = ["period", "rows", "outcome", *(f"caught {name}" for name in spoils), "why"]
    print_table(header, nights(replay, mode))


if __name__ == "__main__":
    main()
