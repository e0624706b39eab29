import bz2
import gzip
import lzma
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from pvdask.exceptions import InputError
from pvdask.io.readers import shares, unpack
from tests.readers.reading import columns_of, read, write
from tests.readers.test_tables import zipped

VALUES = np.random.default_rng(0).integers(0, 10**6, 6_000).tolist()
TEXT = "".join(f"{line}\n" for line in ["x", *VALUES]).encode()
COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, partial(pa.compress, codec="zstd", asbytes=True)]


@pytest.fixture(autouse=True)
def tasks_that_wrote(monkeypatch):
    """The scratch folders of the tasks that unpacked something."""
    monkeypatch.setattr(shares, "SHARE_BYTES", 3_000)
    folders, really_keep = set(), unpack._Unpacker._keep

    def keep(unpacker, *arguments, **options):
        folders.add(unpacker._scratch)
        return really_keep(unpacker, *arguments, **options)

    monkeypatch.setattr(unpack._Unpacker, "_keep", keep)
    return folders


def streams(compress, size):
    """The streams end in the middle of lines."""
    return b"".join(compress(TEXT[start : start + size]) for start in range(0, len(TEXT), size))


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_streams_end_to_end_are_decompressed_side_by_side(compress, tmp_path, tasks_that_wrote):
    assert columns_of(read(write(tmp_path / "one", compress(TEXT)))) == {"x": VALUES}
    assert len(tasks_that_wrote) == 1
    tasks_that_wrote.clear()
    assert columns_of(read(write(tmp_path / "many", streams(compress, 2_500)))) == {"x": VALUES}
    assert len(tasks_that_wrote) >= 5
    with pytest.raises(InputError, match="damaged or cut short"):
        read(write(tmp_path / "cut", streams(compress, 2_500)[:-9]))


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_false_border_changes_nothing(compress, tmp_path, monkeypatch):
    content = streams(compress, len(TEXT) // 2 + 1)
    first = len(compress(TEXT[: len(TEXT) // 2 + 1]))
    # The first half is cut short, as it would be at a stream's mark that is only data.
    really_inflate = unpack.inflate
    monkeypatch.setattr(
        unpack, "inflate", lambda file, scratch: really_inflate(file.part(0, first - 500), scratch)
    )
    assert columns_of(read(write(tmp_path / "t", content))) == {"x": VALUES}


def test_a_zips_members_are_unpacked_side_by_side_and_read_in_order(tmp_path, tasks_that_wrote):
    parts = {
        f"part-{n}.csv.gz": gzip.compress(
            "\n".join(map(str, ["x", *VALUES[500 * n : 500 * n + 500]])).encode()
        )
        for n in reversed(range(12))
    }
    assert columns_of(read(write(tmp_path / "t.zip", zipped(parts | {"README": "Hello"})))) == {"x": VALUES}
    assert len(tasks_that_wrote) >= 5


@pytest.mark.parametrize(
    "pack", [lambda text: gzip.compress(text) * 8, lambda text: zipped(dict.fromkeys("abcdefgh", text))]
)
def test_shares_that_expand_too_far_are_refused(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(unpack, "FREE_EXPANSION", 2**20)
    with pytest.raises(InputError, match="expands to more than 200 times"):
        read(write(tmp_path / "packed", pack(b"\n" * 2**21)))
