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
from mpiinfer.readers import COMPRESSIONS, CSV, INPUT_FORMATS, TENSOR_FOLDER, ZARR, InputFormat

_BY_SUFFIX = {
    suffix: each for each in INPUT_FORMATS for suffix in each.suffixes + each.other_suffixes
}
TENSOR_NAME = re.compile(r"([0-9]+)out\.txt", re.IGNORECASE)
_ENDINGS = "|".join(map(re.escape, [*_BY_SUFFIX, *COMPRESSIONS]))
_WITH_PART = re.compile(rf"(.*?(?:{_ENDINGS}))/?:(.*)", re.IGNORECASE)
_PACKED = (*COMPRESSIONS, ".xz", ".zip", ".npz")
# In a folder, these are shards only if nothing else is. They may be what the others were made from.
_SECOND_CHOICE = (*COMPRESSIONS, ".dat", ".data", ".nc", ".nc4", ".cdf", ".netcdf", ".zarr")
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}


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
    for name in () if path.name.startswith(".") else (_split(name)[0] for name in names):
        if os.path.isdir(name):  # noqa: PTH112 (this never raises)
            if folder.is_relative_to(name.resolve()) and not path.name.startswith("_"):
                below = folder.relative_to(name.resolve()).parts
                if all("=" in each for each in below) or _is_zarr(name):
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
    is_telling = name.suffix.lower() in _BY_SUFFIX.keys() - {".data"}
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


def _expand(name: Path, default: InputFormat | None, notes: list[str]) -> list[Location]:
    path, part = _split(name)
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
                _in_folder(path, part, notes)
                if path.is_dir() and not _is_zarr(path)
                else [_file(path, part, default)]
            )
        ]
    except OSError as error:
        raise unreadable(Path(error.filename or name), error) from None


def _is_zarr(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in ("zarr.json", ".zgroup", ".zarray"))


def _format_of(path: Path, default: InputFormat | None = None) -> InputFormat | None:
    if path.suffix.lower() in COMPRESSIONS:
        return CSV if _BY_SUFFIX.get(Path(path.stem).suffix.lower(), default) == CSV else None
    return None if path.suffix.lower() in _PACKED else _BY_SUFFIX.get(path.suffix.lower(), default)


def _file(path: Path, part: str = "", default: InputFormat | None = None) -> Location:
    path.stat()
    if path.is_dir():
        return Location(path, ZARR, part)
    if not (kind := _format_of(path, default)):
        if path.suffix.lower() in _PACKED:
            raise InputError(
                f"{path}: of packed files, only .csv.gz, .csv.zst, .csv.bz2 and their like can be "
                "read; unpack it first"
            )
        suffixes = either([suffix for each in INPUT_FORMATS for suffix in each.suffixes])
        raise InputError(
            f"{path}: inputs must be a folder of NNout.txt files, or {suffixes} files; "
            "convert or rename it"
        )
    if not path.is_file():
        raise InputError(f"{path}: ranks cannot read parts of a pipe or a device; save it first")
    return Location(path, kind, part)


def _in_folder(folder: Path, part: str, notes: list[str]) -> list[Location]:
    if any(TENSOR_NAME.fullmatch(path.name) for path in folder.iterdir()):
        return [Location(folder, TENSOR_FOLDER)]
    paths = _entries(folder)
    found = [path for path in paths if path.is_dir() or _format_of(path)]
    found = [path for path in found if path.suffix.lower() != ".txt"]
    plain = {path.parent for path in found if path.suffix.lower() not in _SECOND_CHOICE}
    shards = [p for p in found if p.suffix.lower() not in _SECOND_CHOICE or p.parent not in plain]
    if not shards:
        return [Location(folder, TENSOR_FOLDER)]  # whose reader says that it holds no inputs
    if len({len(path.parts) for path in shards}) > 1:
        by_depth = sorted(shards, key=lambda path: len(path.parts))
        raise InputError(
            f"{by_depth[0]}: it lies outside the partitions, such as {by_depth[-1].parent}; "
            "move it away, or name the files with a pattern in quotes"
        )
    if others := sorted(set(paths) - set(shards)):
        names = [str(path.relative_to(folder)) for path in others]
        notes.append(f"{folder}: passed over {first_few(names)}")
    notes += [
        f"{folder}: a {kind} table keeps the files of its old versions, and all files were read"
        for name, kind in _TABLE_LOGS.items()
        if (folder / name).exists()
    ]
    return [_file(path, part) for path in shards]


def _entries(folder: Path) -> list[Path]:
    """Its files and Zarr stores, and those of its partitions: folders named as year=2024."""
    found = []
    for path in sorted(folder.iterdir()):
        # Spark and its kin leave files such as _SUCCESS and .part-0.crc beside the shards.
        is_partition = "=" in path.name and path.is_dir()
        if path.name.startswith("." if is_partition else (".", "_")):
            continue
        if not path.is_dir() or _is_zarr(path):
            found.append(path)
        elif is_partition:
            found += _entries(path)
        else:
            raise InputError(
                f"{folder}: holds other folders, such as {path.name}; name the files, "
                f"or give a pattern in quotes, such as '{folder}/**/*.parquet'"
            )
    return found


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
