"""Which of a table's columns go to the model, and which are carried past it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from mpiinfer.data.shard import Wanted, some_of
from mpiinfer.errors import InputError

_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__")
_TRUTH_NAMES = ("label", "guess", "truth", "class", "target", "y")


@dataclass(frozen=True)
class Selection:
    names: tuple[str, ...]  # of all the file's columns; the rest are places among these
    features: tuple[int, ...]
    kept: tuple[int, ...]
    truth: tuple[int, ...]  # none or one

    @property
    def carried(self) -> tuple[int, ...]:
        return self.kept + self.truth

    def named(self, places: Sequence[int]) -> list[str]:
        return [self.names[place] for place in places]


def select(path: Path, names: Sequence[str], spare: Collection[int], wanted: Wanted) -> Selection:
    """`spare` columns, such as an index, are features only if they are asked for."""
    finder = _Finder(path, names)
    usual = [
        place
        for place, name in enumerate(names)
        if place not in spare and not _INDEX_NAME.fullmatch(name)
    ]
    truth = finder.find("--truth", [wanted.truth] if wanted.truth else [])[:1]
    if not wanted.width:
        return Selection(tuple(names), (), (), truth or (_likely_truth(path, names, usual),))
    kept = tuple(dict.fromkeys(finder.find("--keep", wanted.table.keep)))
    has_input_names = set(map(_plain, wanted.input_names)) <= set(map(_plain, names))
    features = finder.find(
        "--columns", wanted.table.columns or wanted.input_names * has_input_names
    )
    if len(set(features)) < len(features):
        twice = next(names[place] for place in features if features.count(place) > 1)
        raise InputError(f"{path}: --columns picks {twice!r} twice; name each feature once")
    if not features:
        features = tuple(place for place in usual if place not in kept + truth)
        _require_order(path, [names[place] for place in features], wanted.input_names)
    return Selection(tuple(names), features, kept, truth)


def wrong_width(path: Path, selection: Selection, found: int, wanted: Wanted) -> InputError:
    names = some_of(selection.named(selection.features))
    remedy = "check that the file was made for this model"
    if wanted.table.columns:
        remedy = "correct --columns"
    elif found > wanted.width:
        remedy = "name the features with --columns, or the other columns with --keep"
    elif len(selection.features) < len(selection.names):
        others = [name for at, name in enumerate(selection.names) if at not in selection.features]
        remedy = f"to use an index or a kept column ({some_of(others)}) too, give --columns"
    return InputError(
        f"{path}: has {found:,} features a row{f' ({names})' * bool(names)}, "
        f"but the model takes {wanted.width:,}; {remedy}"
    )


def _require_order(path: Path, features: list[str], inputs: Sequence[str]) -> None:
    known = set(map(_plain, inputs))
    for feature, name in zip(features, inputs, strict=False):
        if _plain(feature) in known and _plain(feature) != _plain(name):
            raise InputError(
                f"{path}: column {feature!r} would go to the model's input {name!r}; "
                f"name the columns for {some_of(list(inputs), 8)} with --columns"
            )


def _likely_truth(path: Path, names: Sequence[str], usual: list[int]) -> int:
    likely = usual if len(usual) == 1 else [p for p in usual if _plain(names[p]) in _TRUTH_NAMES]
    if len(likely) != 1:
        raise InputError(
            f"{path}: has the columns {some_of(list(names), 6)}; "
            f"name the one with the true labels, as in --truth {path}:{names[-1]}"
        )
    return likely[0]


class _Finder:
    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self._path, self._names = path, names
        self._by_plain_name: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            self._by_plain_name.setdefault(_plain(name), []).append(place)

    def find(self, option: str, words: Sequence[str]) -> tuple[int, ...]:
        return tuple(place for word in words for place in self._matches(option, word))

    def _matches(self, option: str, word: str) -> list[int]:
        near = self._by_plain_name.get(_plain(word), [])
        places = [place for place in near if self._names[place] == word] or near
        if len(places) > 1:
            raise InputError(
                f"{self._path}: {len(places)} columns are named {word!r}, which {option} asks "
                "for; rename all but one"
            )
        if not places and "*" in word:
            pattern = _plain(word).replace("[", "[[]")
            places = [p for p, name in enumerate(self._names) if fnmatchcase(_plain(name), pattern)]
        if not places:
            problem = "is no file, and no column" if option == "--truth" else "is no column"
            raise InputError(
                f"{self._path}: {word[:200]!r}, which {option} names, {problem} here; "
                f"choose among {some_of(list(self._names), 8)}"
            )
        return places


def _plain(name: str) -> str:
    return name.strip().casefold()
