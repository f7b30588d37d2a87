"""Results as `.npy`. Each piece goes straight to its place."""

import io
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from mpiinfer.results.base import Batch, ResultColumns, Writer


class NpyWriter(Writer):
    def __init__(self, columns: ResultColumns) -> None:
        result = columns.result
        shape = (columns.count, *result.shape)
        facts = {"descr": result.dtype.str, "fortran_order": False, "shape": shape}
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, facts)
        self._header = header.getvalue()
        self._row_bytes = result.row_bytes

    def encode(self, batch: Batch) -> memoryview:
        return batch.results.data.cast("B")

    def offset(self, row: int) -> int:
        return len(self._header) + row * self._row_bytes

    def join(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        file.write(self._header)
