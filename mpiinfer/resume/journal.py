"""The finished pieces of a results file, and the list of them, on disk where they outlive the job.

Each job has a folder of its own beside its results, so two jobs never share a file.
docs/formats.md has the format. Users keep these across releases: read every earlier one.
"""

import errno
import fcntl
import json
import os
import re
import secrets
import zlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from mpiinfer.results.base import Extent, Writer
from mpiinfer.results.folders import remove
from mpiinfer.resume.direct import WORTHWHILE_BYTES, DirectFile
from mpiinfer.rows.arrays import Ranges

Payload = bytes | memoryview
FORMAT = 1
_JOURNAL, _PIECES, _WHOLE = "journal", "pieces", "whole"
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_MAX_NAME_BYTES = 200


class Piece(NamedTuple):
    """Some adjoining rows. The journal stores these fields by name, and `crc` by their order."""

    start: int
    rows: int
    invalid: int
    labelled: int  # rows that have a true label
    correct: int
    crc: int = 0  # of the five numbers above, and the payload
    at: int = 0  # where the payload lies
    size: int = 0

    def crc_with(self, payload: Payload) -> int:
        return zlib.crc32(payload, zlib.crc32(b"%d %d %d %d %d" % self[:5]))


class PieceStore(Protocol):
    def holds(self, piece: Piece) -> bool: ...


class PieceFile:
    """Processes on one host may write to it at once. Across hosts not all file systems allow it."""

    def __init__(self, path: Path, is_appended: bool, create: bool) -> None:
        flags = os.O_RDWR | (os.O_APPEND if is_appended else 0) | (os.O_CREAT if create else 0)
        self._file = os.fdopen(os.open(path, flags, 0o666), "r+b", buffering=0)
        self._direct = None if is_appended else DirectFile.open(path)

    def write(self, piece: Piece, payload: Payload, offset: int | None) -> Piece:
        """Write the payload at `offset`, or else at the end. The piece returned says where."""
        size = len(payload)
        if offset is None or size < WORTHWHILE_BYTES:
            return piece._replace(at=self._write(payload, offset), size=size)
        if self._direct:
            start, stop = self._direct.write_blocks(view := memoryview(payload), offset)
            self._write(view[:start], offset)
            self._write(view[stop:], offset + stop)
        else:
            self._write(payload, offset)
            # This starts the disk, and does not wait.
            os.posix_fadvise(self._file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)
        return piece._replace(at=offset, size=size)

    def _write(self, payload: Payload, offset: int | None) -> int:
        file = self._file
        while True:  # after a short write, the next one says why
            if offset is not None:
                file.seek(offset)
            done = file.write(payload)
            if done == len(payload):
                return file.tell() - done
            file.write(payload[done:])

    def read(self, piece: Piece) -> bytes | None:
        """The payload, or None if it is not as it was written."""
        descriptor = self._file.fileno()
        if not 0 <= piece.at <= piece.at + piece.size <= os.fstat(descriptor).st_size:
            return None
        payload = os.pread(descriptor, piece.size, piece.at)
        return payload if piece.crc_with(payload) == piece.crc else None

    def holds(self, piece: Piece) -> bool:
        return self.read(piece) is not None

    def close(self) -> None:
        if self._direct:
            self._direct.close()
        self._file.close()


class ScatteredFile(PieceFile):
    """A results file in which each piece has several places."""

    def __init__(self, path: Path, extents: Callable[[int, int], list[Extent]]) -> None:
        super().__init__(path, is_appended=False, create=False)
        self._extents = extents

    def write(self, piece: Piece, payload: Payload, offset: int | None) -> Piece:
        rest = memoryview(payload)
        for place, size in self._extents(piece.start, piece.rows):
            super().write(piece, rest[:size], place)
            rest = rest[size:]
        return piece._replace(size=len(payload))

    def read(self, piece: Piece) -> bytes | None:
        extents = self._extents(piece.start, piece.rows)
        payload = b"".join(os.pread(self._file.fileno(), size, place) for place, size in extents)
        return payload if piece.crc_with(payload) == piece.crc else None


def open_pieces(path: Path, writer: Writer, create: bool) -> PieceFile:
    if writer.places:
        return ScatteredFile(path, writer.extents)
    return PieceFile(path, not writer.writes_in_place, create)


def pieces_path_in(folder: Path) -> Path:
    return folder / _PIECES


class Journal:
    def __init__(self, folder: Path, create: bool = False) -> None:
        self.folder = folder
        self.token = folder.name.rpartition("-")[2]
        flags = os.O_RDWR | os.O_APPEND | (os.O_CREAT if create else 0)
        self._file = os.fdopen(os.open(folder / _JOURNAL, flags, 0o666), "r+b", buffering=0)
        self.is_locked, self.is_in_use = self._lock(wait=create)
        self.head: dict[str, Any] = {}
        self.devices: list[Any] = []
        self._entries = array("q")
        self._length = 0  # of the whole lines that were read
        self.rows = 0

    @classmethod
    def begin(cls, results: Path, job: dict[str, Any], **more: str) -> "Journal":
        while True:  # another job may sweep the folder away before it is locked
            folder = results.with_name(f"{_prefix(results)}{secrets.token_hex(4)}")
            folder.mkdir()
            with suppress(FileNotFoundError):
                journal = cls(folder, create=True)
                if (folder / _JOURNAL).exists():
                    break
        journal.head = {"format": FORMAT, "results": results.name, "job": job, **more}
        try:
            journal._append(journal.head)
        except OSError:
            journal.remove()
            raise
        return journal

    @classmethod
    def beside(cls, results: Path) -> list["Journal"]:
        """Open other jobs' journals for these results, and lock those that are not in use."""
        name, found = re.compile(re.escape(_prefix(results)) + "[0-9a-f]{8}"), []
        with suppress(OSError):  # a folder that may be written to, but not listed
            for folder in sorted(p for p in results.parent.iterdir() if name.fullmatch(p.name)):
                try:
                    found.append(cls(folder))
                except OSError:  # another user's, or one that was killed before it began
                    with suppress(OSError):
                        folder.rmdir()
        for journal in found:
            journal._load()
        return [each for each in found if each.head.get("results", results.name) == results.name]

    @property
    def pieces_path(self) -> Path:
        return pieces_path_in(self.folder)

    def take_over(self, file: PieceStore) -> None:
        """Resume this journal, keeping only the pieces that are whole."""
        self._file.truncate(self._length)
        pieces, reached = self.pieces(), 0
        self._entries, self.rows = array("q"), 0
        for piece in pieces:
            if piece.start >= reached and file.holds(piece):
                self._note(piece)
                reached = piece.start + piece.rows

    def add(self, piece: Piece) -> None:
        """List a piece whose payload is written."""
        self._append(piece._asdict())
        self._note(piece)

    def add_devices(self, devices: list[Any]) -> None:
        self._append({"devices": devices})
        self.devices += devices

    def pieces(self) -> Iterator[Piece]:
        """The pieces in row order. There may be millions, so they are held as plain numbers."""
        table = np.array(self._entries).reshape(-1, len(Piece._fields))
        return (Piece(*table[index].tolist()) for index in np.argsort(table[:, 0], kind="stable"))

    def missing(self, count: int) -> Ranges:
        gaps, reached = [], 0
        for piece in self.pieces():
            if reached != piece.start:
                gaps.append((reached, piece.start))
            reached = piece.start + piece.rows
        return gaps if reached == count else [*gaps, (reached, count)]

    def total(self) -> Piece:
        table = np.array(self._entries).reshape(-1, len(Piece._fields))
        return Piece(0, *table[:, 1:5].sum(axis=0).tolist())

    def results_path(self, is_in_place: bool) -> Path:
        """Where the results are put together."""
        return self.folder / (_PIECES if is_in_place else _WHOLE)

    def forget(self, ranges: Ranges) -> None:
        """Drop the pieces that start in these rows. A failure here can only drop more."""
        pieces, devices = self.pieces(), self.devices
        self._entries, self.devices, self.rows = array("q"), [], 0
        with suppress(OSError):
            self._file.truncate(0)
            self._append(self.head)
            self.add_devices(devices)
            for piece in pieces:
                if not any(start <= piece.start < stop for start, stop in ranges):
                    self.add(piece)

    def close(self) -> None:
        self._file.close()

    def remove(self) -> None:
        """Delete the folder. The journal goes last, and while it is locked."""
        with suppress(OSError):
            for path in sorted(self.folder.iterdir(), key=lambda path: path.name == _JOURNAL):
                remove(path)
        self.close()
        with suppress(OSError):
            self.folder.rmdir()

    def _lock(self, wait: bool) -> tuple[bool, bool]:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            return False, error.errno not in _NO_LOCKS
        return True, False

    def _load(self) -> None:
        """Read up to the first line that a crash left unfinished."""
        with (
            suppress(OSError, ValueError, KeyError, TypeError, OverflowError),
            open(self._file.fileno(), "rb", closefd=False) as lines,
        ):
            lines.seek(0)
            for line in lines:
                fields = dict(json.loads(line if line.endswith(b"\n") else b""))
                if not self._length:
                    self.head = fields
                    if fields["format"] != FORMAT:
                        return
                elif "devices" in fields:
                    self.devices += fields["devices"]
                else:
                    self._note(Piece(*(fields[name] for name in Piece._fields)))
                self._length += len(line)

    def _append(self, fields: dict[str, Any]) -> None:
        line = json.dumps(fields).encode() + b"\n"
        while line:
            line = line[self._file.write(line) :]

    def _note(self, piece: Piece) -> None:
        self._entries += array("q", piece)
        self.rows += piece.rows


def _prefix(results: Path) -> str:
    return f".{os.fsdecode(os.fsencode(results.name)[:_MAX_NAME_BYTES])}.resume-"
