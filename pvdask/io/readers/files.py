"""A file of a source, whether it lies as the user left it or was unpacked."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from pvdask.exceptions import InputError
from pvdask.io.location import Location

_CHUNK = 2**22


@dataclass(frozen=True)
class File:
    name: str  # for messages
    extents: tuple[tuple[Location, int, int], ...]  # (where, start, stop) of each stretch of its bytes
    stamp: str = ""
    # Text that pvdask wrote for a workbook's sheet, with commas between the cells.
    is_sheet: bool = False

    @property
    def size(self) -> int:
        return sum(stop - start for _, start, stop in self.extents)

    @property
    def short_name(self) -> str:
        """In lower case, without its folders or the ending of its compression."""
        name = self.name.rpartition("/")[2].lower()
        return name.rpartition(".")[0] if name.endswith((".gz", ".bz2", ".xz", ".zst")) else name

    def read(self, start: int, stop: int) -> bytes:
        parts = []
        for location, first, last in self.extents:
            low, high = first + max(start, 0), min(first + stop, last)
            if low < high:
                parts.append(_read_exactly(location, low, high))
            start, stop = start - (last - first), stop - (last - first)
        return b"".join(parts)

    def chunks(self, stop: int | None = None) -> Iterator[bytes]:
        stop = self.size if stop is None else stop
        return (self.read(start, min(start + _CHUNK, stop)) for start in range(0, stop, _CHUNK))

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Stream(self), 2**20)


def list_files(source: Location) -> list[File]:
    if file := file_at(source):
        return [file]
    found = [_whole(source / info.name, info.size, info.stamp) for info in source.files()]
    if not found and not source.exists():
        raise InputError(f"{source} does not exist. Check the path.")
    if not found and source.is_local and not source.path.is_dir():
        raise InputError(
            f"{source} is a pipe or a device, which cannot be read twice. Save the data to a file."
        )
    return found


def file_at(location: Location) -> File | None:
    info = location.info()
    return _whole(location, info.size, info.stamp) if info else None


def _whole(location: Location, size: int, stamp: str) -> File:
    return File(str(location), ((location, 0, size),), stamp)


def _read_exactly(location: Location, start: int, stop: int) -> bytes:
    try:
        content = location.read(start, stop)
    except OSError as error:
        raise InputError(
            f"Cannot read {location}: {error.strerror or error}. Check that it is there and may be read, "
            "by the workers too."
        ) from error
    if len(content) < stop - start:
        raise InputError(f"{location} changed while it was being read. Repeat the command.")
    return content


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (
            offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}[whence]
        )
        if position < 0:
            raise OSError("the file is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(self._position, self._position + len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
