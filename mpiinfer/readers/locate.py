"""Turn the names that the user gave into files of rows, in natural order."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

from mpiinfer.errors import InputError, unreadable
from mpiinfer.readers import COMPRESSIONS, INPUT_FORMATS, PARQUET, TENSOR_FOLDER, InputFormat
from mpiinfer.readers.lakehouse import current_files, delta_files, is_delta_table, require_readable
from mpiinfer.readers.listing import BY_SUFFIX, PACKED, format_of, grids_below, is_zarr, shards_in
from mpiinfer.support.formatting import either, first_few, natural_order

TENSOR_NAME = re.compile(r"([0-9]+)out\.txt", re.IGNORECASE)
_ENDINGS = "|".join(map(re.escape, [*BY_SUFFIX, *COMPRESSIONS]))
_WITH_PART = re.compile(rf"(.*?(?:{_ENDINGS}))/?:(.*)", re.IGNORECASE)
_UNCOMMITTED = "_temporary"  # where Spark's tasks write, also those that then fail
_Found = TypeVar("_Found")


class Location(NamedTuple):
    path: Path
    format: InputFormat
    part: str = ""  # what follows a colon: a dataset, or a column
    is_nested: bool = False  # whether it was found by searching a folder's folders


def locate(
    names: Sequence[Path], default: InputFormat | None = None, others: Collection[Path] = ()
) -> tuple[list[Location], list[str]]:
    """The files, and notes on what was skipped.

    `default` is the format of an unknown suffix, and `others` are the job's files that are no rows.
    """
    notes: list[str] = []
    try:
        found = in_typed_order(names, [_expand(name, default, others, notes) for name in names])
        found = _committed(found, notes)
    except OSError as error:
        raise unreadable(Path(error.filename or names[0]), error) from None
    seen = set()
    for location in found:
        if location.format != found[0].format or (
            len(found) > 1 and location.format == TENSOR_FOLDER
        ):
            raise InputError(
                f"{found[0].path} and {location.path} cannot be shards of one input; "
                "name files of one format, or one folder of tensors"
            )
        key = os.path.realpath(location.path), location.part
        if key in seen:
            raise InputError(f"{location.path}: it is among the inputs twice; name it once")
        seen.add(key)
    return found, notes


def would_take(names: Sequence[Path], path: Path) -> Path | None:
    """The folder or pattern that would make a shard of `path`, once that is written."""
    folder = path.parent.resolve()
    for name, part in () if path.name.startswith(".") else map(_split, names):
        if os.path.isdir(name):  # noqa: PTH112 (this never raises)
            if folder.is_relative_to(name.resolve()) and not path.name.startswith("_"):
                below = folder.relative_to(name.resolve()).parts
                is_searched = part and BY_SUFFIX.get(path.suffix.lower(), PARQUET).is_grid
                if all("=" in each for each in below) or is_zarr(name) or is_searched:
                    return name
        elif glob.has_magic(name.name) and fnmatchcase(path.name, name.name):
            folders = glob.glob(str(name.parent), recursive=True)  # noqa: PTH207
            # A folder of results does not exist yet, but ** will find it.
            near = (folder, folder.parent) if name.parent.name == "**" else (folder,)
            if any(Path(each).resolve() in near for each in folders):
                return name
    return None


def names_a_file(name: Path) -> bool:
    """Tell a file from a column, such as `labels.csv` from `meta.data`."""
    path = _split(name)[0]
    is_telling = name.suffix.lower() in BY_SUFFIX.keys() - {".data"}
    return os.path.lexists(path) or is_telling or bool(_WITH_PART.fullmatch(str(name)))


def looks_like_inputs(word: str) -> bool:
    """Tell a file's name from ITERATIONS, even from a mistyped count."""
    if re.fullmatch(r"[-+0-9.,_eE ]*", word):
        return False
    return bool(re.search(r"[/*?]|\.[a-zA-Z]", word)) or os.path.exists(word)  # noqa: PTH110


def _split(name: Path) -> tuple[Path, str]:
    """The file, and what follows a colon."""
    if os.path.lexists(name):
        return name, ""
    if match := _WITH_PART.fullmatch(str(name)):
        return Path(match[1]), match[2]
    path, _, part = str(name).rpartition(":")
    return (Path(path), part) if os.path.lexists(path) else (name, "")


def _expand(
    name: Path, default: InputFormat | None, others: Collection[Path], notes: list[str]
) -> list[Location]:
    path, part = _split(name)
    if not os.path.lexists(path) and glob.has_magic(str(path)):
        paths = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not paths:
            raise InputError(f"{path}: no file matches it; check the pattern")
    elif is_delta_table(path):
        return [Location(each, PARQUET, part) for each in delta_files(path)]
    else:
        paths = [path]
    found: list[Location] = []
    for each in paths:
        is_folder = each.is_dir() and not is_zarr(each)
        found += (
            _in_folder(each, part, others, notes) if is_folder else [_file(each, part, default)]
        )
    return sorted(found, key=lambda location: natural_order(str(location.path)))


def _file(path: Path, part: str = "", default: InputFormat | None = None) -> Location:
    path.stat()
    if not (kind := format_of(path, default)):
        if path.suffix.lower() in PACKED:
            raise InputError(
                f"{path}: of packed files, only .csv.gz, .jsonl.zst, .csv.bz2 and their like "
                "can be read; unpack it first"
            )
        suffixes = either([suffix for each in INPUT_FORMATS for suffix in each.suffixes])
        raise InputError(
            f"{path}: inputs must be a folder of NNout.txt files, or {suffixes} files; "
            "convert or rename it, or for a Python model give --row-per-file"
        )
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path}: ranks cannot read parts of a pipe or a device; save it first")
    return Location(path, kind, part)


def _in_folder(
    folder: Path, part: str, others: Collection[Path], notes: list[str]
) -> list[Location]:
    if any(TENSOR_NAME.fullmatch(path.name) for path in folder.iterdir()):
        return [Location(folder, TENSOR_FOLDER)]
    if part and (grids := grids_below(folder)):
        below = [path.parent.relative_to(folder).parts for path in grids]
        is_nested = any("=" not in name for names in below for name in names)
        return [_file(path, part)._replace(is_nested=is_nested) for path in grids]
    require_readable(folder)
    shards, skipped = shards_in(folder, others)
    if not shards:
        return [Location(folder, TENSOR_FOLDER)]  # whose reader says that it holds no inputs
    if skipped:
        notes.append(
            f"{folder}: skipped {first_few([str(p.relative_to(folder)) for p in skipped])}"
        )
    return [_file(path, part) for path in shards]


def _committed(found: list[Location], notes: list[str]) -> list[Location]:
    kept = [each for each in found if _UNCOMMITTED not in each.path.parts]
    current = set(current_files([each.path for each in kept if each.format == PARQUET]))
    kept = [each for each in kept if each.format != PARQUET or each.path in current]
    if not kept:
        raise InputError(
            f"{found[0].path}: it is of an old version of a Delta table, or was never committed; "
            "name the table's folder, or copy the file elsewhere"
        )
    if left := sorted({str(each.path) for each in found} - {str(each.path) for each in kept}):
        notes.append(f"skipped what is old or was never committed: {first_few(left)}")
    return kept


def in_typed_order(names: Sequence[Path], by_name: list[list[_Found]]) -> list[_Found]:
    """As typed. But a shell puts part-10 before part-9, so a series in its order is sorted."""
    shared = os.path.commonpath([name.absolute().parent for name in names])
    typed = [str(name.absolute()).removeprefix(shared) for name in names]
    found, ordered = dict(zip(typed, by_name, strict=True)), []
    for _, group in groupby(typed, lambda name: re.split("[0-9]", name)[0]):
        series = list(group)
        if series in (sorted(series), sorted(series, key=_collated)):
            series.sort(key=natural_order)
        ordered += [location for name in series for location in found[name]]
    return ordered


def _collated(name: str) -> str:
    """Most locales sort names with no regard to case and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())
