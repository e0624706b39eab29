"""The format of a catalog file, and its checks. A catalog is plain data: loading one runs no code."""

from pathlib import Path
from typing import Annotated, Any, Self, get_type_hints

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from pvdask.exceptions import InputError, name_some
from pvdask.io.location import Location
from pvdask.io.store.options import ReadOptions

_FORMAT_VERSION = 1

# Sets and files become paths, so a name can hold no separator and cannot start with a dot.
_Name = Annotated[str, Field(pattern=r"^\w[\w.+-]*$", max_length=200)]
_Text = Annotated[str, Field(min_length=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class File(_Strict):
    name: _Name
    checksum: Annotated[str, Field(pattern=r"^(sha256:[0-9a-fA-F]{64}|md5:[0-9a-fA-F]{32})$")]
    url: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None


class Entry(_Strict):
    description: _Text
    terms: _Text
    credit: _Text
    files: Annotated[list[File], Field(min_length=1)]
    supply: _Text | None = None
    reading: dict[str, Any] = {}

    @field_validator("reading")
    @classmethod
    def _read_options(cls, reading: dict[str, Any]) -> dict[str, Any]:
        known = get_type_hints(ReadOptions)
        if unknown := reading.keys() - known.keys():
            raise ValueError(f"{name_some(sorted(unknown))} is not among {', '.join(known)}")
        config = ConfigDict(coerce_numbers_to_str=True)
        checked = {}
        for name, value in reading.items():
            try:
                checked[name] = TypeAdapter(known[name], config=config).validate_python(value)
            except ValidationError as error:
                raise ValueError(f"{name}: {error.errors()[0]['msg'].replace('tuple', 'list')}") from error
        return checked

    @model_validator(mode="after")
    def _obtainable(self) -> Self:
        if len({file.name for file in self.files}) < len(self.files):
            raise ValueError("two files have the same name")
        if self.supply is None and any(file.url is None for file in self.files):
            raise ValueError("a file has no url, so the set needs `supply`, which says how to get it")
        return self


class _Catalog(_Strict):
    format_version: int
    sets: dict[_Name, Entry]


def built_in_catalog() -> Location:
    package = Path(__file__).parents[1]
    in_wheel = package / "data_catalog.yaml"
    return Location.of(in_wheel if in_wheel.exists() else package.parent / in_wheel.name)


def read_catalog(file: Location) -> dict[str, Entry]:
    if not file.info():
        raise InputError(f"There is no catalog file at {file}. Correct --catalog or PVDASK_CATALOG.")
    try:
        content = yaml.safe_load(file.read())
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"The catalog {file} is not plain YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise InputError(
            f"The catalog {file} must have the keys format_version and sets; see docs/catalog.md."
        )
    version = content.get("format_version")
    if isinstance(version, int) and version > _FORMAT_VERSION:
        raise InputError(
            f"The catalog {file} has format version {version}, but this pvdask knows only "
            f"{_FORMAT_VERSION}. Upgrade pvdask."
        )
    try:
        return _Catalog.model_validate(content).sets
    except ValidationError as error:
        first = error.errors()[0]
        place, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise InputError(
            f"The catalog {file} is wrong at {place!r}: {problem}. See docs/catalog.md."
        ) from error
