"""A file or folder, on a disk or in an object store, behind one small interface."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from pvdask.core.errors import InputError, RunError, import_extra


@dataclass(frozen=True)
class FileInfo:
    name: str  # relative to the folder that was listed, with forward slashes
    size: int
    stamp: str  # changes whenever the content does


@dataclass(frozen=True)
class Location:
    """An absolute path or an s3:// address. It holds no credentials, so it can travel in tasks and logs.

    Reading what is not there raises FileNotFoundError. A write is all or nothing.
    """

    url: str

    @classmethod
    def of(cls, address: "str | os.PathLike[str] | Location") -> "Location":
        text = str(address) if isinstance(address, Location) else os.fspath(address)
        if text.startswith("s3://"):
            return cls(text.rstrip("/"))
        if "://" in text:
            scheme = text.partition("://")[0]
            raise InputError(f"{scheme}:// addresses are not supported. Give a path or an s3:// address.")
        return cls(str(Path(text).expanduser().resolve()))

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url}/{name}")

    @property
    def is_local(self) -> bool:
        return not self.url.startswith("s3://")

    @property
    def path(self) -> Path:
        return Path(self.url)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(str(self.path.parent) if self.is_local else self.url.rpartition("/")[0])

    def info(self) -> FileInfo | None:
        """None unless this is a file."""
        if self.is_local:
            return _local_info(self.path, self.name) if self.path.is_file() else None
        try:
            return _remote_info(self._bucket.head(self._key), self.name) if self._key else None
        except FileNotFoundError:
            return None

    def files(self) -> list[FileInfo]:
        """Every file below this folder, by name."""
        if self.is_local:
            paths = (path for path in self.path.rglob("*") if path.is_file())
            found = [_local_info(path, path.relative_to(self.path).as_posix()) for path in paths]
        else:
            listed = self._bucket.list(self._key).collect()
            found = [_remote_info(meta, meta["path"][len(self._key) :].lstrip("/")) for meta in listed]
        return sorted(found, key=lambda info: info.name)

    def exists(self) -> bool:
        return self.path.exists() if self.is_local else bool(self.info() or self.files())

    def open(self) -> IO[bytes]:
        """A seekable stream to read from."""
        if self.is_local:
            return self.path.open("rb")
        import pyarrow

        return pyarrow.PythonFile(import_extra("obstore", "s3").open_reader(self._bucket, self._key), "r")

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        if self.is_local:
            with self.open() as file:
                file.seek(start)
                return file.read(-1 if stop is None else stop - start)
        if stop is not None:
            return bytes(self._bucket.get_range(self._key, start=start, end=stop))
        return bytes(self._bucket.get(self._key).bytes())[start:]

    def write(self, content: bytes) -> None:
        with self.writing():
            if not self.is_local:
                self._bucket.put(self._key, content)
                return
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial = self.path.with_name(f".{self.name}.{uuid.uuid4().hex}.partial")
            try:
                partial.write_bytes(content)
                partial.replace(self.path)
            finally:
                partial.unlink(missing_ok=True)

    def remove(self) -> None:
        """Remove this file or folder, if it is there."""
        with self.writing():
            if not self.is_local:
                below = [f"{self._key}/{info.name}".lstrip("/") for info in self.files()]
                self._bucket.delete([*below, *([self._key] if self.info() else [])])
            elif self.path.is_dir():
                shutil.rmtree(self.path)
            else:
                self.path.unlink(missing_ok=True)

    def zarr_store(self, *, read_only: bool) -> Any:
        from zarr.storage import LocalStore, ObjectStore

        if self.is_local:
            return LocalStore(self.path, read_only=read_only)
        return ObjectStore(_connect(self.url), read_only=read_only)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a failure to write here into one clear error."""
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write to {self}: {error.strerror or error}. "
                "Free some space or choose a writable place, then repeat the command."
            ) from error

    @property
    def _key(self) -> str:
        return self.url.removeprefix("s3://").partition("/")[2]

    @property
    def _bucket(self) -> Any:
        return _connect("s3://" + self.url.removeprefix("s3://").partition("/")[0])


@cache
def _connect(url: str) -> Any:
    return import_extra("obstore.store", "s3").S3Store.from_url(url)


def _local_info(path: Path, name: str) -> FileInfo:
    status = path.stat()
    return FileInfo(name, status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")


def _remote_info(meta: Any, name: str) -> FileInfo:
    return FileInfo(name, meta["size"], meta["e_tag"])
