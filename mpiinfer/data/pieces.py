"""Pieces of a results file, and the file that they are kept in until all are there."""

import os
import zlib
from pathlib import Path
from typing import NamedTuple

Payload = bytes | memoryview
_WORTH_FLUSHING = 2**20


class Piece(NamedTuple):
    """Some adjoining rows."""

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


class PieceFile:
    """Processes on one host may write to it at once. Across hosts not all file systems allow it."""

    def __init__(self, path: Path, is_appended: bool, create: bool) -> None:
        flags = os.O_RDWR | os.O_APPEND * is_appended | os.O_CREAT * create
        self._file = os.fdopen(os.open(path, flags, 0o666), "r+b", buffering=0)

    def write(self, piece: Piece, payload: Payload, place: int | None) -> Piece:
        """At its place or, with none, at the end."""
        file, size = self._file, len(payload)
        while True:  # after a short write, the next one says why
            if place is not None:
                file.seek(place)
            done = file.write(payload)
            if done == size:
                break
            file.write(payload[done:])
        at = file.tell() - size
        if size >= _WORTH_FLUSHING and place is not None:  # starts the disk, and does not wait
            os.posix_fadvise(file.fileno(), at, size, os.POSIX_FADV_DONTNEED)
        return piece._replace(at=at, size=size)

    def read(self, piece: Piece) -> bytes | None:
        """None if it is not as it was written."""
        descriptor = self._file.fileno()
        if not 0 <= piece.at <= piece.at + piece.size <= os.fstat(descriptor).st_size:
            return None
        payload = os.pread(descriptor, piece.size, piece.at)
        return payload if piece.crc_with(payload) == piece.crc else None

    def close(self) -> None:
        self._file.close()
