"""`pvdask.Recommender` beside EASE, implicit's ALS and myFM, in a shop, and on a large simulated catalogue.

python -m benchmarks.lists accuracy [--seed N]
python -m benchmarks.lists repeats [--earlier N] [--show N]
python -m benchmarks.lists new-items [--seed N]
python -m benchmarks.lists new-users [--seed N]
python -m benchmarks.lists dates [--no-peers]
python -m benchmarks.lists catalogue [--items N]
"""

import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

import pvdask
from benchmarks.common import data_folder, median_seconds, print_table, timed
from benchmarks.every_film import command, rmse
from pvdask.io.location import Location
from pvdask.io.readers.ingest import ingest
from pvdask.io.store.options import ReadOptions

_TOP = 10
# Each set, whether users' latest events are held out, and the least value that is relevant.
_TASKS = [
    ("movielens-1m", False, 4),
    ("movielens-100k", True, 4),
    ("lastfm", False, 0),
    ("movielens-small", True, 4),
    ("netflix-sample", False, 4),
]
Matrix = scipy.sparse.csr_matrix
# From training events and the least relevant value, each setting with its scores as users × items.
Peer = Callable[..., Iterator[tuple[Any, np.ndarray]]]


def load(name: str) -> pd.DataFrame:
    """Users and items are numbered from 0, and times are in seconds."""
    with tempfile.TemporaryDirectory() as scratch:
        store = ingest(Location.of(data_folder() / name), Location.of(scratch) / "store", ReadOptions())
        block, value = store.table().collect(), "plays" if store.options.feedback == "implicit" else "rating"
        events = pd.DataFrame({"user": block.entry_rows, "item": block.indices, value: block.values})
        if store.has_dates:
            events["time"] = np.rint(store.table(dates=True).collect().values.astype(float) * 86_400)
    return events


def split(events: pd.DataFrame, share: float, latest: bool, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    events = events.sample(frac=1, random_state=seed)
    held = np.arange(len(events)) < share * len(events)
    if latest:
        times = events.groupby("user").time
        held = times.rank(method="first", ascending=False) <= share * times.transform("size")
    return events[~held], events[held]


def matrix(events: pd.DataFrame, shape: tuple[int, int], least: float = 0, values: Any = 1) -> Matrix:
    kept = (events.iloc[:, 2] >= least).to_numpy()
    data = np.broadcast_to(np.asarray(values, np.float32), len(events))[kept]
    return Matrix((data, (events.user[kept], events.item[kept])), shape)


def ndcg(lists: np.ndarray, relevant: Matrix) -> float:
    counts, discounts = relevant.getnnz(axis=1), 1 / np.log2(np.arange(_TOP) + 2)
    gains = np.take_along_axis(relevant.toarray(), lists, axis=1) @ discounts
    return float(np.mean(gains[counts > 0] / np.cumsum(discounts)[counts[counts > 0].clip(max=_TOP) - 1]))


def best_unseen(scores: np.ndarray, seen: Matrix) -> np.ndarray:
    scores = np.where(seen.toarray() > 0, -np.inf, scores)
    best = np.argpartition(-scores, _TOP, axis=1)[:, :_TOP]
    return np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, axis=1), axis=1), axis=1)


def popular(train: pd.DataFrame, shape: Any, least: float, only: Any = None) -> Iterator[Any]:
    for own in {0, least} if only is None else [only]:
        yield own, matrix(train, shape, own).getnnz(axis=0)


def ease(train: pd.DataFrame, shape: Any, least: float, only: Any = None) -> Iterator[Any]:
    """Every ridge comes from one eigendecomposition, of the smaller of the two Gram matrices."""
    for own in {0, least} if only is None else only[:1]:
        X = matrix(train, shape, own)
        is_wide = shape[0] < shape[1]
        energies, vectors = np.linalg.eigh((X @ X.T if is_wide else X.T @ X).toarray())
        energies, vectors = energies[energies > 1e-2], vectors[:, energies > 1e-2]
        vectors = X.T @ vectors / np.sqrt(energies) if is_wide else vectors
        for ridge in (25, 50, 100, 200, 400, 800, 1600, 3200) if only is None else only[1:]:
            diagonal = (1 - vectors**2 @ (energies / (energies + ridge))) / ridge
            yield (own, ridge), -(X @ vectors / (energies + ridge)) @ vectors.T / diagonal


def fitted_als(train: pd.DataFrame, shape: Any, setting: tuple) -> tuple[Any, Matrix]:
    from implicit.cpu.als import AlternatingLeastSquares

    least, factors, ridge, alpha = setting
    confidence = 1 + np.log1p(train.plays) / 4 if "plays" in train else 1
    X = matrix(train, shape, least, confidence)
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(factors, ridge, alpha, iterations=12, random_state=0)
        model.fit(X, show_progress=False)
    return model, X


def als(train: pd.DataFrame, shape: Any, least: float, only: Any = None) -> Iterator[Any]:
    for setting in product({0, least}, (32, 128), (10, 30, 90), (1, 3, 9)) if only is None else [only]:
        model = fitted_als(train, shape, setting)[0]
        yield setting, model.user_factors @ model.item_factors.T


def tuned(peer: Peer, train: pd.DataFrame, shape: Any, least: float, latest: bool) -> tuple[Any, np.ndarray]:
    """The setting that is best on a fifth of the training events, and its lists."""
    inner, held = split(train, 0.2, latest, 1)
    seen, relevant = matrix(inner, shape), matrix(held, shape, least)
    scores = {own: ndcg(best_unseen(found, seen), relevant) for own, found in peer(inner, shape, least)}
    [(setting, found)] = peer(train, shape, least, max(scores, key=scores.__getitem__))
    return setting, best_unseen(found, matrix(train, shape))


def call_ratio(model: Any, train: pd.DataFrame, shape: Any, setting: tuple) -> str:
    """One call for a known user, and one for a new history, each over implicit's."""
    peer, X = fitted_als(train, shape, setting)
    users = train.user.unique()[:200].tolist()
    rows = [X[user] for user in users]
    histories = [dict(train[train.user == user].iloc[:, 1:3].itertuples(index=False)) for user in users]
    with threadpool_limits(1, "blas"):
        known, theirs, new, theirs_new = median_seconds(
            lambda: [model.recommend(user=user) for user in users],
            lambda: [peer.recommend(user, row) for user, row in zip(users, rows, strict=True)],
            lambda: [model.recommend(history) for history in histories],
            lambda: [peer.recommend(0, row, recalculate_user=True) for row in rows],
        )
    return f"{known / len(users) * 1e3:.2f} ms; {known / theirs:.1f}; {new / theirs_new:.1f}"


@click.group(help=__doc__)
def main() -> None:
    # Some test events are of users or items that training lacks.
    warnings.simplefilter("ignore", pvdask.PvdaskWarning)


@main.command()
@click.option("--seed", default=0, help="0 is the reported split. Develop on others.")
@click.option("--only", multiple=True, help="A data set's name. Repeatable.")
def accuracy(seed: int, only: tuple[str, ...]) -> None:
    def row(name: str, latest: bool, least: float) -> list[str]:
        events = load(name)
        shape = events.user.max() + 1, events.item.max() + 1
        train, test = split(events, 0.2, latest, seed)
        relevant = matrix(test, shape, least)
        model = pvdask.Recommender(holdout="latest" if latest else "random")
        seconds, _ = timed(partial(model.fit, train))
        lists = model.recommend(user=range(shape[0]), top=_TOP).target.astype(int).to_numpy()
        own = ndcg(lists.reshape(-1, _TOP), relevant)
        found = [tuned(peer, train, shape, least, latest) for peer in (popular, ease, als)]
        peers = [ndcg(lists, relevant) for _, lists in found]
        scores = (f"{score:.3f}" for score in (own, *peers, own / max(peers)))
        calls = call_ratio(model, train, shape, found[-1][0])
        return [name, "latest" if latest else "random", *scores, f"{seconds:.0f}", calls]

    scores = "pvdask", "most popular", "EASE", "ALS", "over the best peer"
    header = (
        "data",
        "fifth held out",
        *scores,
        "seconds to fit",
        "a call; over ALS's, known user; new history",
    )
    print_table(header, (row(*task) for task in _TASKS if not only or task[0] in only))


def as_lists(lines: pd.DataFrame, n_users: int) -> np.ndarray:
    """Users × ranks, from the lines of users and items that are numbered."""
    lists = np.zeros((n_users, _TOP), int)
    lists[lines.row.astype(int), lines["rank"] - 1] = lines.target.astype(int)
    return lists


@main.command()
@click.option("--earlier", default=0, help="0 is the reported period. Develop on those before it.")
@click.option("--show", default=0, help="Print so many households' lists.")
def repeats(earlier: int, show: int) -> None:
    """The products that each household buys in the last 28 days of `groceries`, repeats included."""
    lines = pd.read_parquet(data_folder() / "raw" / "groceries.parquet").rename(
        columns={"transaction_timestamp": "time"}
    )
    users, items = (pd.factorize(lines.pop(name))[0] for name in ("household_id", "product_id"))
    lines = lines.drop(columns=["quantity", "target"]).assign(user=users, item=items)
    ages = (lines.time.max() - lines.time).dt.total_seconds() / 86_400 - 28 * (earlier + 1)
    train, test = lines[ages >= 0], lines[(ages < 0) & (ages >= -28)]
    shape = users.max() + 1, items.max() + 1
    # Only a household with a past has usual products.
    test = test[test.user.isin(train.user)]
    relevant = Matrix((np.ones(len(test), bool), (test.user, test.item)), shape).astype(np.float32)
    titles = (
        (train.product_type.str.title() + ", " + train.package_size.fillna("loose"))
        .groupby(train.item)
        .last()
    )

    def own_counts(weights: Any) -> np.ndarray:
        counts = Matrix((weights, (train.user, train.item)), shape, np.float32).toarray()
        return best_unseen(counts, Matrix(shape))

    seconds, model = timed(partial(pvdask.Recommender().fit, train, titles))
    listed = model.recommend(user=train.user.unique())
    new = (
        pvdask.Recommender(repeats="no")
        .fit(train[["user", "item", "time"]])
        .recommend(user=train.user.unique())
    )
    lists = {
        "pvdask": as_lists(listed, shape[0]),
        "without repeats": as_lists(new, shape[0]),
        "most popular": np.tile(train.item.value_counts().index[:_TOP], (shape[0], 1)),
        "own most bought": own_counts(np.ones(len(train))),
        "with a half-life of 60 days": own_counts(0.5 ** (ages[ages >= 0] / 60)),
    }
    scores = [ndcg(found, relevant) for found in lists.values()]
    cells = [*map("{:.3f}".format, [*scores, scores[0] / max(scores[2:])]), f"{seconds:.0f}"]
    fresh = f"{1 - listed.because.str.startswith('bought').mean():.1%}"
    print_table([*lists, "over the best peer", "seconds to fit", "lines that are new"], [[*cells, fresh]])
    for user in np.random.default_rng(0).choice(test.user.unique(), show):
        found = listed[listed.row == str(user)]
        found = found.assign(bought=relevant[user].toarray()[0, found.target.astype(int)] > 0)
        print(f"\nHousehold {user}, {(train.user == user).sum()} purchases")
        print(found[["title", "score", "bought", "because"]].to_string(index=False))


seeds_option = click.option(
    "--seed", "seeds", multiple=True, default=(0, 11, 12, 13, 14), help="Repeatable. Develop on 1 to 10."
)


def movielens(name: str, columns: list[str]) -> pd.DataFrame:
    path = data_folder() / "movielens-1m" / name
    return pd.read_csv(path, sep="::", engine="python", encoding="latin-1", names=columns)


@main.command()
@seeds_option
def new_items(seeds: tuple[int, ...]) -> None:
    """15% of the films of MovieLens 1M have no rating in training, and are ranked alone."""
    events = movielens("ratings.dat.gz", ["user", "item", "rating"])
    films = movielens("movies.dat", ["item", "title", "genres"])
    films = films[films.item.isin(events.item)].assign(year=films.title.str[-5:-1].astype(int))

    def row(seed: int) -> list[object]:
        is_new = np.random.default_rng(seed).random(len(films)) < 0.15
        new, shape = films.item[is_new].to_numpy(), (events.user.max() + 1, films.item.max() + 1)
        train, test = events[~events.item.isin(new)], events[events.item.isin(new)]

        seconds, model = timed(partial(pvdask.Recommender().fit, train, items=films[~is_new]))
        adding, model = timed(partial(model.with_items, films[is_new]))
        own = as_lists(model.recommend(user=train.user.unique(), items=new), shape[0])
        peers = []
        for texts in (films.title + " " + films.genres, films.genres + " " + films.year.astype(str)):
            words = TfidfVectorizer().fit_transform(texts)
            profiles = normalize(matrix(train, shape, 4)[:, films.item] @ words)
            peers.append(new[np.argsort(-(profiles @ words[is_new].T).toarray(), kind="stable")[:, :_TOP]])
        scores = [ndcg(lists, matrix(test, shape, 4)) for lists in (own, *peers)]
        cells = map("{:.3f}".format, [*scores, scores[0] / max(scores[1:])])
        return [seed, *cells, f"{seconds:.0f}", f"{adding:.1f}"]

    header = "pvdask", "TF-IDF of titles, years and genres", "of years and genres", "over the best peer"
    print_table(["seed", *header, "seconds to fit", "to add the films"], map(row, seeds))


@main.command()
@seeds_option
def new_users(seeds: tuple[int, ...]) -> None:
    """A fifth of the users of MovieLens 1M have only their age, gender and occupation."""
    events = movielens("ratings.dat.gz", ["user", "item", "rating"])
    people = movielens("users.dat", ["user", "gender", "age", "occupation", "zip"]).drop(columns="zip")

    def row(seed: int) -> list[object]:
        new = people.user[np.random.default_rng(seed).random(len(people)) < 0.2].to_numpy()
        train, test = events[~events.user.isin(new)], events[events.user.isin(new)]
        shape = events.user.max() + 1, events.item.max() + 1
        seconds, model = timed(partial(pvdask.Recommender().fit, train, users=people))
        lists = [as_lists(model.recommend(user=new), shape[0])]
        lists += [
            np.tile(np.argsort(-counts)[:_TOP], (shape[0], 1)) for _, counts in popular(train, shape, 4)
        ]
        own, *peers = (ndcg(found, matrix(test, shape, 4)) for found in lists)
        return [seed, *map("{:.3f}".format, [own, max(peers), own / max(peers)]), f"{seconds:.0f}"]

    print_table(["seed", "pvdask", "most popular", "over it", "seconds to fit"], map(row, seeds))


def with_myfm(train: pd.DataFrame, test: pd.DataFrame, shape: Any) -> np.ndarray:
    """Its strongest published form: ids, the day, and both masks (Rendle, Zhang and Koren, 2019)."""
    from myfm import MyFMRegressor, RelationBlock
    from sklearn.preprocessing import OneHotEncoder

    mask, days = matrix(train, shape).astype(float), OneHotEncoder(handle_unknown="ignore")
    days.fit(train[["time"]] // 86_400)
    sides = [
        scipy.sparse.hstack([scipy.sparse.eye(own.shape[0]), normalize(own)], format="csr")
        for own in (mask, mask.T)
    ]

    def inputs(events: pd.DataFrame) -> dict[str, Any]:
        blocks = [
            RelationBlock(events[key].tolist(), side)
            for key, side in zip(("user", "item"), sides, strict=True)
        ]
        return {"X": days.transform(events[["time"]] // 86_400), "X_rel": blocks}

    groups = [len(days.categories_[0]), *shape, *shape[::-1]]
    model = MyFMRegressor(rank=30, random_seed=0)
    model.fit(
        y=train.rating.to_numpy(float), n_iter=200, n_kept_samples=180, group_shapes=groups, **inputs(train)
    )
    return np.clip(model.predict(**inputs(test)), 1, 5)


@main.command()
@click.option("--seed", default=0, help="0 is the reported split. Develop on others.")
@click.option("--peers/--no-peers", default=True)
def dates(seed: int, peers: bool) -> None:
    def row(name: str) -> list[str]:
        events = load(name)
        train, test = split(events, 0.1, False, seed)
        errors = []
        for dropped in (["time"], []):
            seconds, model = timed(partial(pvdask.Recommender().fit, train.drop(columns=dropped)))
            errors.append(rmse(model.predict(test.drop(columns=[*dropped, "rating"])), test))
        cells = [name, *(f"{own:.4f}" for own in (*errors, errors[1] / errors[0])), f"{seconds:.0f}"]
        if peers:
            shape = events.user.max() + 1, events.item.max() + 1
            seconds, predictions = timed(partial(with_myfm, train, test, shape))
            cells += [f"{rmse(predictions, test):.4f}", f"{seconds:.0f}"]
        return cells

    header = "data", "RMSE without dates", "with dates", "ratio", "seconds", *["myFM", "its seconds"] * peers
    print_table(header, map(row, ("netflix-sample", "movielens-1m-head")))


def simulated_events(n_items: int, n_users: int) -> pd.DataFrame:
    """Users draw 40 items, half from the whole catalogue and half from two niches of 100 items."""
    rng = np.random.default_rng(0)
    users, shares = np.arange(n_users).repeat(40), 1 / (np.arange(n_items) + 50)
    niches = rng.integers(n_items // 100, size=(n_users, 2))[users, rng.integers(2, size=len(users))]
    within = niches + n_items // 100 * (100 * rng.random(len(users)) ** 2).astype(int)
    is_niche = rng.random(len(users)) < 0.5
    items = np.where(is_niche, within, rng.choice(n_items, len(users), p=shares / shares.sum()))
    stars = 3 + is_niche + rng.normal(0, 0.5, n_items)[items] + rng.normal(0, 0.7, len(users))
    events = pd.DataFrame({"user": users, "item": items, "rating": stars.round().clip(1, 5)})
    return events.drop_duplicates(["user", "item"])


@main.command()
@click.option("--items", default=200_000)
@click.option("--users", default=200_000)
def catalogue(items: int, users: int) -> None:
    events = simulated_events(items, users)

    def row(kind: str, frame: pd.DataFrame) -> list[str]:
        with tempfile.TemporaryDirectory() as scratch:
            source, out = Path(scratch) / "events.parquet", Path(scratch) / "out"
            frame.to_parquet(source, index=False)
            flags = "--target", "all", "--top", _TOP, "--workers", 2, "--memory-limit", "4GB", "--out", out
            seconds, _ = timed(partial(command, "pvdask", "fit", source, *flags))
            metrics = json.loads((out / "metrics.json").read_text())
        peaks = (
            max(own[f"{who}_peak_bytes"] or 0 for own in metrics["timings"]) for who in ("worker", "driver")
        )
        scores = (own["score"] for own in metrics["targets"]["all"]["lists"]["models"].values())
        return [kind, f"{seconds:.0f}", *(f"{own / 1e9:.1f}" for own in peaks), *map("{:.3f}".format, scores)]

    print(f"Simulated: {len(events):,} events of {users:,} users and {events.item.nunique():,} items.\n")
    header = "feedback", "seconds", "a worker's peak, GB", "driver's peak, GB", "nDCG@10", "most popular"
    print_table(header, (row(*own) for own in [("events", events[["user", "item"]]), ("ratings", events)]))


if __name__ == "__main__":
    main()
