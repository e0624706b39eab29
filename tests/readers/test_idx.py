import gzip

import numpy as np
import pytest

from pvdask import InputError
from pvdask.io.location import Location
from pvdask.io.readers.idx import read_idx, read_mnist


def idx_bytes(array, code=0x08):
    return bytes([0, 0, code, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_big_endian_values_are_read_packed_or_not(tmp_path, pack):
    array = np.arange(-300, 300).reshape(2, 300).astype(">i2")
    (tmp_path / "file").write_bytes(pack(idx_bytes(array, 0x0B)))
    found = read_idx(Location.of(tmp_path / "file"))
    assert np.array_equal(found, array)
    assert found.dtype.isnative


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an idx file"),
        (b"<html>Not found</html>", "not an idx file"),
        (idx_bytes(np.zeros((3, 4), "u1"))[:-1], "header promises 24"),
        (gzip.compress(idx_bytes(np.zeros(9, "u1")))[:-6], "damaged gzip"),
    ],
    ids=["empty", "page", "short", "cut"],
)
def test_a_damaged_file_is_named(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_idx(Location.of(tmp_path / "file"))


def test_unpacked_names_are_found_and_parts_must_agree(tmp_path):
    images, labels = np.arange(24, dtype="u1").reshape(4, 3, 2), np.arange(4, dtype="u1")
    (tmp_path / "train-images.idx3-ubyte").write_bytes(idx_bytes(images))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx_bytes(labels))
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images[:2])))
    with pytest.raises(InputError, match="no t10k-labels file"):
        read_mnist(Location.of(tmp_path))
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx_bytes(labels))
    with pytest.raises(InputError, match="one label each"):
        read_mnist(Location.of(tmp_path))
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx_bytes(labels[:2]))
    found = read_mnist(Location.of(tmp_path))
    assert all(map(np.array_equal, found, (images, labels, images[:2], labels[:2])))


def test_the_published_files(real_data):
    train_images, train_labels, test_images, test_labels = read_mnist(Location.of(real_data / "mnist"))
    assert (train_images.shape, test_images.shape) == ((60_000, 28, 28), (10_000, 28, 28))
    assert set(train_labels) == set(test_labels) == set(range(10))
