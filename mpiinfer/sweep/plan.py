"""A plan's rows of `label,command`, as people and spreadsheets save them."""

import csv
import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

from mpiinfer.errors import InputError
from mpiinfer.support.console import Say
from mpiinfer.support.formatting import number_ranges
from mpiinfer.support.textfiles import PADDING, read_lines

MAX_ROWS, MAX_LABEL_LENGTH = 10_000, 200
_MAX_MIB = 4
_HEADER = (
    {"label", "labels", "name", "experiment", "run"},
    {"command", "commands", "command line", "cmd"},
)
# Where a job's own words hold a comma: --keep a,b or 100,000.
_CUT_WORD = re.compile(r".*(--(gpus|keep|columns|layers)[ =]\S+\n\S|\d\n\d)")
_SEPARATORS = {",": "comma", ";": "semicolon", "\t": "tab"}
# A spreadsheet puts quotes around a remark that holds the separator.
_REMARK = re.compile(r'[\s,;]*(#|"#[^"]*"[\s,;]*$)')
_FORM = "a row is label,command"


class Experiment(NamedTuple):
    line: int
    label: str
    words: list[str]


class _Layout(NamedTuple):
    separator: str
    label: int = 0
    command: int = 1
    named: frozenset[int] = frozenset({0, 1})  # the columns that may hold anything
    width: int = 2


def read_plan(path: Path, say: Say) -> list[Experiment]:
    lines = [each for each in read_lines(path, _MAX_MIB, trim=" ") if each[1].strip(PADDING)]
    remarks = {number: line for number, line in lines if _REMARK.match(line)}
    lines = [each for each in lines if each[0] not in remarks]
    layout, lines = _layout_and_rows(path, lines)
    if len(lines) > MAX_ROWS:
        raise InputError(f"{path}: more rows than the limit of {MAX_ROWS:,}; split the plan")
    found: dict[str, Experiment] = {}
    for number, line in lines:
        try:
            experiment = _experiment(number, line, layout)
            # Some file systems would not keep the files of A and a apart.
            first = found.setdefault(experiment.label.casefold(), experiment)
            if first is not experiment:
                raise InputError(f"line {first.line} has that label too; give each row its own")
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not found:
        raise InputError(f"{path}: it holds no experiment; {_FORM}")
    if rows := [number for number, line in remarks.items() if _could_run(line, layout)]:
        say(f"{path}: skipping the rows that begin with # (line {number_ranges(rows)})")
    return list(found.values())


def _layout_and_rows(
    path: Path, lines: list[tuple[int, str]]
) -> tuple[_Layout, list[tuple[int, str]]]:
    for index, (header_line, header) in enumerate(lines):
        if layout := _header(header):
            for number, title in lines[:index]:
                if _could_run(title, layout):
                    raise InputError(
                        f"{path}, line {number}: a command above the header on line "
                        f"{header_line}; move the header to the top, or put # before this line"
                    )
            return layout, [each for each in lines[index:] if _header(each[1]) != layout]
    unquoted = re.sub('^"[^"]*"', "", lines[0][1]) if lines else ""
    return _Layout(next((mark for mark in unquoted if mark in _SEPARATORS), ",")), lines


def _header(line: str) -> _Layout | None:
    for separator in _SEPARATORS:
        names = [cell.strip().strip('"').strip().casefold() for cell in line.split(separator)]
        label, command = ([i for i, name in enumerate(names) if name in each] for each in _HEADER)
        if len(label) == len(command) == 1:
            named = frozenset(index for index, name in enumerate(names) if name)
            return _Layout(separator, label[0], command[0], named, len(names))
    return None


def _could_run(line: str, layout: _Layout) -> bool:
    words = "".join(line.split(layout.separator)[layout.command :][:1]).strip(PADDING).split()
    return "mpiinfer" in words or bool(words and shutil.which(words[0]))


def _experiment(number: int, line: str, layout: _Layout) -> Experiment:
    if "\0" in line:
        raise InputError("it holds a NUL character; save the plan as UTF-8 text")
    try:
        (row,) = csv.reader([line], delimiter=layout.separator, skipinitialspace=True, strict=True)
    except csv.Error as error:
        raise InputError(
            f"its cells cannot be read ({error}); keep a row on one line, put double quotes "
            "around a whole cell, and use single ones inside it"
        ) from None
    cells = {index: cell.strip() for index, cell in enumerate(row) if cell.strip()}
    mark = _SEPARATORS[layout.separator]
    is_too_wide = len(row) > layout.width and layout.command + 1 in cells
    if is_too_wide or cells.keys() - layout.named:
        raise InputError(f"it has too many cells; put double quotes around one that holds a {mark}")
    pair = row[layout.command : layout.command + 2]
    if layout.separator == "," and ",".join(pair) in line and _CUT_WORD.match("\n".join(pair)):
        raise InputError(
            f"{pair[1][:40]!r} may be the next column or the rest of the command; "
            "put double quotes around the command, or make it the last column"
        )
    if layout.label not in cells:
        raise InputError(f"it has no label; {_FORM}")
    label = cells[layout.label]
    if layout.command not in cells:
        raise InputError(
            f"{label[:40]!r} has no command; write one after a {mark}, or put # before a remark"
        )
    if len(label) > MAX_LABEL_LENGTH:
        raise InputError(
            f"its label is past the limit of {MAX_LABEL_LENGTH} characters; shorten it"
        )
    try:
        return Experiment(number, label, shlex.split(cells[layout.command]))
    except ValueError as error:
        raise InputError(f"its command cannot be split ({str(error).lower()}); mend it") from None
