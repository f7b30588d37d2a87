"""Which of a table's columns feed which of a model's inputs, for files and `Engine` alike."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from mpiinfer.model.fields import value_names
from mpiinfer.support.formatting import exported_name, some_of

_NO_NAME = re.compile(r"(column)?[0-9]+")  # as pandas, and our CSV reader, number columns


class NoMatch(Exception):
    """The names settle neither an order nor that they mean nothing. The text lacks a remedy."""


class ColumnFinder:
    """Finds a name as it is written, or else in any letter case, or else as exporters spell it."""

    _SPELLINGS: tuple[Callable[[str], str], ...] = (
        str,
        lambda name: name.strip().casefold(),
        exported_name,
    )

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns
        self._places = [defaultdict[str, list[int]](list) for _ in self._SPELLINGS]
        for spell, places in zip(self._SPELLINGS, self._places, strict=True):
            for place, name in enumerate(columns):
                places[spell(name)].append(place)

    def find(self, name: str) -> int | None:
        for spell, places in zip(self._SPELLINGS, self._places, strict=True):
            if found := places.get(spell(name)):
                if len(found) > 1:
                    raise NoMatch(f"{len(found)} columns are named like the model's {name[:60]!r}")
                return found[0]
        return None


def match_columns(
    sizes: Mapping[str, int],
    feature_names: Sequence[str],
    columns: Sequence[str],
    is_list: Callable[[int], bool],
) -> list[list[int]] | None:
    """For each input, the places of its columns. None if the columns go by position.

    `sizes` has 0 for an input of any width. `is_list` says if a column has several values a row.
    """
    finder = ColumnFinder(columns)
    wanted: list[str] = []
    found: list[list[int | None]] = []
    is_named = bool(feature_names) and not all(map(_NO_NAME.fullmatch, columns))
    lone_names = feature_names if len(sizes) == 1 else ()
    for name, size in sizes.items():
        whole = finder.find(name)
        if whole is not None and (is_list(whole) or (size == 1 and not lone_names)):
            names = [name]
        elif not size:
            return None
        else:
            names = list(lone_names) or _numbered(name, size, finder)
            is_named |= whole is not None and len(sizes) > 1
        wanted += names
        found.append(list(map(finder.find, names)))
    places = [place for each in found for place in each]
    present = [place for place in places if place is not None]
    if places and len(set(present)) == len(places):
        return [[place for place in each if place is not None] for each in found]
    if len(present) == len(places) > 0:
        raise NoMatch("one column is named like two of the model's inputs")
    # A lone input's name says little: x_1 and x_2 may stand beside y_1 and y_2.
    if is_named or (present and (len(sizes) > 1 or present != sorted(present))):
        raise NoMatch(
            f"no column is named {wanted[places.index(None)][:60]!r}, and the model takes "
            f"{some_of(wanted, 8)} by name"
        )
    return None


def _numbered(name: str, size: int, finder: ColumnFinder) -> list[str]:
    """x_0, x_1 and so on, unless the table counts from 1."""
    names = value_names(name, size + 1)
    counts_from_one = finder.find(names[0]) is None and finder.find(names[-1]) is not None
    return names[1:] if counts_from_one and size > 1 else value_names(name, size)
