"""Which files in a folder are shards. A folder with data that would be left out is refused."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from mpiinfer.errors import InputError
from mpiinfer.readers import (
    COMPRESSIONS,
    CSV,
    INPUT_FORMATS,
    JSON_LINES,
    PARQUET,
    ZARR,
    InputFormat,
)

BY_SUFFIX = {
    suffix: each for each in INPUT_FORMATS for suffix in each.suffixes + each.other_suffixes
}
PACKED = (*COMPRESSIONS, ".xz", ".zip", ".npz")
_OTHER_TABLES = (".orc", ".avro", ".arrow", ".feather", ".snappy", ".lz4", ".deflate")
_DATA_SUFFIXES = {*BY_SUFFIX, *PACKED, *_OTHER_TABLES}
_VAGUE = (".dat", ".data")  # beside a CSV, one may be what that was made from
_DOCUMENT = re.compile(
    r"readme|licen[cs]e|copying|notes?\b|change(log|s)|makefile|manifest|.*(sums?|md5|sha\d+|crc)$",
    re.IGNORECASE,
)
_COMPARED_BYTES = 2**20


def is_zarr(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in ("zarr.json", ".zgroup", ".zarray"))


def format_of(path: Path, default: InputFormat | None = None) -> InputFormat | None:
    suffix = path.suffix.lower()
    if path.is_dir():
        return ZARR
    if suffix in BY_SUFFIX:
        return BY_SUFFIX[suffix]
    if path.is_file():
        with path.open("rb") as file:  # Hive and Athena give Parquet no ending
            if file.read(4) == b"PAR1":
                return PARQUET
    if suffix in COMPRESSIONS:
        inner = BY_SUFFIX.get(Path(path.stem).suffix.lower(), default)
        return inner if inner in (CSV, JSON_LINES) else None
    return None if suffix in PACKED else default


def shards_in(folder: Path, others: Collection[Path]) -> tuple[list[Path], list[Path]]:
    """Its shards, and what is skipped. `others` are the job's files that are no rows."""
    own = set(map(os.path.realpath, others))
    paths = list(_entries(folder))
    rest = [p for p in paths if os.path.realpath(p) not in own and not _is_packed_copy(p)]
    shards = [path for path in rest if path.suffix.lower() != ".txt" and format_of(path)]
    if not all(path.suffix.lower() in _VAGUE for path in shards):
        shards = [path for path in shards if path.suffix.lower() not in _VAGUE]
    skipped = sorted(set(paths) - set(shards))
    if shards and (data := next(filter(_may_be_data, sorted(set(rest) - set(shards))), None)):
        raise InputError(
            f"{data}: it may hold rows, but is no shard like {shards[0].name}; move it away, "
            f"or name the shards with a pattern in quotes, such as '{folder}/*{shards[0].suffix}'"
        )
    if len({len(path.parts) for path in shards}) > 1:
        by_depth = sorted(shards, key=lambda path: len(path.parts))
        raise InputError(
            f"{by_depth[0]}: it lies outside the partitions, such as {by_depth[-1].parent}; "
            "move it away, or name the files with a pattern in quotes"
        )
    return shards, skipped


def grids_below(folder: Path) -> list[Path]:
    """NetCDF files and Zarr stores at any depth. Each counts once, whatever links lead to it."""
    found, seen = [], {os.path.realpath(folder)}
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        entered = []
        for name in sorted(folders + names):
            path = Path(parent, name)
            if _is_hidden(path) or (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            if path.is_dir() and not is_zarr(path):
                entered.append(name)
            elif path.is_dir() or BY_SUFFIX.get(path.suffix.lower(), CSV).is_grid:
                found.append(path)
            elif any(BY_SUFFIX.get(each, CSV).is_grid for each in path.suffixes) and (
                _may_be_data(path) and not _is_packed_copy(path)
            ):
                raise InputError(
                    f"{path}: it may hold a grid; unpack or rename it, or move it away"
                )
        folders[:] = entered
    return found


def _raise(error: OSError) -> None:
    raise error


def _is_hidden(path: Path) -> bool:
    """Spark and its kin leave files such as _SUCCESS and .part-0.crc beside the shards."""
    return path.name.startswith("." if "=" in path.name and path.is_dir() else (".", "_"))


def _entries(folder: Path) -> Iterator[Path]:
    """Its files and Zarr stores, and those of its partitions: folders named as year=2024."""
    for path in sorted(folder.iterdir()):
        if _is_hidden(path):
            continue
        if not path.is_dir() or is_zarr(path):
            yield path
        elif "=" in path.name:
            yield from _entries(path)
        else:
            raise InputError(
                f"{folder}: holds other folders, such as {path.name}; name the files, "
                f"or give a pattern in quotes, such as '{folder}/**/*.parquet'"
            )


def _may_be_data(path: Path) -> bool:
    suffixes = {suffix.lower() for suffix in path.suffixes}
    is_named_so = not suffixes or not suffixes.isdisjoint(_DATA_SUFFIXES)
    is_document = _DOCUMENT.match(path.name) or _DOCUMENT.match(path.stem)
    return is_named_so and not is_document and path.stat().st_size > 0


def _is_packed_copy(path: Path) -> bool:
    """Whether it begins as the plain file of its name does, which `gunzip -k` leaves."""
    plain = path.with_suffix("")
    if path.suffix.lower() not in COMPRESSIONS or not plain.is_file():
        return False
    import pyarrow as pa

    with (
        pa.input_stream(path, COMPRESSIONS[path.suffix.lower()]) as packed,
        plain.open("rb") as file,
    ):
        if packed.read(_COMPARED_BYTES) != file.read(_COMPARED_BYTES):
            raise InputError(
                f"{path}: it is named like a copy of {plain.name}, but differs; rename it if its "
                "rows count, and otherwise move it away"
            )
    return True
