import gzip
import random
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from pvdask.datasets.simulate import simulate
from pvdask.exceptions import InputError, PvdaskWarning
from pvdask.io.location import Location
from pvdask.io.readers import prize, tabular
from pvdask.io.readers.pairs import read_pairs
from pvdask.io.store.manifest import MANIFEST
from pvdask.io.store.options import ReadOptions
from pvdask.parallel import progress
from tests.readers.reading import rating_lines, ratings_of, read, write
from tests.readers.test_tables import tarred, zipped

RATINGS = {("6", "1"): 3, ("2649429", "1"): 5, ("6", "10"): 1, ("7", "10"): 4}
DAYS = {("6", "1"): 13032, ("2649429", "1"): 12477, ("6", "10"): 10956, ("7", "10"): 13148}
FIRST, LAST = "1:\n2649429,5,2004-02-29\n6,3,2005-09-06\n", "10:\n7,4,2005-12-31\n6,1,1999-12-31\n"
COMBINED = FIRST + "2:\n" + LAST
TITLES = "1,2003,Léon, the Professional\n2,NULL,Unrated\n10,1999,Ten\n".encode("latin-1")
PROBE, QUALIFYING = "1:\n6\n10:\n7\n6\n", "1:\n6,2005-12-19\n10:\n7,2005-11-30\n6,2005-01-02\n"
LINES = [
    ("7", "10", "4", "2005-12-31"),
    ("2649429", "1", "5", "2004-02-29"),
    ("6", "10", "1", "1999-12-31"),
    ("6", "1", "3", "2005-09-06"),
]
STAMPED = [(user, item, value, str(DAYS[user, item] * 86_400 + 86_399)) for user, item, value, _ in LINES]


def joined(lines, separator=","):
    return "".join(separator.join(line) + "\n" for line in lines)


PER_FILM = {"training_set/mv_0000001.txt": FIRST.encode(), "training_set/mv_0000010.txt": LAST.encode()}
BESIDE = {"movie_titles.txt": TITLES, "probe.txt": PROBE.encode(), "qualifying.txt": QUALIFYING.encode()}
ARCHIVE = {"training_set.tar": tarred(PER_FILM, "w"), "README": b"Terms", "rmse.pl": b"", **BESIDE}
SOURCES = {
    "combined": {"combined_data_1.txt": COMBINED, **BESIDE},
    "combined in any order": {"combined_data_1.txt": LAST, "combined_data_2.txt": FIRST, **BESIDE},
    "per film": PER_FILM | BESIDE,
    "archive": {
        "nf_prize_dataset.tar.gz": tarred({f"download/{name}": one for name, one in ARCHIVE.items()})
    },
    "archive unpacked once": ARCHIVE,
    "gzip beside its content": {
        "combined_data_1.txt": COMBINED,
        "combined_data_1.txt.gz": gzip.compress(b"1:"),
    },
    "windows": {"any.txt": COMBINED.replace("\n", "\r\n\r\n").encode("utf-8-sig")},
    "spreadsheet": {
        "any.csv": COMBINED.replace(":", ":,,").replace(",", "; ").replace("2005-09-06", "06.09.2005")
    },
    "lines": {"any.csv": joined(LINES)},
    "header": {"any.csv": joined(line[::-1] for line in [("User ID", "movie_id", "Rating", "Date"), *LINES])},
    "timestamps": {"any.txt": joined(STAMPED, " ")},
    "milliseconds": {"any.txt": joined(STAMPED, "|").replace("\n", "000\n")},
    "compact dates": {"any.csv": "user,item,rating,date\n" + joined(LINES).replace("-", "")},
    "parquet": {
        "any.parquet": pd.DataFrame(LINES, columns=["user", "item", "rating", "timestamp"])
        .astype({"user": float, "item": int, "rating": "float32", "timestamp": "datetime64[ns]"})
        .to_parquet()
    },
}


@pytest.mark.parametrize("name", SOURCES)
def test_ratings_read_the_same_from_any_source(name, tmp_path):
    for file, content in SOURCES[name].items():
        write(tmp_path / "source" / file, content)
    store = read(tmp_path / "source")
    time = 86_399 / 86_400 * (name in ("timestamps", "milliseconds"))
    assert ratings_of(store) == RATINGS
    assert ratings_of(store, dates=True) == pytest.approx(
        {k: day + time for k, day in DAYS.items()}, abs=1e-6
    )
    assert (list(store.row_ids()), store.columns.names) == (["6", "7", "2649429"], ("1", "10"))
    assert store.columns.ratings
    if name.startswith(("combined", "per film", "archive")):
        assert store.titles == {"1": "Léon, the Professional", "10": "Ten"}


@pytest.mark.parametrize("source", ["training_set", "training_set/mv_0000010.txt"])
def test_titles_are_found_beside_the_source(source, tmp_path):
    for file, content in (PER_FILM | BESIDE).items():
        write(tmp_path / file, content)
    assert read(tmp_path / source, tmp_path / "store").titles["10"] == "Ten"


EDITIONS = {
    "100k": {
        "u.data": joined(STAMPED, "\t"),
        "u1.base": joined(STAMPED, "\t"),
        "u.genre": "unknown|0\n",
        "u.item": "1|Léon (1994)|01-Jan-1995||\n".encode("latin-1"),
        "u.user": "6|24|M|writer|1\n7||F|other|2\n8|30||other|3\n9|1|M|other|4\n",
    },
    "1m": {
        "ratings.dat": joined(STAMPED, "::"),
        "movies.dat": "1::Léon (1994)::Crime|Drama\n".encode("latin-1"),
        "users.dat": "6::M::24::writer::1\n7::F::::other::2\n8::::30::other::3\n9::M::1::other::4\n",
    },
    "latest": {
        "ratings.csv": "userId,movieId,rating,timestamp\n" + joined(STAMPED),
        "movies.csv": 'movieId,title,genres\n1,"Léon (1994)",Crime|Drama\n',
        "tags.csv": "userId,movieId,tag,timestamp\n6,1,good,1\n",
    },
}


@pytest.mark.parametrize("edition", EDITIONS)
def test_movielens_zips(edition, tmp_path):
    store = read(write(tmp_path / "ml.zip", zipped({f"ml/{n}": one for n, one in EDITIONS[edition].items()})))
    assert (ratings_of(store), store.titles) == (RATINGS, {"1": "Léon (1994)"})
    if edition == "latest":
        assert store.attributes().shape == (3, 0)
        return
    # User 8 has no ratings but a gap to predict. User 9 has neither.
    assert list(store.row_ids()) == ["6", "7", "8", "2649429"]
    assert store.attributes().to_dict("list") == {
        "age": ["24", "", "30", ""],
        "gender": ["M", "F", "", ""],
        "occupation": ["writer", "other", "other", ""],
    }


def test_ids_come_back_as_typed_and_in_one_order(tmp_path, monkeypatch):
    monkeypatch.setattr(tabular, "PIECE_BYTES", 20)
    users = ["0", "007", "7", "10", "1000000000000", "9" * 30, "-1", "1.0", "NA", "b", "é"]
    ratings = {(user, item): 0.1 * place for place, user in enumerate(users) for item in ("2", "B00X")}
    shuffled = dict(random.Random(0).sample(list(ratings.items()), len(ratings)))
    store = read(write(tmp_path / "r.csv", rating_lines(shuffled)))
    assert (list(store.row_ids()), ratings_of(store)) == (users, ratings)


@pytest.mark.parametrize("film", ["05", "123456789012"])
def test_the_prize_format_takes_ids_that_its_fast_loop_declines(film, tmp_path, monkeypatch):
    monkeypatch.setattr(prize, "SPAN_BYTES", 25)
    monkeypatch.setattr(prize, "PIECE_BYTES", 25)
    lines = "".join(f"{user},3,2005-01-01\n" for user in ("1", "2", "3", "01", "1000000000000"))
    store = read(write(tmp_path / "r.txt", f"{film}:\n{lines}"))
    assert ratings_of(store) == {(user, film): 3 for user in ("1", "2", "3", "01", "1000000000000")}


def test_pieces_files_and_workers_change_nothing(tmp_path, monkeypatch, client):
    for name in ("combined", "per-film"):
        simulate(
            Location.of(tmp_path / name), rows=2_500, columns=30, ratings=9_000, per_film=name != "combined"
        )
    expected = {}
    for line in (tmp_path / "combined/combined_data_1.txt").read_text().splitlines():
        if line.endswith(":"):
            film = line[:-1]
        else:
            expected[line.split(",")[0], film] = float(line.split(",")[1])
    whole = read(tmp_path / "combined")
    monkeypatch.setattr(prize, "SPAN_BYTES", 3_000)
    monkeypatch.setattr(prize, "PIECE_BYTES", 15_000)
    in_pieces = read(tmp_path / "per-film", layout="dense")
    assert ratings_of(whole) == expected
    assert (whole.layout, in_pieces.fingerprint) == ("sparse", whole.fingerprint)


def test_missing_ratings_are_not_entries_but_zero_is(tmp_path):
    store = read(
        write(tmp_path / "r.csv", "user,item,rating\n1,a,0\n2,a,NA\n3,a,99\n3,b,1\n"),
        missing=("99",),
        drop=("b",),
    )
    assert (ratings_of(store), list(store.row_ids()), store.has_dates) == (
        {("1", "a"): 0},
        ["1", "2", "3"],
        False,
    )
    store = read(write(tmp_path / "r.txt", COMBINED), missing=("3", "5"))
    assert ratings_of(store) == {("6", "10"): 1, ("7", "10"): 4}


@pytest.mark.parametrize(("duplicates", "value", "day"), [("last", 2, 0), ("mean", 3, 13032)])
def test_repeated_ratings(duplicates, value, day, tmp_path):
    store = read(
        write(tmp_path / "r.txt", COMBINED + "1:\n6,4,1970-01-02\n6,2,1970-01-01"), duplicates=duplicates
    )
    assert ratings_of(store) == RATINGS | {("6", "1"): value}
    assert ratings_of(store, dates=True) == DAYS | {("6", "1"): day}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            COMBINED + "7,1,2005-01-01\n",
            {},
            "User '7' has a repeated rating of item '10', at .*line 6 and at .*line 8",
        ),
        ("1,10,5\n2,10,3\n1,10,4\n", {}, "line 1 and at .*line 3.* --duplicates"),
        (COMBINED + "8,x,2005-01-01\n", {}, r"r\.txt, line 8: 'x' is not a rating"),
        (COMBINED + "8,1,2005-02-30\n", {}, "line 8: '2005-02-30' is not a date"),
        (COMBINED + "8,1", {}, "line 8: expected 3 fields, but found 2"),
        (COMBINED + "8,1,2005-0", {}, "line 8: '2005-0' is not a date"),
        (COMBINED + "nonsense\n", {}, "line 8: expected 3 fields"),
        (COMBINED + "x:\n", {}, "line 8: expected a film's number"),
        (COMBINED + "11:8,1,2005-01-01\n", {}, "line 8: expected a customer's id"),
        (COMBINED + ",1,2005-01-01\n", {}, "line 8: the customer is empty"),
        (COMBINED[3:], {"format": "netflix"}, "line 1: expected a line such as '1:'"),
        (PROBE, {}, "line 2: expected 2 fields"),
        (QUALIFYING, {}, "line 2: '2005-12-19' is not a rating"),
        ("1:\n2:\n", {}, "holds no ratings"),
        ("user,item,rating\n1,2,3\n1,,3\n", {}, "line 3: the item is empty"),
        ("1,2\n", {"feedback": "explicit"}, "too few columns"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_fault_is_named_and_leaves_no_store(content, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / "r.txt", content), tmp_path / "store", **options)
    assert not (tmp_path / "store").exists()


def test_workers_report_the_first_fault(tmp_path, monkeypatch, client):
    monkeypatch.setattr(prize, "SPAN_BYTES", 500)
    monkeypatch.setattr(prize, "PIECE_BYTES", 1_000)
    lines = ["1:", *(f"{user},{'x' if user in (150, 290) else 3},2005-01-01" for user in range(2, 300))]
    with pytest.raises(InputError, match="line 150: 'x'"):
        read(write(tmp_path / "r.txt", "\n".join(lines)))


@pytest.mark.parametrize(
    ("content", "ratings", "is_qualifying"),
    [
        (PROBE, None, False),
        (gzip.compress(QUALIFYING.encode()), None, True),
        ("6,1\n7,10\n6,10\n", None, False),
        ("Movie;Customer\r\n1;6\r\n10;7\r\n10;6", None, False),
        ("6\t1\t3\t881250949\n7\t10\t?\t881250949\n6\t10\t1.5\t881250949\n", [3, np.nan, 1.5], False),
        ("rating,user,item\n3,6,1\n,7,10\n1.5,6,10\n", [3, np.nan, 1.5], False),
    ],
)
def test_pairs(content, ratings, is_qualifying, tmp_path):
    pairs = read_pairs(Location.of(write(tmp_path / "pairs", content)), ReadOptions(separator="::"))
    assert (list(pairs.users), list(pairs.items)) == (["6", "7", "6"], ["1", "10", "10"])
    np.testing.assert_array_equal(pairs.ratings, ratings)
    assert pairs.is_qualifying == is_qualifying


@pytest.mark.parametrize("header", ["", "who,what\n"])
def test_pairs_whose_ids_are_words(header, tmp_path):
    pairs = read_pairs(Location.of(write(tmp_path / "pairs", f"{header}u1,m1\nu2,m2\n")), ReadOptions())
    assert list(pairs.users) == ["u1", "u2"]


@pytest.mark.parametrize(
    ("content", "message"), [("1:\n", "no pairs"), ("6\n7\n", "one column"), ("1,2\n3,4\n5\n", "line 3")]
)
def test_bad_pairs(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_pairs(Location.of(write(tmp_path / "pairs", content)), ReadOptions())


EVENTS = {("1", "10"): 2, ("1", "20"): 1, ("2", "10"): 1}


@pytest.mark.parametrize(
    ("text", "options", "dated"),
    [
        ("user,item\n1,10\n1,20\n2,10\n1,10\n", {}, False),
        ("1,10\n1,20\n2,10\n1,10\n", {"expect": ("all",)}, False),
        ("1 10 1700000000\n1 20 1700000001\n2 10 1700000002\n1 10 1700000003\n", {"expect": ("all",)}, True),
        ("userID\tartistID\tweight\n1\t10\t2\n1\t20\t1\n2\t10\t1\n", {}, False),
        ("10,1,2\n20,1,1\n10,2,1\n", {"user_column": "2", "feedback": "implicit"}, False),
        ("user,item,kind\n1,10,a\n1,20,b\n2,10,a\n1,10,b\n", {"feedback": "implicit"}, False),
        (
            "when,sku,who\n2024-01-01,10,1\n2024-01-02,20,1\n2024-01-03,10,2\n2024-01-04,10,1\n",
            {"user_column": "who", "item_column": "sku", "time_column": "when"},
            True,
        ),
    ],
)
@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_events_are_counted(text, options, dated, layout, tmp_path):
    store = read(write(tmp_path / "log.csv", text), layout=layout, **options)
    assert (ratings_of(store), store.has_dates, store.options.feedback) == (EVENTS, dated, "implicit")


@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_the_store_keeps_the_time_of_day(layout, tmp_path):
    store = read(
        write(tmp_path / "r.csv", "user,item,rating,ts\n1,1,5,1700000001\n1,2,3,1700000000\n"), layout=layout
    )
    seconds = [round(day * 86_400) for day in ratings_of(store, dates=True).values()]
    assert seconds == [1700000001, 1700000000]


def test_flags_name_the_columns_of_any_file(tmp_path):
    file = write(tmp_path / "r.csv", "price,sku,mark,who\n9.5,10,4,1\n3.5,20,2,1\n")
    named = {"user_column": "who", "item_column": "SKU"}
    assert ratings_of(read(file, rating_column="mark", **named)) == {("1", "10"): 4, ("1", "20"): 2}
    for wrong, message in [
        ({"feedback": "explicit"}, "no column of ratings. Name one with --rating"),
        ({"rating_column": "stars"}, "no column 'stars'. Give --rating one of"),
        ({"rating_column": "who"}, "--user and --rating name the same column"),
    ]:
        with pytest.raises(InputError, match=message):
            read(file, **named, **wrong)


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("customer,sku,price", {"user_column": "customer", "item_column": "sku"}),
        ("customer,sku,price", {"format": "ratings"}),
        ("customer,product,price", {"expect": ("all",)}),
        ("customer,product,value", {"expect": ("all",)}),
    ],
)
def test_a_price_is_neither_a_rating_nor_a_count_nor_a_time(tmp_path, header, options):
    file = write(tmp_path / "orders.csv", f"{header}\n1,10,9.5\n1,20,3.5\n2,10,9.5\n1,10,9.5\n")
    events, spare = {("1", "10"): 2, ("1", "20"): 1, ("2", "10"): 1}, header.split(",")[2]
    with pytest.warns(PvdaskWarning, match=f"'{spare}' is not used.*--rating"):
        store = read(file, **options)
    assert (ratings_of(store), store.options.feedback, store.has_dates) == (events, "implicit", False)
    assert ratings_of(read(file, feedback="implicit", **options)) == events
    named = read(file, rating_column=spare, duplicates="last", **options)
    assert ratings_of(named)["1", "20"] == 3.5


def test_a_named_rating_is_found_beside_ids_that_have_no_usual_names(tmp_path):
    file = write(tmp_path / "r.csv", "who,what,price,stars\n1,10,9.5,4\n1,20,3.5,2\n")
    assert ratings_of(read(file, format="ratings")) == {("1", "10"): 4, ("1", "20"): 2}


def test_a_price_beside_a_pair_is_not_its_rating(tmp_path):
    file = write(tmp_path / "pairs.csv", "who,what,price\n1,10,9.5\n1,20,3.5\n")
    assert read_pairs(Location.of(file), ReadOptions()).ratings is None
    assert read_pairs(Location.of(file), ReadOptions(rating_column="price")).ratings.tolist() == [9.5, 3.5]


@pytest.mark.parametrize(
    ("header", "first", "again"),
    [
        (
            "user,item,stars,when\n",
            "'user' as the user, 'item' as the item, 'stars' as the rating, 'when' as the time",
            None,
        ),
        ("user,item,plays,day\n", "'plays' as the count, 'day' as the time", None),
        ("", "column 2 as the item, column 3 as the rating, column 4 as the time", "taken by position"),
    ],
)
def test_every_reading_says_which_columns_it_took(tmp_path, header, first, again):
    class Notes(list, progress.Listener):
        noted = list.append

    file = write(tmp_path / "r.csv", header + joined(LINES))
    for expected in (first, again or first):
        with progress.listening(notes := Notes()):
            read(file)
        assert expected in notes[-1]
    assert "already holds" in notes[0]


def test_a_store_whose_rating_was_a_spare_column_is_read_again(tmp_path):
    file = write(tmp_path / "orders.csv", "customer,product,price\n1,10,9.5\n1,20,3.5\n")
    with pytest.warns(PvdaskWarning, match="not used"):
        store = read(file, format="ratings")
    # This is what 0.2.0 recorded for the same command.
    earlier = replace(store.manifest, options=ReadOptions(format="ratings").to_dict(), is_whole=None)
    (store.location / MANIFEST).write(earlier.to_bytes())
    with pytest.warns(PvdaskWarning, match="not used"):
        assert read(file, format="ratings").options.feedback == "implicit"


def test_a_table_of_orders_stays_a_table(tmp_path):
    text = "customer,product,quantity,late\n1,10,2,yes\n1,20,1,no\n"
    assert not read(write(tmp_path / "orders.csv", text)).columns.ratings


@pytest.mark.parametrize("spelt", ["{}", "{}.0"])
@pytest.mark.parametrize("guest", ["", "NA"])
def test_guests_orders_are_left_out_and_counted(spelt, guest, tmp_path):
    lines = [("a", "2", spelt.format(17)), ("c", "1", guest), ("b", "1", spelt.format(18)), ("a", "5", guest)]
    with pytest.warns(PvdaskWarning, match="2 lines of .* had no user"):
        store = read(write(tmp_path / "t.csv", "item,quantity,customer\n" + joined(lines)))
    assert (ratings_of(store), store.columns.names) == ({("17", "a"): 2, ("18", "b"): 1}, ("a", "b"))


def test_only_titles_that_were_published_in_latin_1_are_read_so(tmp_path):
    write(tmp_path / "10m/ratings.dat", joined(STAMPED, "::"))
    write(tmp_path / "10m/movies.dat", "1::Léon::Crime\n")
    assert read(tmp_path / "10m").titles == {"1": "Léon"}
    write(tmp_path / "latest/ratings.csv", EDITIONS["latest"]["ratings.csv"])
    write(tmp_path / "latest/movies.csv", "movieId,title\n1,Леон\n".encode("cp1251"))
    with pytest.raises(InputError, match=r"movies\.csv, line 2: .* --encoding"):
        read(tmp_path / "latest")
    assert read(tmp_path / "latest", encoding="cp1251").titles == {"1": "Леон"}
