"""What tables share: which named columns go to the model, and which are kept."""

import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import pyarrow as pa

from mpiinfer.errors import InputError
from mpiinfer.model.fields import Field
from mpiinfer.readers import partitions
from mpiinfer.readers.base import ReadSpec, Selection, Shard, ShareOut
from mpiinfer.rows.matching import NoMatch, match_columns
from mpiinfer.support.formatting import some_of

_INDEX_NAME = re.compile(r"Unnamed: 0(\.\d+)*|__index_level_\d+__")
_NO_NAME = re.compile(rf"{_INDEX_NAME.pattern}|column\d+")
_TRUTH_NAMES = ("label", "guess", "truth", "class", "target", "y")


def select(
    path: Path,
    names: Sequence[str],
    spare: Collection[int],
    spec: ReadSpec,
    lists: Collection[str] = (),
    derived: Sequence[str] = (),
    named_spares: Sequence[int] = (),
) -> Selection:
    """Pick the columns. `spare` ones, such as an index, are features only if asked for.

    `lists` names the columns that hold several values a row. `derived` are spare ones that follow
    the file's own: the fields of structs, and partition keys. `named_spares` are spare ones with
    real names, which a Python model gets too if there is no --columns.
    """
    own, names = len(names), [*names, *derived]
    finder = _Finder(path, names, own)
    usual = [
        place
        for place, name in enumerate(names[:own])
        if place not in spare and not _INDEX_NAME.fullmatch(name)
    ]
    truth = finder.find("--truth", [spec.truth] if spec.truth else [])[:1]
    if not spec.width:
        return Selection(tuple(names), (), (), truth or (_likely_truth(path, names, usual),))
    kept = tuple(dict.fromkeys(finder.find("--keep", spec.keep)))
    features = finder.find("--columns", spec.columns)
    if len(set(features)) < len(features):
        twice = next(names[place] for place in features if features.count(place) > 1)
        raise InputError(f"{path}: --columns picks {twice!r} twice; name each feature once")
    if spec.by_column:
        given = features or (*usual, *named_spares)
        if repeated := [n for n, count in Counter(names[p] for p in given).items() if count > 1]:
            raise InputError(f"{path}: two columns are named {repeated[0]!r}; rename one")
        return Selection(tuple(names), (), given + kept, truth, given=len(given))
    if not features:
        # A derived column gives way to one of the file's own.
        taken = set(map(_plain, names[:own]))
        among = [p for p, name in enumerate(names) if p < own or _plain(name) not in taken]
        try:
            features = _by_name(names, among, spec, lists)
        except NoMatch as error:
            raise InputError(
                f"{path}: {error}; rename the columns, or list them in that order with --columns"
            ) from None
    elif any("*" in word for word in spec.columns):  # a pattern states no order
        with suppress(NoMatch):
            if len(ordered := _by_name(names, features, spec, lists)) == len(features):
                features = ordered
    by_position = tuple(place for place in usual if place not in kept + truth)
    return Selection(tuple(names), features or by_position, kept, truth, not features)


def _by_name(
    names: Sequence[str], among: Sequence[int], spec: ReadSpec, lists: Collection[str]
) -> tuple[int, ...]:
    """Those of the places that feed the model, in its order. None do if it names no column."""
    columns = [names[place] for place in among]
    found = match_columns(
        spec.tensor_sizes, spec.feature_names, columns, lambda at: columns[at] in lists
    )
    return tuple(among[at] for places in found or () for at in places)


def wrong_width(path: Path, selection: Selection, found: int, spec: ReadSpec) -> InputError:
    names = some_of(selection.named(selection.features))
    remedy = "check that the file was made for this model"
    if spec.columns:
        remedy = "correct --columns"
    elif found > spec.width:
        remedy = "name the features with --columns, or the other columns with --keep"
    elif len(selection.features) < len(selection.names):
        others = [name for at, name in enumerate(selection.names) if at not in selection.features]
        remedy = f"to use an index or a kept column ({some_of(others)}) too, give --columns"
    return InputError(
        f"{path}: has {found:,} features a row{f' ({names})' if names else ''}, "
        f"but the model takes {spec.width:,}; {remedy}"
    )


def _likely_truth(path: Path, names: Sequence[str], usual: list[int]) -> int:
    likely = usual if len(usual) == 1 else [p for p in usual if _plain(names[p]) in _TRUTH_NAMES]
    if len(likely) != 1:
        raise InputError(
            f"{path}: has the columns {some_of(names, 6)}; "
            f"name the one with the true labels, as in --truth {path}:{names[-1]}"
        )
    return likely[0]


class _Finder:
    """Finds columns by name. A derived one counts only where none of the file's own matches."""

    def __init__(self, path: Path, names: Sequence[str], own: int) -> None:
        self._path, self._names, self._own = path, names, own
        self._by_plain_name: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            self._by_plain_name.setdefault(_plain(name), []).append(place)

    def find(self, option: str, words: Sequence[str]) -> tuple[int, ...]:
        return tuple(place for word in words for place in self._matches(option, word))

    def _matches(self, option: str, word: str) -> list[int]:
        near = self._by_plain_name.get(_plain(word), [])
        places = [place for place in near if self._names[place] == word] or near
        places = [place for place in places if place < self._own] or places
        if len(places) > 1:
            raise InputError(
                f"{self._path}: {len(places)} columns are named {word!r}, which {option} asks "
                "for; rename all but one"
            )
        if not places and "*" in word:
            pattern = _plain(word).replace("[", "[[]")
            places = [p for p, name in enumerate(self._names) if fnmatchcase(_plain(name), pattern)]
            places = [place for place in places if place < self._own] or places
        if not places:
            problem = "is no file, and no column" if option == "--truth" else "is no column"
            raise InputError(
                f"{self._path}: {word[:200]!r}, which {option} names, {problem} here; "
                f"choose among {some_of(self._names, 8)}"
            )
        return places


def _plain(name: str) -> str:
    return name.strip().casefold()


class TableShard(Shard):
    selection: Selection

    def __init__(self, path: Path, spec: ReadSpec) -> None:
        super().__init__(path, spec)
        self._keys: dict[str, str | None] = {}  # of its partition
        self._feature_keys: dict[str, Any] = {}  # as Arrow arrays of one value

    @abstractmethod
    def type_of(self, name: str) -> Any:
        """The Arrow type of one of the file's columns."""

    def select(
        self,
        names: Sequence[str],
        spare: Collection[int],
        spec: ReadSpec,
        lists: Collection[str] = (),
        struct_fields: Sequence[str] = (),
    ) -> None:
        """Set `selection`, from the file's columns and the keys in its folders' names."""
        if keys := partitions.keys_of(self.path):
            taken = set(map(_plain, [*names, *struct_fields]))
            self._keys = {key: text for key, text in keys.items() if _plain(key) not in taken}
        derived = [*struct_fields, *self._keys]
        keys_at = range(len(names) + len(struct_fields), len(names) + len(derived))
        named = [*(p for p in sorted(spare) if not _NO_NAME.fullmatch(names[p])), *keys_at]
        self.selection = chosen = select(self.path, names, spare, spec, lists, derived, named)
        self.with_nulls = {key for key, text in self._keys.items() if text is None}
        if chosen.is_by_position and (unclear := self._unclear_keys()):
            raise InputError(
                f"{self.path}: the partition key {unclear[0]!r} may be a feature or not, beside "
                f"{some_of(chosen.named(chosen.features), 8)}; name the features in the model's "
                f"order with --columns or, if it is none, give --keep {','.join(unclear)}"
            )

    def _unclear_keys(self) -> list[str]:
        """The keys that are numbers, lie within the path that the user gave, and have no use."""
        used = self.selection.named(self.selection.carried)
        named = {unquote(part.partition("=")[0]) for part in self.path.parent.parts}
        return [
            key
            for key, text in self._keys.items()
            if key in named and key not in used and partitions.may_be_a_feature(text)
        ]

    def key_column(self, name: str, count: int, kind: Any = None) -> Any:
        """A partition key for so many rows: as a feature, or in the type that it is kept in."""
        value = (
            self._feature_keys[name] if kind is None else partitions.as_kept(self._keys[name], kind)
        )
        return pa.repeat(value[0], count)

    def take_key_as_feature(self, name: str, field: Field | None) -> None:
        dtype = field.dtype if field else self.dtype
        self._feature_keys[name] = partitions.as_feature(self.path, name, self._keys[name], dtype)

    @classmethod
    def finish_opening(cls, shards: list[Self], share_out: ShareOut) -> None:
        """Give every shard the first one's order of features, and one type for each kept column."""
        first = shards[0].selection
        features, kept = first.named(first.features), first.named(first.kept)
        for shard in shards[1:]:
            own = shard.selection
            if (own.named(own.features), own.named(own.kept)) == (features, kept):
                continue
            places = {own.names[place].casefold(): place for place in own.features + own.kept}
            names = [name.casefold() for name in features + kept]
            is_unique = len(places) == len(set(own.features + own.kept))
            if places.keys() != set(names) or not is_unique:
                raise InputError(
                    f"{shard.name}: its columns ({some_of(own.names)}) are not those of "
                    f"{shards[0].name} ({some_of(first.names)}); "
                    "give every shard the same header or, if those are no names, give --header no"
                )
            order = tuple(places[name] for name in names)
            shard.selection = replace(
                own, features=order[: len(features)], kept=order[len(features) :]
            )
        key_types = partitions.key_types([shard._keys for shard in shards])
        for shard in shards:
            shard.carried_types = [
                key_types[name] if name in shard._keys else shard.type_of(name)
                for name in shard.selection.named(shard.selection.carried)
            ]
        # A shard with no rows has the types that its writer guessed.
        with_rows = [shard for shard in shards if getattr(shard, "count", 1)] or shards
        for index, name in enumerate(kept):
            schemas = [pa.schema([(name, shard.carried_types[index])]) for shard in with_rows]
            try:
                common = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            except pa.ArrowException as error:
                raise InputError(
                    f"{some_of([shard.name for shard in shards], 1)}: the shards disagree on the "
                    f"type of a kept column ({error}); save them with one schema"
                ) from None
            for shard in shards:
                shard.carried_types[index] = common
