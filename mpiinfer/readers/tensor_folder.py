"""A folder of `NNout.txt` files, one row each."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mpiinfer.errors import InputError
from mpiinfer.model.base import RowShape
from mpiinfer.model.network import Floats
from mpiinfer.readers import INPUT_FORMATS
from mpiinfer.readers.base import ANY_WIDTH, ChunkLimits, ReadSpec, Shard
from mpiinfer.readers.locate import TENSOR_NAME
from mpiinfer.rows.arrays import spans
from mpiinfer.rows.block import Rows
from mpiinfer.support.formatting import either, first_few
from mpiinfer.support.textfiles import NAME_THE_ENCODING, is_title, parse_values, read_lines

MAX_FILE_MIB = 16
_FILES_A_CHUNK = 256

# Skipping "07out (1).txt" or "07.txt" could lose a row.
_MISNAMED_TENSOR = re.compile(r"(\d|.*\dout).*\.txt", re.IGNORECASE)


class TensorFolder(Shard):
    def __init__(self, folder: Path, spec: ReadSpec) -> None:
        super().__init__(folder, spec)
        files: dict[int, Path] = {}
        others = []
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                continue
            if match := TENSOR_NAME.fullmatch(path.name):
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
                f"{folder}: holds no inputs; put one row in each of 01out.txt, 02out.txt, ..., "
                f"or shards in {either([each.suffixes[0] for each in INPUT_FORMATS])} files; "
                "for images and their like, give a Python model and --row-per-file"
            )
        self.numbers = sorted(files)
        self.count = len(files)
        if others:
            self.notes.append(f"skipped what is not named NNout.txt: {first_few(others)}")
        self.files = [files[number] for number in self.numbers]
        self._width, self._dtype = spec.width, np.float64 if spec.fields else spec.dtype.type
        self._encoding = spec.encoding
        if spec.width == ANY_WIDTH:
            self.row_shape = RowShape(self._read_row(self.files[0]).shape)

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Rows]:
        for first, end in spans(start, stop, min(limits.rows, _FILES_A_CHUNK)):
            yield Rows.of(np.array([self._read_row(path) for path in self.files[first:end]]))

    def _read_row(self, path: Path) -> Floats:
        lines = read_lines(path, MAX_FILE_MIB, None, self._encoding, NAME_THE_ENCODING)
        # A file that is nothing but words is parsed all the same, for the message.
        data = list(itertools.dropwhile(lambda line: is_title(line[1]), lines)) or lines
        pieces = [parse_values(path, number, line, self._dtype) for number, line in data]
        if (found := sum(piece.size for piece in pieces)) != self._width != ANY_WIDTH:
            raise InputError(
                f"{path}: holds {found} values, but the model takes {self._width}; "
                "check that the file is one whole row, made for this model"
            )
        return np.concatenate(pieces)
