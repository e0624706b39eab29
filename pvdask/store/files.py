"""Zarr arrays whose files are checksummed on the way out and checked on the way in.

Zarr reads a lost chunk as its fill value. So zarr works on memory here, and this module moves the bytes.
"""

import warnings
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import zarr
from zarr.codecs import BloscCodec
from zarr.core.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from pvdask.core.errors import InputError
from pvdask.core.location import Location

VERSIONS = "pvdask-versions"
METADATA = "zarr.json"

# A file's name in the store -> "size:crc32".
Checksums = dict[str, str]

_TEXTS_PER_CHUNK = 2**18
_FAULTS_NAMED = 5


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

    def array(self, path: str, region: Any = ...) -> np.ndarray:
        """Part of an array. These files must include every chunk that the region touches."""
        names = [name for name in self.checksums if name.startswith(f"{path}/")]
        held: dict[str, Any] = {
            name.removeprefix(f"{path}/"): Buffer.from_bytes(self.read(name)) for name in names
        }
        return np.asarray(zarr.open_array(MemoryStore(held, read_only=True), mode="r", zarr_format=3)[region])

    def texts(self, path: str) -> pa.Array:
        return pa.array(self.array(path).tolist(), pa.string())


def save_array(
    folder: Location,
    path: str,
    values: np.ndarray,
    dimensions: Sequence[str],
    *,
    chunks: tuple[int, ...] | None = None,
    shape: tuple[int, ...] | None = None,
    corner: tuple[int, ...] | None = None,
) -> Checksums:
    """Write an array or, given its `shape`, the whole chunks of it that start at `corner`."""
    corner = corner or (0,) * values.ndim
    held: dict[str, Any] = {}
    array = zarr.create_array(
        MemoryStore(held),
        shape=shape or values.shape,
        chunks=chunks or (max(1, len(values)),),
        dtype=str if values.dtype.kind == "O" else values.dtype,
        fill_value=np.nan if values.dtype.kind == "f" else None,
        compressors=BloscCodec(cname="lz4", clevel=3, shuffle="shuffle"),
        dimension_names=dimensions,
        config={"write_empty_chunks": True},
    )
    if values.size:
        array[tuple(slice(start, start + size) for start, size in zip(corner, values.shape, strict=True))] = (
            values
        )
    if any(corner):
        del held[METADATA]
    return _save(folder, {f"{path}/{name}": content for name, content in held.items()})


def save_texts(folder: Location, path: str, texts: pa.Array, dimension: str) -> Checksums:
    """A chunk at a time, since Python's strings take ten times the room. Null is saved as empty."""
    size = min(len(texts), _TEXTS_PER_CHUNK)
    checksums: Checksums = {}
    for start in range(0, len(texts), size):
        values = texts.slice(start, size).fill_null("").to_numpy(zero_copy_only=False)
        place: dict[str, Any] = {"chunks": (size,), "shape": (len(texts),), "corner": (start,)}
        checksums |= save_array(folder, path, values, [dimension], **place)
    return checksums


def save_groups(folder: Location, paths: Iterable[str]) -> Checksums:
    held: dict[str, Any] = {}
    zarr.create_group(MemoryStore(held))
    return _save(folder, {f"{path}/{METADATA}": held[METADATA] for path in paths})


def save_root(folder: Location, members: Iterable[str] | None) -> Checksums:
    """The top group. With the members' metadata copied into it, xarray opens it without a warning."""
    held: dict[str, Any] = {name: Buffer.from_bytes((folder / name).read()) for name in members or ()}
    zarr.create_group(MemoryStore(held), attributes={"format": "pvdask-store"})
    if members is not None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
            zarr.consolidate_metadata(MemoryStore(held))
    return _save(folder, {METADATA: held[METADATA]})


def _save(folder: Location, held: dict[str, Any]) -> Checksums:
    checksums = {}
    for name, buffer in held.items():
        content = buffer.to_bytes()
        (folder / name).write(content)
        checksums[name] = checksum(content)
    return checksums
