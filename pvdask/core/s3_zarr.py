"""zarr's store for S3, failing with the same messages as any other request."""

from collections.abc import Awaitable, Callable
from typing import Any

from zarr.storage import ObjectStore

from pvdask.core import s3


def _explaining(method: Callable[..., Awaitable[Any]]) -> Any:
    async def explained(self: "S3Store", key: str, *arguments: Any, **options: Any) -> Any:
        with s3.explained(f"{self.url}/{key}"):
            return await method(self, key, *arguments, **options)

    return explained


class S3Store(ObjectStore):
    def __init__(self, url: str, read_only: bool) -> None:
        super().__init__(s3.folder_store(url), read_only=read_only)
        self.url = url

    def __reduce__(self) -> tuple[Any, ...]:
        """Each process connects with its own environment."""
        return S3Store, (self.url, self.read_only)

    def __str__(self) -> str:
        return self.url

    def with_read_only(self, read_only: bool = False) -> "S3Store":
        return S3Store(self.url, read_only)

    get = _explaining(ObjectStore.get)
    exists = _explaining(ObjectStore.exists)
    set = _explaining(ObjectStore.set)
    set_if_not_exists = _explaining(ObjectStore.set_if_not_exists)
    delete = _explaining(ObjectStore.delete)
    delete_dir = _explaining(ObjectStore.delete_dir)
