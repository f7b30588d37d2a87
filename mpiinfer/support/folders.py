"""Folders that stand for one file: a Zarr store, or a folder of results."""

import os
import stat
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path


def files_below(folder: Path) -> Iterator[Path]:
    """At any depth, and in the same order on every host."""
    for parent, folders, names in os.walk(folder):
        folders.sort()
        yield from (Path(parent, name) for name in sorted(names))


def listing_digest(folder: Path, is_left_out: Callable[[str], bool]) -> str:
    """Of its files' names and sizes, to tell whether anyone has changed it."""
    digest = 0
    for path in files_below(folder):
        if not is_left_out(name := str(path.relative_to(folder))):
            digest = zlib.crc32(b"%a %d" % (name, path.lstat().st_size), digest)
    return f"{digest:08x}"


def stamp(path: Path) -> tuple[int, int]:
    """Its size and date. A folder has the sums of its files'."""
    facts = path.stat()
    if stat.S_ISDIR(facts.st_mode):
        size, date = 0, 0
        for each in map(Path.stat, files_below(path)):
            size, date = size + each.st_size, date + each.st_mtime_ns
        return size, date
    return facts.st_size, facts.st_mtime_ns
