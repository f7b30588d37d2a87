"""Results as `.npy`. Each piece goes straight to its place."""

import io
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from mpiinfer.results.base import Batch, ResultColumns, Writer


class NpyWriter(Writer):
    def __init__(self, columns: ResultColumns) -> None:
        are_labels = columns.emit == "labels"
        shape = (columns.count,) if are_labels else (columns.count, len(columns.labels))
        facts = {"descr": "<i4" if are_labels else "<f4", "fortran_order": False, "shape": shape}
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, facts)
        self._header = header.getvalue()
        self._row_bytes = 4 if are_labels else 4 * len(columns.labels)

    def encode(self, batch: Batch) -> memoryview:
        return batch.results.data.cast("B")

    def offset(self, row: int) -> int:
        return len(self._header) + row * self._row_bytes

    def join(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        file.write(self._header)
