"""Repeats, new products and new customers from Python, on a simulated shop."""

import pickle

import numpy as np
import pandas as pd
import pytest

import pvdask
from pvdask import InputError, PvdaskWarning, Recommender
from tests.rigs.tastes import AISLES, customers, niches, orders, products

ORDERS, PRODUCTS, CUSTOMERS, QUICK = orders(), products(), customers(244), {"effort": 0.1}
NEW, EVERYONE = products(88)[80:], CUSTOMERS.customer[:240].tolist()


def aisles_of(lists):
    return (lists.target.str[1:].astype(int) % 4).to_numpy()


def had(lists):
    return (
        lists.merge(
            ORDERS.drop_duplicates(["customer", "sku"]),
            "left",
            left_on=["row", "target"],
            right_on=["customer", "sku"],
        )
        .time.notna()
        .to_numpy()
    )


@pytest.fixture(scope="module")
def model():
    return Recommender(**QUICK).fit(ORDERS, items=PRODUCTS, users=CUSTOMERS)


def test_lists_mix_what_is_due_with_what_is_new(model):
    lists = model.recommend(user=EVERYONE)
    assert model.repeats_
    assert 0.1 < had(lists).mean() < 0.9
    assert lists.groupby("row").score.is_monotonic_decreasing.all()
    assert (
        model.scores_["ranker"]["ndcg"]
        > 1.03 * model.scores_["usual"]["ndcg"]
        > 2 * model.scores_["popular"]["ndcg"]
    )
    own = lists[lists.row == "c7"]
    np.testing.assert_allclose(model.predict(user="c7", items=own.target)[0], own.score, atol=1e-5)


def test_a_product_is_listed_when_it_is_due(model):
    def chance(days_ago):
        times = ORDERS.time.max() - pd.to_timedelta([days_ago, days_ago + 50], "D")
        return model.predict(pd.DataFrame({"sku": "P4", "time": times}), ["P4"]).item()

    assert chance(43) > 5 * chance(10)


def test_the_reason_counts_purchases_and_days(model):
    lists = model.recommend(user=EVERYONE)
    pairs = ORDERS.groupby(["customer", "sku"]).time.agg(["size", "max"])
    for line in lists[had(lists)].itertuples():
        count, last = pairs.loc[line.row, line.target]
        days = (ORDERS.time.max().normalize() - last.normalize()).days
        when = {0: "today", 1: "1 day ago"}.get(days, f"{days} days ago")
        assert line.because == (f"bought {count} times, last {when}" if count > 1 else f"bought once, {when}")
    assert set(lists.because[~had(lists)].str.split("; ").explode().dropna()) <= set(PRODUCTS.name)
    for counts in ({"P0": 6}, pd.DataFrame({"P0": [6]})):
        assert model.recommend(counts, top=1).because.item() == "bought 6 times"


def test_ready_lists_are_those_that_would_be_computed(model):
    for asked in ("c3", ["c9", "c241", "c2"], EVERYONE):
        pd.testing.assert_frame_equal(
            model.recommend(user=asked, top=4), model.recommend(user=asked, top=4, exclude=[]), atol=1e-6
        )
    changed = model.recommend(user="c3")
    changed.loc[0, "score"] = -1
    assert model.recommend(user="c3").score[0] > 0


def test_events_add_to_a_known_user_and_count_once(model):
    own = ORDERS[ORDERS.customer.isin(["c1", "c2"])]
    pd.testing.assert_frame_equal(
        model.recommend(own.tail(9), user=["c1", "c2"]), model.recommend(user=["c1", "c2"])
    )
    staple = own[own.customer == "c1"].sku.value_counts()
    later = pd.DataFrame({"sku": staple.index[:1], "time": ORDERS.time.max() + pd.Timedelta(days=3)})
    assert (
        model.recommend(later, user="c1", items=later.sku).because.item()
        == f"bought {staple.iloc[0] + 1} times, last today"
    )


def test_exclusions_hold_for_one_user_or_for_all(model):
    first = model.recommend(user=["c0", "c4"], top=1).target.tolist()
    for exclude in ({"c0": first}, pd.DataFrame({"sku": first, "customer": "c0"})):
        lists = model.recommend(user=["c0", "c4"], top=80, exclude=exclude)
        assert lists[lists.target.isin(first)].row.unique().tolist() == ["c4"]
    assert not model.recommend(user=["c0", "c4"], top=80, exclude=first).target.isin(first).any()


@pytest.mark.parametrize(
    ("events", "settings", "repeats"),
    [
        (ORDERS, {"repeats": "no"}, False),
        (ORDERS[["customer", "sku"]], {}, True),
        (ORDERS, {"holdout": "random"}, True),
        (ORDERS.assign(time=ORDERS.time.dt.year), {}, True),
        (ORDERS.groupby(["customer", "sku"], as_index=False).agg(plays=("time", "size")), {}, False),
    ],
)
def test_the_data_or_the_user_decides_on_repeats(events, settings, repeats):
    fitted = Recommender(**QUICK, **settings).fit(events)
    assert (fitted.repeats_, had(fitted.recommend(user=EVERYONE)).any()) == (repeats, repeats)


def test_clicks_of_one_visit_are_no_returns():
    views = ORDERS.drop_duplicates(["customer", "sku"])
    assert (
        not Recommender(**QUICK)
        .fit(pd.concat([views, views.assign(time=views.time + pd.Timedelta(minutes=2))]))
        .repeats_
    )


def test_asked_for_repeats_counts_put_the_most_played_first():
    counts = ORDERS.groupby(["customer", "sku"], as_index=False).agg(plays=("time", "size"))
    best = Recommender(**QUICK, repeats="yes").fit(counts).recommend(user=EVERYONE, top=1)
    found = best.merge(counts, left_on=["row", "target"], right_on=["customer", "sku"]).set_index("row")
    assert found.plays.to_dict() == counts.groupby("customer").plays.max().to_dict()
    assert set(best.because) == {"had before"}


def test_a_mistyped_year_ages_nothing(model):
    events = pd.concat([ORDERS, ORDERS[:1].assign(time=pd.Timestamp("2042-01-01"))])
    found, expected = (
        one.recommend(user="c5", items=["P1", "P5", "P9", "P13"])
        for one in (Recommender(**QUICK).fit(events), model)
    )
    reasons = [set(lists.because[had(lists)]) for lists in (found, expected)]
    assert reasons[0] == reasons[1] != set()
    tonight = ORDERS.tail(12).assign(
        time=lambda own: own.time.mask(own.index == own.index[0], pd.Timestamp("2042-01-01"))
    )
    others = [
        model.recommend(lines).set_index("row").drop(tonight.customer.iloc[0])
        for lines in (tonight, ORDERS.tail(12))
    ]
    pd.testing.assert_frame_equal(*others)


def test_a_refund_on_the_day_of_a_purchase_counts():
    days = ORDERS.assign(time=ORDERS.time.dt.floor("D"), quantity=1)
    fitted, line = (
        Recommender(**QUICK).fit(days),
        days[~days.duplicated(["customer", "sku"], keep=False)].tail(1),
    )
    asked = {"user": line.customer.item(), "items": line.sku}
    assert fitted.recommend(line, **asked).because.item().startswith("bought once")
    assert fitted.recommend(line.assign(quantity=-1), **asked).empty


def test_new_products_are_added_without_a_refit(model, tmp_path):
    model.with_items(NEW).save(tmp_path / "model")
    for grown in (
        pvdask.load_model(tmp_path / "model"),
        pickle.loads(pickle.dumps(model)).with_items(NEW.set_index("sku")),
    ):
        best = grown.recommend(user=EVERYONE, items=NEW.sku, top=1)
        assert np.mean(aisles_of(best) == np.arange(240) % 4) > 0.9
        assert best.title.isin(NEW.name).all()
        assert (aisles_of(grown.similar_items("P81", top=5)) == 1).all()
    with pytest.warns(PvdaskWarning, match="does not know the items 'P80'"):
        assert model.recommend(user="c0", items=["P80"]).empty


@pytest.mark.parametrize("column", ["name", "aisle", "price", "tags", "facts", "size"])
def test_any_kind_of_attribute_places_a_new_film(column):
    films = pd.DataFrame({"item": range(66), "niche": [*np.arange(60) // 10, *range(6)]})
    words = np.array(["western", "space", "romance", "crime", "musical", "war"])[films.niche]
    values = {
        "name": [f"The {word} of {chr(97 + n % 26)}{n}" for n, word in enumerate(words)],
        "aisle": words,
        "price": (films.niche + 0.1 * (films.item % 3))
        .mask(films.item % 7 == 3)
        .where(films.item < 60, films.niche),
        "tags": [[word, "film"] for word in words],
        "facts": [{"genre": word} for word in words],
        "size": np.array(["6", "XL", "8", "S", "10", "12"])[films.niche],
    }
    fitted = Recommender(**QUICK).fit(niches(), items=films[["item"]].assign(**{column: values[column]}))
    for niche in range(6):
        best = fitted.recommend(range(10 * niche, 10 * niche + 4), items=range(60, 66), top=1)
        assert (best.target.item(), np.isfinite(best.prediction.item())) == (str(60 + niche), True)
        assert int(fitted.recommend([60 + niche], top=1).target.item()) // 10 == niche


def test_a_new_customer_gets_the_list_of_similar_ones(model):
    newcomers = CUSTOMERS[240:]
    for lists in (
        model.recommend(user=newcomers.customer),
        model.recommend(users=newcomers.assign(customer=list("wxyz"))),
    ):
        np.testing.assert_array_equal(aisles_of(lists), np.arange(4).repeat(10))
        assert set(lists.because) == {"popular with similar users"}
    both_new = model.with_items(NEW).recommend(user=newcomers.customer, items=NEW.sku, top=1)
    np.testing.assert_array_equal(aisles_of(both_new), range(4))
    with pytest.warns(PvdaskWarning, match="does not know the users 'w'"):
        assert model.recommend(users=pd.DataFrame({"customer": ["w"], "segment": [None]})).fallback.all()


def test_further_columns_of_the_events_are_attributes():
    lines = ORDERS.merge(PRODUCTS).merge(CUSTOMERS).assign(till=lambda own: np.resize(list("abc"), len(own)))
    fitted = Recommender(**QUICK, feedback="implicit").fit(lines).with_items(NEW)
    assert aisles_of(fitted.recommend(user="c2", items=NEW.sku, top=1)).item() == 2
    assert (aisles_of(fitted.recommend(users=CUSTOMERS[243:])) == 3).all()
    assert fitted.similar_items(["P0", "P1"], top=2).item_title.tolist() == list(PRODUCTS.name[:2].repeat(2))


@pytest.mark.parametrize(
    ("items", "phrase"),
    [
        (PRODUCTS.assign(sku="x" + PRODUCTS.sku), "None of the ids in items, such as 'xP0'"),
        (pd.concat([PRODUCTS, PRODUCTS[:1].assign(aisle=AISLES[1])]), "several rows for 'P0'"),
        (PRODUCTS.assign(sku=PRODUCTS.sku.mask(PRODUCTS.index == 3)), "1 rows have no item"),
        (PRODUCTS.to_numpy(), "Give a data frame"),
    ],
)
def test_bad_attributes_are_named(items, phrase):
    with pytest.raises(InputError, match=phrase):
        Recommender(**QUICK).fit(ORDERS, items=items)


def test_new_items_are_read_as_the_others_were(model):
    with pytest.raises(InputError, match="price"):
        model.with_items(NEW.assign(price="ask"))
    with pytest.raises(InputError, match="none of the model's attributes"):
        model.with_items(NEW[["sku"]].assign(colour="red"))


def test_a_rare_product_is_like_those_with_its_attributes():
    # It was bought once, by someone who keeps to another aisle, and a small head leaves it in the tail.
    events = pd.concat([ORDERS, ORDERS[ORDERS.customer == "c0"][:1].assign(sku="P81")])
    assert (
        aisles_of(Recommender(effort=5e-6).fit(events, items=products(82)).similar_items("P81", 5)) == 1
    ).all()
