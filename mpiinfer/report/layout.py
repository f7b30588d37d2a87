"""Labelled lines and tables at 80 columns, the same in a terminal and in a batch log."""

import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from mpiinfer.support.formatting import counted, printable

WIDTH = 80
_LABEL_WIDTH = 11
_GAP = "  "
_MAX_GROUPS = 6

Remark = tuple[str, str]  # a label, and its text
_Member = TypeVar("_Member")
_Key = TypeVar("_Key")


class _Wrapper(textwrap.TextWrapper):
    wordsep_simple_re = re.compile(r"( +|(?<=/))")  # a long path breaks after a slash


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    is_text: bool = False

    def lines(self) -> list[str]:
        texts = [printable(text) for text in (self.title, *self.cells)]
        width = max(map(len, texts))
        return [text.ljust(width) if self.is_text else text.rjust(width) for text in texts]


def labelled(label: str, text: str) -> list[str]:
    """The lines of a label with its text wrapped beside it. An empty text gives none."""
    return _Wrapper(
        WIDTH,
        initial_indent=label.ljust(_LABEL_WIDTH),
        subsequent_indent=" " * _LABEL_WIDTH,
        break_on_hyphens=False,
    ).wrap(printable(text))


def labelled_all(remarks: Iterable[Remark]) -> list[str]:
    return [line for label, text in remarks for line in labelled(label, text)]


def grouped(
    label: str, texts: dict[_Member, str], who: Callable[[list[_Member]], str], noun: str
) -> list[Remark]:
    """Give each distinct text once, and say whom it is about unless it holds for all."""
    groups = group_by(texts, texts.__getitem__)
    told = [text for text in groups if text]
    items = [f"{who(groups[t])}: {t}" if len(groups) > 1 else t for t in told[:_MAX_GROUPS]]
    if rest := sum(len(groups[text]) for text in told[_MAX_GROUPS:]):
        items.append(f"and {counted(rest, f'more {noun}')}; the JSON has them all")
    return [("" if index else label, item) for index, item in enumerate(items)]


def group_by(
    members: Iterable[_Member], key: Callable[[_Member], _Key]
) -> dict[_Key, list[_Member]]:
    groups: dict[_Key, list[_Member]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups


def table(key: Column, columns: Iterable[Column]) -> list[str]:
    """Columns that do not fit go on in another table below, which repeats `key`."""
    finished: list[str] = []
    lines = key.lines()
    for column in columns:
        cells = column.lines()
        if len(lines[0] + _GAP + cells[0]) > WIDTH:
            finished += [*lines, ""]
            lines = key.lines()
        lines = [line + _GAP + cell for line, cell in zip(lines, cells, strict=True)]
    return [line.rstrip() for line in finished + lines]
