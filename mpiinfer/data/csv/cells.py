"""The first lines of a CSV file, as cells, and what a cell may be."""

import codecs
import csv
import re
from pathlib import Path
from typing import NamedTuple

from mpiinfer.data.csv.rows import MAX_ROW_BYTES
from mpiinfer.errors import InputError
from mpiinfer.textfiles import MISSING, is_number

TRUE, FALSE = ("True", "TRUE", "true"), ("False", "FALSE", "false")
MAX_TITLE_LINES = 30

_SAMPLE_BYTES, _SAMPLE_LINES = 2**17, 200
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")

csv.field_size_limit(MAX_ROW_BYTES)


class Row(NamedTuple):
    line: int  # its first, counting from 0
    next_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def is_figure(cell: str) -> bool:
    return is_number(cell.replace(",", ".", 1)) and cell not in MISSING


def is_placeholder(cell: str) -> bool:
    """What stands where a value should, and could not be a name."""
    return cell in MISSING or bool(_SPREADSHEET_ERROR.fullmatch(cell))


def first_lines(path: Path) -> tuple[int, list[bytes]]:
    """The length of any BOM, and the whole lines that follow it."""
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
        while len(head.splitlines()) <= _SAMPLE_LINES and len(head) <= MAX_ROW_BYTES:
            if not (more := file.read(len(head))):
                break
            head += more
        is_whole = not file.read(1)
    if b"\0" in head[:_SAMPLE_BYTES]:
        raise InputError(f"{path}: not UTF-8 text (it may be UTF-16); save it as CSV in UTF-8")
    bom = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    lines = head[bom:].splitlines(keepends=True)
    if not is_whole and len(lines) < 2:
        raise InputError(f"{path}, line 1: longer than {MAX_ROW_BYTES >> 20} MiB; is it a table?")
    return bom, lines[: min(_SAMPLE_LINES, len(lines) - (not is_whole))]


def filled_rows(lines: list[str], separator: str) -> list[Row]:
    reader, rows, line = csv.reader(lines, delimiter=separator), [], 0
    try:
        for cells in reader:
            rows.append(Row(line, reader.line_num, [cell.strip() for cell in cells]))
            line = reader.line_num
    except csv.Error:  # a quote that is never closed, which the scan of rows will name
        pass
    return [row for row in rows if row.filled]
