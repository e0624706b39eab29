"""A workbook's sheet as comma-separated text, so that it is read by the same rules as any other table."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from datetime import timedelta
from functools import lru_cache
from typing import IO, Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from pvdask.data.names import match_names
from pvdask.exceptions import InputError, name_some
from pvdask.io.store.options import ReadOptions

MOST_SHEET_CELLS = 50_000_000  # up to the last row and column that are in use
_ROWS_AT_ONCE = 1_000
_FILLED_CELL = re.compile(rb' r="([A-Z]{1,3})(\d{1,9})"[^>/]*>')


def check_extent(archive: zipfile.ZipFile, name: str) -> None:
    """A sheet is loaded as a full grid, so one stray cell in its far corner would take all memory."""
    for part in archive.namelist():
        if not re.fullmatch(r"xl/worksheets/[^/]+\.xml", part):
            continue
        last_row, letters = 0, {b"A"}
        with archive.open(part) as sheet:
            while chunk := sheet.read(2**20):
                if cells := _FILLED_CELL.findall(chunk):
                    letters.update(column for column, _ in cells)
                    last_row = max(last_row, int(cells[-1][1]))
        last_column = max(letters, key=lambda column: (len(column), column))
        width = sum((letter - 64) * 26**power for power, letter in enumerate(reversed(last_column)))
        if last_row * width > MOST_SHEET_CELLS:
            raise InputError(
                f"{name} has a sheet that reaches to {last_column.decode()}{last_row}, past the limit of "
                f"{MOST_SHEET_CELLS:,} cells. Clear any stray cells, or save it as CSV."
            )


def sheet_text(stream: IO[bytes], name: str, options: ReadOptions) -> Iterator[bytes]:
    """A line for each row, from the sheet's first, so that line numbers are row numbers."""
    try:
        rows = _choose_sheet(CalamineWorkbook.from_filelike(stream), name, options).to_python(
            skip_empty_area=False
        )
    except CalamineError as error:
        raise InputError(
            f"{name} cannot be read as a workbook ({error}). Save it again, or as CSV."
        ) from error
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        text = io.StringIO()
        csv.writer(text).writerows(list(map(_spell, row)) for row in rows[start : start + _ROWS_AT_ONCE])
        yield text.getvalue().encode()


def _choose_sheet(workbook: CalamineWorkbook, name: str, options: ReadOptions) -> Any:
    names = workbook.sheet_names
    if options.sheet is not None:
        if not (found := match_names([options.sheet], names)):
            raise InputError(
                f"{name} has no sheet {options.sheet!r}. Give --sheet one of {name_some(names)}."
            )
        return workbook.get_sheet_by_index(found[options.sheet])
    shown = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    filled = [sheet for sheet in map(workbook.get_sheet_by_name, shown) if sheet.height]
    # Cover pages and notes are a single row or column.
    tables = [sheet for sheet in filled if min(sheet.height, sheet.width) > 1] or filled
    if not tables:
        raise InputError(f"{name} has no sheet with data. Check that it was saved.")
    if len(tables) > 1:
        sheets = name_some(sheet.name for sheet in tables)
        raise InputError(f"{name} has data in the sheets {sheets}. Choose one with --sheet.")
    return tables[0]


@lru_cache(2**16, typed=True)
def _spell(cell: Any) -> str:
    if type(cell) is float:
        if cell.is_integer() and abs(cell) < 1e18:
            return str(int(cell))
        # With three decimals, the point could pass for a mark of thousands beside text such as "2,5".
        text = repr(cell)
        return f"{text}0" if text[-4:-3] == "." and "e" not in text else text
    if isinstance(cell, timedelta):
        return f"{cell.days} days +{cell - timedelta(cell.days)}"
    return " ".join(str(cell).splitlines())
