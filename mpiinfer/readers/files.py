"""--row-per-file: each file is a row. The root alone lists them, and sends that compressed."""

import glob
import os
import re
import stat
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from mpiinfer.errors import InputError, unreadable
from mpiinfer.readers.base import ChunkLimits, ReadSpec, Selection, Shard, ShareOut
from mpiinfer.readers.locate import in_typed_order
from mpiinfer.rows.arrays import spans
from mpiinfer.rows.arrow import text_column
from mpiinfer.rows.block import Rows
from mpiinfer.support.formatting import some_of
from mpiinfer.support.threads import in_order

MAX_FILE_MIB = 256
BATCH_FILES = 32  # by default
_COLUMNS = ("path", "bytes")
_BLOCK_FILES, _TASK_FILES = 1024, 16
_READERS = 4  # threads, which mostly wait for the disk
_DIGITS = re.compile(rb"[0-9]+")


class FileRows(Shard):
    """An unreadable file's row is invalid, and holds the reason in its last column."""

    def __init__(self, names: Sequence[Path], spec: ReadSpec, share_out: ShareOut) -> None:
        """Every rank calls this."""
        odd = [n for n in spec.columns if n not in _COLUMNS] + [n for n in spec.keep if n != "path"]
        if odd:
            raise InputError(
                f"with --row-per-file the columns are path and bytes, and path is kept; "
                f"leave {odd[0][:60]!r} out"
            )
        self._columns = list(dict.fromkeys(spec.columns or _COLUMNS))
        (self._blocks,) = share_out([partial(_listing, names)])
        facts = share_out(
            [partial(_facts, block, "bytes" in self._columns) for block in self._blocks]
        )
        super().__init__(Path(), spec, sum(size for _, size, _ in facts))
        self.name, self.files = some_of(list(map(str, names)), 1), []
        self.count = sum(count for count, _, _ in facts)
        self.digest = zlib.crc32(b"%a" % facts)  # of their names, sizes and dates
        self.selection = Selection(_COLUMNS, tuple(map(_COLUMNS.index, self._columns)), (0,), ())
        self.carried_types = [pa.string()]

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Rows]:
        blocks = self._blocks[start // _BLOCK_FILES :]
        paths = islice(chain.from_iterable(map(_names_in, blocks)), start % _BLOCK_FILES, None)
        tasks = (
            partial(self._chunk, list(islice(paths, end - first)))
            for first, end in spans(start, stop, min(limits.rows, _TASK_FILES))
        )
        yield from in_order(tasks, _READERS)

    def _chunk(self, paths: list[bytes]) -> Rows:
        shown = [path.decode(errors="backslashreplace") for path in paths]
        columns: dict[str, list[str] | list[bytes]] = {
            "path": list(map(os.fsdecode, paths)),
            "bytes": [b""] * len(paths),
        }
        arrays = [np.fromiter(columns[name], object, len(paths)) for name in self._columns]
        is_read = np.ones(len(paths), bool)
        for row, path in enumerate(paths) if "bytes" in self._columns else ():
            try:
                arrays[self._columns.index("bytes")][row] = _content(path)
            except OSError as error:
                is_read[row] = False
                arrays[-1][row] = f"{shown[row]} cannot be read ({error.strerror or error})"
        return Rows(tuple(arrays), [text_column(shown)], is_read)


def _content(path: bytes) -> bytes:
    # Opening a pipe would wait for a writer.
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        facts = os.fstat(file.fileno())
        if not stat.S_ISREG(facts.st_mode) or facts.st_size > MAX_FILE_MIB * 2**20:
            raise OSError("it is no ordinary file, or has grown past the limit")
        return file.readall()


def _listing(names: Sequence[Path]) -> list[bytes]:
    """Blocks of names, each compressed."""
    seen: dict[str, Path] = {}
    for name in names:
        if (real := os.path.abspath(name)) in seen:  # noqa: PTH100 (links may well repeat a file)
            raise InputError(f"{name}: it is among the inputs twice; name it once")
        seen[real] = name
    for real, name in seen.items():
        if outer := next((seen[str(p)] for p in Path(real).parents if str(p) in seen), None):
            raise InputError(f"{name}: it lies in {outer}, which is an input too; name it once")
    try:
        ordered = in_typed_order(names, [[name] for name in names])
        paths = chain.from_iterable(map(_files_of, ordered))
        blocks = iter(lambda: b"\0".join(islice(paths, _BLOCK_FILES)), b"")
        return list(map(zlib.compress, blocks))
    except OSError as error:
        raise unreadable(Path(os.fsdecode(error.filename)), error) from None


def _names_in(block: bytes) -> list[bytes]:
    return zlib.decompress(block).split(b"\0")


def _files_of(name: Path) -> Iterator[bytes]:
    found: Iterator[bytes] = iter([bytes(name)])
    if os.path.lexists(name):
        found = _below(bytes(name), ()) if name.is_dir() else found
    elif glob.has_magic(str(name)):
        matches = glob.iglob(bytes(name), recursive=True)  # noqa: PTH207
        found = _naturally(path for path in matches if not os.path.isdir(path))  # noqa: PTH112
    else:
        name.stat()  # for the system's own error
    if (first := next(found, None)) is None:
        raise InputError(f"{name}: no file is there; check the folder or the pattern")
    return chain([first], found)


def _below(folder: bytes, above: tuple[bytes, ...]) -> Iterator[bytes]:
    """At any depth, without hidden files. A link back up is not followed."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as entries:
        names = _naturally(e.name + b"/" * e.is_dir() for e in entries if e.name[:1] != b".")
    prefix = folder.rstrip(b"/") + b"/"
    for name in names:
        yield from _below(prefix + name, (*above, real)) if name[-1:] == b"/" else [prefix + name]


def _naturally(names: Iterator[bytes]) -> Iterator[bytes]:
    """In natural order, with img9 before img10. Keys of plain bytes keep a million names small."""

    def with_length(digits: re.Match[bytes]) -> bytes:
        number = digits[0].lstrip(b"0")
        return b"0%c%b" % (1 + min(len(number), 254), number)

    keyed = [_DIGITS.sub(with_length, name.lower()) + b"\0" + name for name in names]
    keyed.sort(reverse=True)
    return (keyed.pop().partition(b"\0")[2] for _ in range(len(keyed)))


def _facts(block: bytes, are_read: bool) -> tuple[int, int, int]:
    """How many files it names, the bytes to read, and a digest of their sizes and dates."""
    names, total, digest = _names_in(block), 0, 0
    for name in names:
        size = date = 0
        with suppress(OSError):
            facts = os.stat(name)  # noqa: PTH116
            size, date = facts.st_size, facts.st_mtime_ns
        if are_read and size > MAX_FILE_MIB * 2**20:
            raise InputError(
                f"{os.fsdecode(name)}: larger than a row's limit of {MAX_FILE_MIB} MiB; move it "
                "away, or give --columns path and let the model read it"
            )
        total += size * are_read
        digest = zlib.crc32(b"%b %d %d" % (name, size, date), digest)
    return len(names), total, digest
