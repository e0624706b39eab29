"""How a source is read, which its store records. The defaults work everything out from the files."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class ReadOptions:
    format: Literal["auto", "netflix", "ratings", "table"] = "auto"
    missing: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    id_column: str | None = None
    categorical: tuple[str, ...] = ()
    # Columns in which any word is an error.
    numeric: tuple[str, ...] = ()
    # Read just these columns and the id. Those that the source lacks are left out.
    only: tuple[str, ...] | None = None
    duplicates: Literal["error", "last", "mean"] = "error"
    # Names that the caller will ask for: a hint for finding the header and telling tables from ratings.
    expect: tuple[str, ...] = ()
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    dates: Literal["day-first", "month-first"] | None = None
    # The header's line, from 1. With 0 there is no header.
    header: int | None = None
    encoding: str | None = None
    sheet: str | None = None
    # Call a table's columns 0, 1, 2 and so on, whatever its header says.
    by_position: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values."""
        return {
            key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()
        }

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> "ReadOptions":
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in plain.items()
        }
        return cls(**values)

    @property
    def named_columns(self) -> tuple[str, ...]:
        """Every name by which the user or the caller refers to a column."""
        identifier = () if self.id_column is None else (self.id_column,)
        return (*self.expect, *identifier, *self.drop, *self.categorical, *self.numeric, *(self.only or ()))
