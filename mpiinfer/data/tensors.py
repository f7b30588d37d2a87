"""A folder of `NNout.txt` files, one row each."""

import itertools
import re
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from mpiinfer.errors import InputError
from mpiinfer.network import Floats
from mpiinfer.textfiles import is_title, parse_values, read_lines

MAX_FILE_MIB = 16
_SAMPLE_FILES, _SAMPLE_BYTES = 16, 2**16

_TENSOR = re.compile(r"([0-9]+)out\.txt", re.IGNORECASE)
# Passing over "07out (1).txt" or "07.txt" could lose a row.
_MISNAMED_TENSOR = re.compile(r"(\d|.*\dout).*\.txt", re.IGNORECASE)


class TensorFolder:
    is_mapped, is_text = False, True

    def __init__(self, folder: Path, width: int) -> None:
        files: dict[int, Path] = {}
        others = []
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                continue
            if match := _TENSOR.fullmatch(path.name):
                number = int(match[1])
                if files.setdefault(number, path) != path:
                    raise InputError(
                        f"{folder}: {files[number].name} and {path.name} are both "
                        f"number {number}; rename or remove one"
                    )
            elif _MISNAMED_TENSOR.fullmatch(path.name):
                raise InputError(f"{path}: not named like 01out.txt; rename it or move it away")
            else:
                others.append(path.name)
        if not files:
            raise InputError(
                f"{folder}: holds no inputs; put one row in each of 01out.txt, 02out.txt, ..."
            )
        self.numbers: list[int] | None = sorted(files)
        self.count = len(files)
        self.notes = []
        if others:
            names = ", ".join(others[:3]) + ", ..." * (len(others) > 3)
            self.notes.append(f"{folder}: passed over what is not named NNout.txt: {names}")
        self.files = [files[number] for number in self.numbers]
        self._width = width

    def digest(self) -> int:
        """Enough to tell another folder by, without opening every file."""
        digest = zlib.crc32(repr(self.numbers).encode())
        for path in self.files[:: -(-self.count // _SAMPLE_FILES)]:
            if path.is_file():  # a pipe can be read only once
                with suppress(OSError), path.open("rb") as file:  # `read` has the message
                    digest = zlib.crc32(file.read(_SAMPLE_BYTES), digest)
        return digest

    def read(self, start: int, stop: int) -> Floats:
        rows = np.empty((stop - start, self._width), np.float32)
        for row, path in zip(rows, self.files[start:stop], strict=True):
            row[:] = self._read_row(path)
        return rows

    def _read_row(self, path: Path) -> Floats:
        lines = read_lines(path, MAX_FILE_MIB)
        # A file that is nothing but words is parsed all the same, for the message.
        data = list(itertools.dropwhile(lambda line: is_title(line[1]), lines)) or lines
        pieces = [parse_values(path, number, line) for number, line in data]
        if (found := sum(piece.size for piece in pieces)) != self._width:
            raise InputError(
                f"{path}: holds {found} values, but the model takes {self._width}; "
                "check that the file is one whole row, made for this model"
            )
        return np.concatenate(pieces)
