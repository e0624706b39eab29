"""A simulated shop through the commands: a registry, its files, and the checks of its batches."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import pvdask
from pvdask import InputError, PvdaskWarning
from pvdask.cli.main import commands
from pvdask.io.location import Location
from pvdask.io.readers.ingest import ingest
from pvdask.io.store.manifest import MANIFEST
from pvdask.io.store.options import ReadOptions
from pvdask.io.store.rewriting import erase_rows
from pvdask.io.store.store import Store
from pvdask.workflow.data_checks import check_data
from tests.rigs.commands import invoke, results
from tests.rigs.tastes import customers, niches, orders, products

ORDERS, PRODUCTS, CUSTOMERS = orders(), products(84), customers(242)
EARLY, WEEK = ORDERS[ORDERS.time < "2024-05-20"], ORDERS[ORDERS.time >= "2024-05-20"]
FLAGS = "--target=all", "--effort=0.1", "--top=3"


def saved(frame, file, **how):
    frame.to_csv(file, index=False, **how)
    return file


@pytest.fixture(scope="module")
def shop(shared_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    files = (
        f"--items={saved(PRODUCTS, folder / 'items.csv')}",
        f"--users={saved(CUSTOMERS, folder / 'users.csv')}",
    )
    places = f"--registry={folder / 'registry'}", f"--out={folder / 'out'}"
    invoke(shared_cluster, "fit", saved(EARLY, folder / "orders.csv"), *FLAGS, *files, *places)
    return folder


@pytest.fixture
def predict(shop, shared_cluster, tmp_path):
    def run(*words, command="predict", model="registry"):
        invoke(shared_cluster, command, shop / model, *words, f"--out={tmp_path / 'lines.parquet'}")
        return pd.read_parquet(tmp_path / "lines.parquet")

    return run


def test_a_run_lists_for_all_and_says_what_it_chose(shop):
    lists, written = (
        results(shop / "out")[0]["targets"]["all"]["lists"],
        pd.read_parquet(shop / "out/recommendations.parquet"),
    )
    assert (lists["repeats"], lists["holdout"], lists["new_items"]) == (True, "period", 4)
    assert lists["models"]["ranker"]["score"] > lists["models"]["usual"]["score"]
    assert set(written.row) == set(CUSTOMERS.customer)
    assert written.title.tolist() == PRODUCTS.set_index("sku").name[written.target].tolist()
    assert all(
        phrase in (shop / "out/report.html").read_text()
        for phrase in ("due again", "made-up user", "segment", "Fresh")
    )
    # The gate has the latest twentieth, and the holdout the tenth before it.
    held = results(shop / "out")[1].merge(EARLY, left_on=["row", "target"], right_on=["customer", "sku"])
    start, stop = EARLY.time.quantile([0.85, 0.955])
    assert held.time.between(start, stop).groupby([held.row, held.target]).any().all()
    truth = pd.read_parquet(shop / "out/held-out.parquet")
    pd.testing.assert_frame_equal(truth.iloc[:, :-2], results(shop / "out")[1])
    assert truth.truth.sum() == pytest.approx(0.095 * len(EARLY), abs=3)
    found = pvdask.load_model(shop / "registry").recommend(user=written.row.unique()[:240], top=3)
    pd.testing.assert_frame_equal(found, written[:720], atol=1e-6)


def test_a_registry_adds_its_histories_to_a_sources(shop, predict, tmp_path):
    tonight = pd.concat([EARLY.tail(30), WEEK.head(40)])
    found = predict(saved(tonight, tmp_path / "tonight.csv"), "--top=3")
    whole = pd.concat([EARLY, WEEK.head(40)])
    whole = whole[whole.customer.isin(tonight.customer)]
    pd.testing.assert_frame_equal(
        found, predict(saved(whole, tmp_path / "whole.csv"), "--top=3", model="out")
    )
    model = pvdask.load_model(shop / "registry")
    pd.testing.assert_frame_equal(found, model.recommend(tonight, 3, user=found.row.unique()), atol=1e-6)


def test_films_on_record_are_not_listed_again(shared_cluster, tmp_path):
    ratings, registry = niches(), tmp_path / "registry"
    invoke(shared_cluster, "fit", saved(ratings, tmp_path / "all.csv"), *FLAGS, f"--registry={registry}")
    tonight = saved(pd.DataFrame({"user": [3, 5, 999], "item": 59, "rating": 5}), tmp_path / "tonight.csv")
    invoke(shared_cluster, "predict", registry, tonight, "--top=60", f"--out={tmp_path / 'best.csv'}")
    listed = pd.read_csv(tmp_path / "best.csv").groupby("row").target.agg(set)
    assert listed.to_dict() == {n: set(range(59)) - set(ratings.item[ratings.user == n]) for n in (3, 5, 999)}


@pytest.mark.parametrize("text", ["customer\nc1\nc2\n", "c1\r\nc2\r\n"])
def test_ids_alone_ask_for_users_on_record(shop, predict, tmp_path, text):
    (tmp_path / "ids.csv").write_text(text)
    expected = pvdask.load_model(shop / "registry").recommend(user=["c1", "c2"], top=3)
    pd.testing.assert_frame_equal(predict(tmp_path / "ids.csv", "--top=3"), expected, atol=1e-6)


def test_new_products_and_customers_come_as_files(predict, tmp_path):
    new, people = products(88)[84:], customers(4).assign(customer=list("wxyz"))
    files = (
        f"--items={saved(new, tmp_path / 'new.csv', sep=';', decimal=',')}",
        f"--only={tmp_path / 'new.csv'}",
    )
    found = predict(saved(EARLY[EARLY.customer == "c2"], tmp_path / "c2.csv"), "--top=1", *files)
    assert found[["target", "title"]].to_numpy().tolist() == [["P86", new.name[86]]]
    found = predict(f"--users={saved(people, tmp_path / 'people.csv')}", "--top=1")
    assert (found.target.str[1:].astype(int) % 4).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("only", "exclude", "expected"),
    [
        ("sku\nP1\nP2\n", "", {"c1": "P1 P2", "c2": "P1 P2"}),
        ("P1\nP2\n", "sku\n", {"c1": "P1 P2", "c2": "P1 P2"}),
        ("count,sku\n4,P1\n1,P2\n", "P2", {"c1": "P1", "c2": "P1"}),
        (f"{PRODUCTS.name[1]}\n{PRODUCTS.name[2]}\n", "c1,P1\n", {"c1": "P2", "c2": "P1 P2"}),
        ("P1\nP2\nP3", "sku;customer\nP1;c2\nP3;\n", {"c1": "P1 P2", "c2": "P2"}),
    ],
)
def test_only_and_exclude_as_people_write_them(predict, tmp_path, only, exclude, expected):
    for name, text in {"ids": "c1\nc2\n", "only": only, "exclude": exclude}.items():
        (tmp_path / name).write_text(text)
    found = predict(
        tmp_path / "ids", "--top=5", f"--only={tmp_path / 'only'}", f"--exclude={tmp_path / 'exclude'}"
    )
    assert found.groupby("row").target.agg(lambda own: " ".join(sorted(own))).to_dict() == expected


@pytest.mark.parametrize(
    ("flag", "text", "phrase"),
    [
        ("--only", "sku\n", "names no item"),
        ("--exclude", "sku,who,why\nP1,c1,asked\n", "call two of them 'user' and 'item'"),
        ("--exclude", "why,sku\nrecalled,P1\n", "give the items alone"),
        ("--items", "sku,aisle\nP90,fruit\nP90,dairy\n", "several rows for 'P90'"),
    ],
)
def test_a_doubtful_file_is_named(shop, predict, tmp_path, flag, text, phrase):
    (tmp_path / "file.csv").write_text(text)
    with pytest.raises(InputError, match=phrase):
        predict(shop / "orders.csv", "--top=3", f"{flag}={tmp_path / 'file.csv'}")


def test_similar_items_for_the_whole_catalogue(shop, predict):
    found = predict("--top=3", command="similar")
    assert found.item.value_counts().to_dict() == dict.fromkeys(PRODUCTS.sku, 3)
    assert np.mean(found.item.str[1:].astype(int) % 4 == found.target.str[1:].astype(int) % 4) > 0.95
    some = predict("--top=3", "--to=P5", f"--to={PRODUCTS.name[82]}", command="similar")
    pd.testing.assert_frame_equal(some, pvdask.load_model(shop / "out").similar_items(["P5", "P82"], 3))


def test_lists_are_written_in_parts_and_scored(shop, shared_cluster, tmp_path, capsys):
    invoke(
        shared_cluster,
        "predict",
        shop / "out",
        shop / "orders.csv",
        "--top=3",
        "--parts",
        f"--out={tmp_path / 'parts'}",
    )
    assert len(pd.read_parquet(tmp_path / "parts")) == 720
    capsys.readouterr()
    invoke(
        shared_cluster,
        "evaluate",
        shop / "out",
        saved(orders(seed=1), tmp_path / "other.csv"),
        "--json",
        f"--report={tmp_path / 'scores.html'}",
    )
    assert json.loads(capsys.readouterr().out)["all"]["ndcg"] > 0.6
    assert all(
        words in (tmp_path / "scores.html").read_text() for words in ("latest tenth", "a perfect list")
    )


def test_the_next_week_is_judged_and_an_erased_customer_stays_out(shop, shared_cluster, tmp_path):
    registry = shutil.copytree(shop / "registry", tmp_path / "registry")
    flags = *FLAGS, "--ingest=append", f"--registry={registry}", f"--out={tmp_path / 'out'}"
    week, before = saved(WEEK, tmp_path / "week.csv"), Store.open(Location.of(registry / "store")).fingerprint
    with pytest.raises(InputError, match="None of the ids"):
        invoke(shared_cluster, "fit", week, *flags, f"--items={shop / 'users.csv'}")
    assert Store.open(Location.of(registry / "store")).fingerprint == before
    invoke(shared_cluster, "fit", week, *flags, "--show-rows")
    assert "times, last" in (tmp_path / "out/report.html").read_text()
    retraining = results(tmp_path / "out")[0]["retraining"]
    gate = retraining["history"][-1]["scores"]["all"]
    assert retraining["promoted"]
    assert gate["current"] > 2 * gate["popular"]
    with pytest.warns(PvdaskWarning, match="no current model"):
        commands.main(["forget", str(registry), "--row=c7"], standalone_mode=False)
    invoke(shared_cluster, "fit", week, *flags, f"--users={shop / 'users.csv'}")
    assert set(CUSTOMERS.customer) - set(pd.read_parquet(tmp_path / "out/recommendations.parquet").row) == {
        "c7"
    }


def shuffled(column):
    return WEEK.assign(**{column: np.random.default_rng(0).permutation(WEEK[column])})


LAST_DAY = EARLY[EARLY.time >= "2024-05-19"]
ACCOUNTS = pd.DataFrame({"customer": [f"bot{n}" for n in range(40)], "sku": "P9", "time": WEEK.time.max()})


@pytest.mark.parametrize(
    ("batch", "phrase"),
    [
        (WEEK, None),
        (WEEK.head(25), None),
        (LAST_DAY.assign(quantity=-1), None),
        (orders(seed=2).assign(customer=lambda own: "n" + own.customer), None),
        (
            pd.concat(
                [WEEK, WEEK.drop_duplicates("customer").assign(sku="launch"), ACCOUNTS.assign(sku="launch")]
            ),
            None,
        ),
        (shuffled("customer"), "shuffled"),
        (shuffled("sku"), "shuffled"),
        (WEEK.assign(customer="c" + ((WEEK.customer.str[1:].astype(int) + 1) % 240).astype(str)), "shuffled"),
        (pd.concat([LAST_DAY, WEEK]), "events of '2024-05-19' repeat"),
        (pd.concat([WEEK, WEEK[WEEK.time.dt.day == 22]]), "events of '2024-05-22' repeat"),
        (EARLY.tail(200).assign(time=pd.Timestamp("2024-05-20")), "events of '2024-05-20' repeat"),
        (pd.concat([WEEK, ACCOUNTS]), "100% of the 40 new users name the item 'P9'"),
    ],
)
def test_batches_of_events_are_checked(tmp_path, batch, phrase):
    options, store, found = ReadOptions(expect=("all",)), Location.of(tmp_path / "store"), []
    earlier = ingest(Location.of(saved(EARLY, tmp_path / "early.csv")), store, options)

    def review(staged):
        found.extend(check_data(earlier, staged, None, ["all"]))

    ingest(Location.of(saved(batch, tmp_path / "batch.csv")), store, options, mode="append", review=review)
    assert [phrase in reason for reason in found] == [True] if phrase else not found


def test_a_replayed_day_leaves_the_registry_as_it_was(shop, shared_cluster, tmp_path):
    registry = shutil.copytree(shop / "registry", tmp_path / "registry")
    before = pvdask.load_model(registry).recommend(user=LAST_DAY.customer.unique())
    with pytest.warns(PvdaskWarning, match="rejected.*would count twice"):
        invoke(
            shared_cluster,
            "fit",
            saved(LAST_DAY, tmp_path / "day.csv"),
            *FLAGS,
            "--ingest=append",
            f"--registry={registry}",
        )
    pd.testing.assert_frame_equal(
        pvdask.load_model(registry).recommend(user=LAST_DAY.customer.unique()), before
    )


def test_titles_with_commas_and_a_header_with_a_digit_are_read_as_meant(shared_cluster, tmp_path):
    titles = {n: f"Film {n}, The ({1950 + n})" for n in range(60)}
    saved(niches().rename(columns={"item": "ean13"}), tmp_path / "ratings.csv")
    saved(pd.DataFrame({"ean13": [f"{n}" for n in titles], "title": titles.values()}), tmp_path / "items.csv")
    (tmp_path / "only.txt").write_text("".join(f"{titles[n]}\n" for n in (3, 14, 25)))
    (tmp_path / "exclude.txt").write_text("The Film 14\n")
    files = (f"--{name}={next(tmp_path.glob(f'{name}.*'))}" for name in ("items", "only", "exclude"))
    invoke(
        shared_cluster,
        "fit",
        tmp_path / "ratings.csv",
        *FLAGS,
        "--item=ean13",
        *files,
        f"--out={tmp_path / 'out'}",
    )
    assert set(pd.read_parquet(tmp_path / "out/recommendations.parquet").title) == {titles[3], titles[25]}


def test_days_count_from_a_store_that_is_newer_than_its_model(shop, shared_cluster, tmp_path):
    registry = shutil.copytree(shop / "registry", tmp_path / "registry")
    store = Location.of(registry / "store")
    ingest(
        Location.of(saved(WEEK, tmp_path / "week.csv")), store, ReadOptions(expect=("all",)), mode="append"
    )
    (tmp_path / "ids.csv").write_text("newguy\nc1\n")
    with pytest.warns(PvdaskWarning, match="does not know the users 'newguy'"):
        invoke(
            shared_cluster,
            "predict",
            registry,
            tmp_path / "ids.csv",
            "--top=3",
            f"--out={tmp_path / 'best.parquet'}",
        )
    found = pvdask.load_model(registry).recommend(user="c1", top=3)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "best.parquet")[3:].reset_index(drop=True), found, atol=1e-6
    )
    last = ORDERS[(ORDERS.customer == "c1") & (ORDERS.sku == found.target[0])].time.max()
    assert found.because[0].endswith(f" {(ORDERS.time.max().normalize() - last.normalize()).days} days ago")


def test_a_store_of_totals_does_not_pass_for_a_log(tmp_path):
    options, place = ReadOptions(expect=("all",)), Location.of(tmp_path / "store")
    store = ingest(
        Location.of(saved(EARLY.drop_duplicates(["customer", "sku"]), tmp_path / "early.csv")), place, options
    )
    (place / MANIFEST).write(replace(store.manifest, item_attributes=None, is_whole=None).to_bytes())
    erase_rows(Store.open(place), ["c7"])
    ingest(Location.of(saved(WEEK, tmp_path / "week.csv")), place, options, mode="append")
    with pytest.warns(PvdaskWarning, match="ingest all the events again"):
        assert not pvdask.Recommender(effort=0.1).fit(tmp_path / "store").repeats_
