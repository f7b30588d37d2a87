"""Turn the names that the user gave into files of rows, in natural order."""

import glob
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from mpiinfer.errors import InputError, unreadable
from mpiinfer.formatting import either, first_few, natural_order
from mpiinfer.readers import INPUT_FORMATS, TENSOR_FOLDER, InputFormat

_BY_SUFFIX = {
    suffix: each for each in INPUT_FORMATS for suffix in each.suffixes + each.other_suffixes
}
TENSOR_NAME = re.compile(r"([0-9]+)out\.txt", re.IGNORECASE)
_WITH_PART = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, _BY_SUFFIX))})):(.*)", re.IGNORECASE)
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip", ".npz")


class Location(NamedTuple):
    path: Path
    format: InputFormat
    part: str = ""  # what follows a colon: a dataset, or a column


def locate(
    names: Sequence[Path], default: InputFormat | None = None
) -> tuple[list[Location], list[str]]:
    """The files, and notes on what was skipped. `default` is the format of an unknown suffix."""
    notes: list[str] = []
    found = _ordered([sorted(_expand(name, default, notes), key=_natural) for name in names])
    seen: dict[tuple[str, str], Location] = {}
    for location in found:
        if location.format != found[0].format or (
            len(found) > 1 and location.format == TENSOR_FOLDER
        ):
            raise InputError(
                f"{found[0].path} and {location.path} cannot be shards of one input; "
                "name files of one format, or one folder of tensors"
            )
        key = os.path.realpath(location.path), location.part
        if seen.setdefault(key, location) is not location:
            raise InputError(f"{location.path}: it is among the inputs twice; name it once")
    return found, notes


def would_take(names: Sequence[Path], path: Path) -> Path | None:
    """The folder or pattern that would make a shard of `path`, once that is written."""
    folder = path.parent.resolve()
    for name in () if path.name.startswith(".") else names:
        if os.path.isdir(name):  # noqa: PTH112 (this never raises)
            if name.resolve() == folder and not path.name.startswith("_"):
                return name
        elif glob.has_magic(name.name) and fnmatchcase(path.name, name.name):
            folders = glob.glob(str(name.parent), recursive=True)  # noqa: PTH207
            if any(Path(each).resolve() == folder for each in folders):
                return name
    return None


def has_known_suffix(name: Path) -> bool:
    return bool(_WITH_PART.fullmatch(f"{name}:"))


def looks_like_inputs(word: str) -> bool:
    """Tell a file's name from ITERATIONS, even from a mistyped count."""
    if re.fullmatch(r"[-+0-9.,_eE ]*", word):
        return False
    return bool(re.search(r"[/*?]|\.[a-zA-Z]", word)) or os.path.exists(word)  # noqa: PTH110


def _expand(name: Path, default: InputFormat | None, notes: list[str]) -> list[Location]:
    path, part = name, ""
    if not os.path.lexists(name) and (match := _WITH_PART.fullmatch(str(name))):
        path, part = Path(match[1]), match[2]
    paths = [path]
    if not os.path.lexists(path) and glob.has_magic(str(path)):
        paths = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not paths:
            raise InputError(f"{path}: no file matches it; check the pattern")
    try:
        return [
            location
            for path in paths
            for location in (
                _in_folder(path, notes) if path.is_dir() else [_file(path, part, default)]
            )
        ]
    except OSError as error:
        raise unreadable(Path(error.filename or name), error) from None


def _file(path: Path, part: str = "", default: InputFormat | None = None) -> Location:
    path.stat()
    suffix = path.suffix.lower()
    if suffix in _PACKED:
        raise InputError(f"{path}: ranks cannot read parts of a packed file; unpack it first")
    if not (kind := _BY_SUFFIX.get(suffix, default)):
        suffixes = either([suffix for each in INPUT_FORMATS for suffix in each.suffixes])
        raise InputError(
            f"{path}: inputs must be a folder of NNout.txt files, or {suffixes} files; "
            "convert or rename it"
        )
    if not path.is_file():
        raise InputError(f"{path}: ranks cannot read parts of a pipe or a device; save it first")
    return Location(path, kind, part)


def _in_folder(folder: Path, notes: list[str]) -> list[Location]:
    # Spark and its kin leave files such as _SUCCESS and .part-0.crc beside the shards.
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "_")))
    if any(TENSOR_NAME.fullmatch(path.name) for path in paths):
        return [Location(folder, TENSOR_FOLDER)]
    if inner := next((path for path in paths if path.is_dir()), None):
        raise InputError(
            f"{folder}: holds other folders, such as {inner.name}; name the files, "
            f"or give a pattern in quotes, such as '{folder}/**/*.parquet'"
        )
    shards = {
        path: _file(path) for path in paths if path.suffix.lower() in _BY_SUFFIX.keys() - {".txt"}
    }
    if not shards:
        return [Location(folder, TENSOR_FOLDER)]  # whose reader says that it holds no inputs
    if others := [path.name for path in paths if path not in shards]:
        notes.append(f"{folder}: passed over {first_few(others)}")
    return list(shards.values())


def _ordered(by_name: list[list[Location]]) -> list[Location]:
    """Sort each numbered series, as a shell does not, but keep `train.csv test.csv` as typed."""
    shared = os.path.commonpath([found[0].path.absolute().parent for found in by_name])
    series: dict[str, list[Location]] = {}
    for found in by_name:
        stem = re.split(
            "[0-9]", f"{found[0].path.absolute()}:{found[0].part}".removeprefix(shared)
        )[0]
        series.setdefault(stem, []).extend(found)
    return [location for found in series.values() for location in sorted(found, key=_natural)]


def _natural(location: Location) -> tuple[list[int | str], str]:
    return natural_order(f"{location.path}:{location.part}")
