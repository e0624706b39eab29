"""Public data sets load as their publishers left them, with their published counts."""

import pytest

from tests.readers.reading import read

pytestmark = pytest.mark.filterwarnings("ignore::pvdask.exceptions.PvdaskWarning")

JESTER = {"missing": ("99",), "drop": ("1",)}


@pytest.mark.parametrize(
    ("source", "options", "shape", "n_entries"),
    [
        ("netflix-sample", {}, (2_120, 3_590), 108_870),
        ("netflix-per-film", {}, (7_871, 1), 7_871),
        ("netflix-dense/train_ratings_all.dat", {}, (10_000, 99), 990_000),
        ("netflix-dense/train_y_rating.dat", {}, (10_000, 1), 10_000),
        ("movielens-100k", {}, (943, 1_682), 100_000),
        ("movielens-1m", {}, (6_040, 3_706), 1_000_209),
        ("movielens-1m-head", {}, (2_999, 3_615), 487_650),
        ("movielens-small", {}, (610, 9_724), 100_836),
        ("jester/jester-data-1.csv.gz", JESTER, (24_983, 100), 1_810_455),
        ("jester/jester_dataset_1_1.zip", JESTER, (24_983, 100), 1_810_455),
        ("air-quality", {"missing": ("-200",)}, (9_357, 15), 9_357 * 15 - 16_701),
    ],
)
def test_counts(source, options, shape, n_entries, real_data, tmp_path):
    store = read(real_data / source, tmp_path / "store", **options)
    assert ((store.n_rows, store.columns.count), store.n_entries) == (shape, n_entries)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("mammographic_masses.data", (961, 6)),
        ("bands.data", (540, 40)),
        ("hepatitis.data", (155, 20)),
        ("breast-cancer-wisconsin.data", (699, 11)),
        ("horse-colic.data", (300, 28)),
        ("horse-colic.test", (68, 28)),
    ],
)
def test_question_marks_are_the_gaps(name, shape, real_data, tmp_path):
    store = read(real_data / "uci" / name, tmp_path / "store")
    assert (store.n_rows, store.columns.count) == shape
    assert store.n_entries == shape[0] * shape[1] - (real_data / "uci" / name).read_text().count("?")
