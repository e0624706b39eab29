"""Zarr arrays whose files are checksummed on the way out and checked on the way in.

Zarr reads a lost chunk as its fill value, and takes longer to open an array than to decode a block.
So zarr makes the metadata, numcodecs the chunks, and this module moves the bytes.
"""

import json
import warnings
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import zarr
from numcodecs import Blosc, VLenUTF8
from zarr.codecs import BloscCodec
from zarr.core.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from pvdask.exceptions import InputError
from pvdask.io.location import Location

VERSIONS = "pvdask-versions"
METADATA = "zarr.json"
TEXTS_PER_CHUNK = 2**18

# A file's name in the store -> "size:crc32".
Checksums = dict[str, str]

_FAULTS_NAMED = 5
_BLOSC = Blosc("lz4", 1, Blosc.SHUFFLE)


def read_if_there(location: Location) -> bytes | None:
    try:
        return location.read()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def checksum(content: bytes) -> str:
    return f"{len(content)}:{zlib.crc32(content):08x}"


@dataclass(frozen=True)
class Files:
    """Some files of one version of a store."""

    root: Location
    version: str
    checksums: Checksums

    def only(self, names: Iterable[str]) -> "Files":
        return replace(
            self, checksums={name: self.checksums[name] for name in names if name in self.checksums}
        )

    def read(self, name: str) -> bytes:
        found = self._fetch(name)
        if isinstance(found, str):
            raise self.damaged([found])
        return found

    def faults(self) -> list[str]:
        return [found for found in map(self._fetch, self.checksums) if isinstance(found, str)]

    def damaged(self, faults: Sequence[str]) -> InputError:
        rest = f"; and {len(faults) - _FAULTS_NAMED:,} more files" if len(faults) > _FAULTS_NAMED else ""
        return InputError(
            f"The store {self.root} is damaged, or was replaced while it was being read: "
            f"{'; '.join(faults[:_FAULTS_NAMED])}{rest}. Ingest its source again."
        )

    def _fetch(self, name: str) -> bytes | str:
        """A file's content, or what is wrong with it."""
        fault, size = "is lost", int(self.checksums[name].partition(":")[0])
        # On a disk, a version's files move up to the store's own folder once it is current.
        for folder in (self.root / VERSIONS / self.version, self.root):
            content = read_if_there(folder / name)
            if content is None:
                continue
            if checksum(content) == self.checksums[name]:
                return content
            fault = (
                f"is truncated to {len(content):,} of {size:,} bytes"
                if len(content) < size
                else "was altered"
            )
        return f"{name} {fault}"

    def chunk(self, path: str, place: tuple[int, ...]) -> np.ndarray:
        """One chunk, without the padding that it has at the array's edge."""
        metadata = json.loads(self.read(f"{path}/{METADATA}"))
        return self._decode(path, metadata, place)

    def array(self, path: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Read a slice of a one-dimensional array."""
        metadata = json.loads(self.read(f"{path}/{METADATA}"))
        (size,), stop = _chunk_shape(metadata), metadata["shape"][0] if stop is None else stop
        chunks = [
            self._decode(path, metadata, (number,)) for number in range(start // size, -(-stop // size))
        ]
        if len(chunks) != 1:
            chunks = [np.concatenate(chunks) if chunks else np.empty(0, metadata["data_type"])]
        return chunks[0][start % size :][: stop - start]

    def texts(self, path: str, start: int = 0, stop: int | None = None) -> pa.Array:
        return pa.array(self.array(path, start, stop), pa.string())

    def _decode(self, path: str, metadata: dict[str, Any], place: tuple[int, ...]) -> np.ndarray:
        content, shape = self.read(_chunk_name(path, place)), _chunk_shape(metadata)
        if metadata["data_type"] == "string":
            values = VLenUTF8().decode(_BLOSC.decode(content))
        else:
            values = _BLOSC.decode(content, np.empty(shape, metadata["data_type"]))
        edges = zip(metadata["shape"], place, shape, strict=True)
        return values[tuple(slice(length - number * size) for length, number, size in edges)]


def save_chunk(
    folder: Location,
    path: str,
    values: np.ndarray,
    dimensions: tuple[str, ...],
    shape: tuple[int, ...],
    chunks: tuple[int, ...],
    place: tuple[int, ...],
) -> Checksums:
    """Write one chunk of an array and, with the first, its metadata."""
    is_text, contents = values.dtype.kind == "O", {}
    if not any(place):
        grid = {"name": "regular", "configuration": {"chunk_shape": chunks}}
        metadata = _metadata("str" if is_text else values.dtype.name, dimensions) | {
            "shape": shape,
            "chunk_grid": grid,
        }
        contents[f"{path}/{METADATA}"] = json.dumps(metadata).encode()
    if values.size:
        whole = np.ascontiguousarray(values)
        if values.shape != chunks:
            whole = np.full(chunks, "" if is_text else 0, values.dtype)
            whole[tuple(map(slice, values.shape))] = values
        contents[_chunk_name(path, place)] = _BLOSC.encode(VLenUTF8().encode(whole) if is_text else whole)
    return _save(folder, contents)


def save_array(
    folder: Location, path: str, values: np.ndarray | pa.Array, dimension: str, chunk: int | None = None
) -> Checksums:
    """Write a one-dimensional array in chunks of at most `chunk` values. Null text is saved as empty."""
    length = len(values)
    size = max(min(length, chunk or length), 1)
    checksums: Checksums = {}
    for start in range(0, max(length, 1), size):
        part = values[start : start + size]
        part = part if isinstance(part, np.ndarray) else part.fill_null("").to_numpy(zero_copy_only=False)
        checksums |= save_chunk(folder, path, part, (dimension,), (length,), (size,), (start // size,))
    return checksums


def save_groups(folder: Location, paths: Iterable[str]) -> Checksums:
    return _save(folder, {f"{path}/{METADATA}": _group_metadata() for path in paths})


def save_root(folder: Location, members: Iterable[str] | None) -> Checksums:
    """Write the root group. With the `members`' metadata consolidated, xarray opens it without a warning."""
    held: dict[str, Any] = {name: Buffer.from_bytes((folder / name).read()) for name in members or ()}
    zarr.create_group(MemoryStore(held), attributes={"format": "pvdask-store"})
    if members is not None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
            zarr.consolidate_metadata(MemoryStore(held))
    return _save(folder, {METADATA: held[METADATA].to_bytes()})


@cache
def _metadata(data_type: str, dimensions: tuple[str, ...]) -> dict[str, Any]:
    held: dict[str, Any] = {}
    zarr.create_array(
        MemoryStore(held),
        shape=(1,) * len(dimensions),
        dtype=data_type,
        fill_value=np.nan if data_type.startswith("float") else None,
        compressors=BloscCodec(cname="lz4", clevel=1, shuffle="shuffle"),
        dimension_names=dimensions,
        zarr_format=3,
    )
    return json.loads(held[METADATA].to_bytes())


@cache
def _group_metadata() -> bytes:
    held: dict[str, Any] = {}
    zarr.create_group(MemoryStore(held), zarr_format=3)
    return held[METADATA].to_bytes()


def _chunk_shape(metadata: dict[str, Any]) -> list[int]:
    return metadata["chunk_grid"]["configuration"]["chunk_shape"]


def _chunk_name(path: str, place: tuple[int, ...]) -> str:
    return "/".join([path, "c", *map(str, place)])


def _save(folder: Location, contents: dict[str, bytes]) -> Checksums:
    for name, content in contents.items():
        (folder / name).write(content)
    return {name: checksum(content) for name, content in contents.items()}
