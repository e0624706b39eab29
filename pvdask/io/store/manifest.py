"""The manifest: the one file that says which version of a store is current and what it must hold."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from pvdask.exceptions import InputError
from pvdask.io.location import Location
from pvdask.io.store.files import METADATA, VERSIONS, Checksums, read_if_there

MANIFEST = "pvdask-manifest.json"
FORMAT_VERSION = 3


class NewerFormatError(InputError):
    pass


@dataclass(frozen=True)
class Manifest:
    version: str
    layout: str
    n_rows: int
    n_columns: int
    n_entries: int
    rows_per_block: int
    value_type: str
    ratings: bool
    has_dates: bool
    categories: dict[str, list[str]]  # by the column's position, in the order of their codes
    attributes: list[str]
    fingerprint: str
    options: dict[str, Any]
    sources: list[str]  # digests of what was ingested, the snapshot first and then each batch
    fields: list[str]  # of ratings: the names of the columns in the file that they came from
    files: Checksums
    layers: dict[str, dict[str, Any]] = field(default_factory=dict)
    # What an append needs to know of each block in order to keep it. Format 1 has none.
    blocks: list[dict[str, Any]] = field(default_factory=list)
    # Of a table: "dates" or "times", by the position of each column that holds them. Format 1 has None.
    kinds: dict[str, str] | None = None
    # The rest came with format 3. See `forgotten.record_of`.
    forgotten: list[dict[str, Any]] = field(default_factory=list)
    # `Columns.conventions`. Earlier formats have None.
    conventions: dict[str, dict[str, Any]] | None = None
    item_attributes: list[str] | None = None
    # Of ratings: whether repeated events and further columns were kept from the first source on.
    is_whole: bool | None = None

    @property
    def format_version(self) -> int:
        return FORMAT_VERSION if self.forgotten or self.conventions is not None else 2 if self.blocks else 1

    @property
    def homes(self) -> dict[str, str]:
        """The version that wrote each file."""
        return {name: [*checksum.split(":"), self.version][2] for name, checksum in self.files.items()}

    def to_bytes(self) -> bytes:
        later = ["blocks", "kinds"] * (not self.blocks) + ["forgotten"] * (not self.forgotten)
        later += [
            name for name in ("conventions", "item_attributes", "is_whole") if getattr(self, name) is None
        ]
        content = {name: value for name, value in vars(self).items() if name not in later}
        whole = {"format_version": self.format_version, "checksum": digest(content), **content}
        return json.dumps(whole, indent=1).encode()

    @classmethod
    def from_bytes(cls, text: bytes, root: Location) -> "Manifest":
        damaged = InputError(f"The store {root} is damaged: {MANIFEST} was altered. Ingest its source again.")
        try:
            content = json.loads(text)
            found = int(content.pop("format_version"))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged from error
        if found > FORMAT_VERSION:
            raise NewerFormatError(
                f"The store {root} has format version {found}, which is newer than this pvdask knows "
                f"({FORMAT_VERSION}). Upgrade pvdask, or ingest the source into another store."
            )
        if content.pop("checksum", None) != digest(content):
            raise damaged
        manifest = cls(**content)
        # Files are read and removed by these names, so none may lead out of the store.
        paths = [manifest.version, *manifest.files, *set(manifest.homes.values())]
        if any(part in ("", ".", "..") or "\\" in part for path in paths for part in path.split("/")):
            raise damaged
        return manifest

    @classmethod
    def read(cls, root: Location) -> "Manifest":
        text = read_if_there(root / MANIFEST)
        if text is not None:
            return cls.from_bytes(text, root)
        if is_store(root):
            raise InputError(
                f"The store {root} is incomplete: it has no {MANIFEST}, so its ingest did not finish. "
                "Ingest its source again."
            )
        found = "is not a pvdask store" if root.exists() else "does not exist"
        raise InputError(f"{root} {found}. Make a store with: pvdask ingest SOURCE STORE")


def digest(plain: Any) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def is_store(location: Location) -> bool:
    """Whether pvdask wrote this folder. The store in it may still be incomplete or damaged."""
    if (location / MANIFEST).info() or (location / VERSIONS).exists():
        return True
    return b'"pvdask-store"' in (read_if_there(location / METADATA) or b"")
