"""Folders that stand for one file: a Zarr store, or a folder of results."""

import os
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
