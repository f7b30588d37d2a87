"""Results as Parquet. A piece is an Arrow stream, and the root cuts the row groups."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mpiinfer.data.tables import as_column, text_column
from mpiinfer.data.writers import Batch, Columns
from mpiinfer.errors import InputError

GROUP_BYTES = 2**25
_MAX_GROUP_ROWS = 2**18
_KEPT_CELL_BYTES = 256  # a guess, since the groups must not depend on how the pieces fell


class ParquetWriter:
    def __init__(self, columns: Columns) -> None:
        if columns.numbers and columns.numbers[-1] >= 2**63:
            raise InputError(f"{columns.numbers[-1]} is too large a number for Parquet; write .csv")
        self._numbers = columns.numbers and np.array(columns.numbers, np.int64)
        self._labels = text_column(columns.labels)
        own = [pa.string()] if columns.emit == "labels" else [pa.float32()] * len(columns.labels)
        types = [pa.int64(), *columns.kept_types, *own]
        self._schema = pa.schema(zip(columns.names, types, strict=True))
        row_bytes = 8 + _KEPT_CELL_BYTES * len(columns.kept) + 4 * len(own)
        self._group_rows = max(1, min(GROUP_BYTES // row_bytes, _MAX_GROUP_ROWS))
        self._label_names = columns.names[-1:] if columns.emit == "labels" else []

    def encode(self, batch: Batch) -> memoryview:
        start, results, kept = batch
        rows = np.arange(start, start + len(results))
        keys = as_column(rows if self._numbers is None else np.take(self._numbers, rows))
        if results.ndim == 1:
            own = [self._labels.take(as_column(results, results >= 0))]
        else:
            own = list(map(as_column, results.T))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self._schema) as stream:
            stream.write_batch(pa.RecordBatch.from_arrays([keys, *kept, *own], schema=self._schema))
        return memoryview(sink.getvalue()).cast("B")

    def place(self, row: int) -> None:
        return None

    def join(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        with pq.ParquetWriter(file, self._schema, use_dictionary=self._label_names) as writer:
            for group in self._groups(pieces):
                writer.write_table(group.combine_chunks(), self._group_rows)

    def _groups(self, pieces: Iterable[bytes]) -> Iterator[Any]:
        rest = pa.Table.from_batches([], self._schema)
        for piece in pieces:
            rest = pa.concat_tables([rest, pa.ipc.open_stream(piece).read_all()])
            while len(rest) >= self._group_rows:
                yield rest[: self._group_rows]
                rest = rest[self._group_rows :]
        if len(rest):
            yield rest
