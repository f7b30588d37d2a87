"""The pieces of `-o DIR/`: each is a Parquet part, and a file of its own.

A rank writes one under a random name, and the root moves it into the folder of results. So a rank
that outlives its job cannot change what a later one has there.
"""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mpiinfer.resume.journal import Piece, pieces_path_in

_READ_BYTES = 2**22


class PartFolder:
    def __init__(self, journal_folder: Path, count: int) -> None:
        self._journal_folder, self._parts = journal_folder, pieces_path_in(journal_folder)
        self._digits = len(str(count))  # so that the names sort as their rows do

    def draft_path(self, piece: Piece) -> Path:
        return self._journal_folder / f"{piece.at:x}.draft"

    def begin(self) -> None:
        self._parts.mkdir(exist_ok=True)
        for path in self._journal_folder.glob("*.draft"):
            path.unlink(missing_ok=True)

    def admit(self, piece: Piece) -> None:
        self.draft_path(piece).replace(self._path(piece))

    def holds(self, piece: Piece) -> bool:
        with suppress(OSError):
            return self._path(piece).stat().st_size == piece.size
        return False

    def is_intact(self, piece: Piece) -> bool:
        """This reads the part whole, so the ranks share the work."""
        crc = 0
        with suppress(OSError), self._path(piece).open("rb") as file:
            while content := file.read(_READ_BYTES):
                crc = zlib.crc32(content, crc)
        return piece.crc == crc_of_part(piece, crc)

    def keep_only(self, pieces: Iterable[Piece]) -> None:
        for path in set(self._parts.iterdir()) - set(map(self._path, pieces)):
            path.unlink()

    def _path(self, piece: Piece) -> Path:
        return self._parts / f"part-{piece.start:0{self._digits}}.parquet"


def crc_of_part(piece: Piece, file_crc: int) -> int:
    """A part's counts are known only at its end, so its file has a CRC of its own."""
    return piece.crc_with(b"%d" % file_crc)
