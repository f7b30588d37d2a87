"""Results as Parquet. A piece is an Arrow stream, and the root cuts the row groups."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mpiinfer.arrays import Results
from mpiinfer.arrow import as_column, text_column
from mpiinfer.errors import InputError
from mpiinfer.results.base import Batch, ResultColumns, Writer
from mpiinfer.results.top import top_classes

GROUP_BYTES = 2**25
_MAX_GROUP_ROWS = 2**18
_TELLING_ROWS = 16


class ParquetWriter(Writer):
    def __init__(self, columns: ResultColumns) -> None:
        if columns.numbers and columns.numbers[-1] >= 2**63:
            raise InputError(f"{columns.numbers[-1]} is too large a number for Parquet; write .csv")
        self._numbers = columns.numbers and np.array(columns.numbers, np.int64)
        self._labels = text_column(columns.labels)
        own = [pa.string()] if columns.emit == "labels" else [pa.float32()] * len(columns.labels)
        self._top = columns.top
        own = [pa.string(), pa.float32()] * columns.top if columns.top else own
        types = [pa.int64(), *columns.kept_types, *own]
        self._schema = pa.schema(zip(columns.names, types, strict=True))
        self._label_names = [
            name
            for name, kind in zip(columns.names[-len(own) :], own, strict=True)
            if kind == pa.string()
        ]

    def encode(self, batch: Batch) -> memoryview:
        start, results, kept, _ = batch
        rows = np.arange(start, start + len(results))
        keys = as_column(rows if self._numbers is None else np.take(self._numbers, rows))
        if self._top:
            ranked = zip(*(each.T for each in top_classes(results, self._top)), strict=True)
            own = [c for labels, scores in ranked for c in (self._named(labels), as_column(scores))]
        elif results.ndim == 1:
            own = [self._named(results)]
        else:
            own = list(map(as_column, results.T))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self._schema) as stream:
            stream.write_batch(pa.RecordBatch.from_arrays([keys, *kept, *own], schema=self._schema))
        return memoryview(sink.getvalue()).cast("B")

    def join(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        with pq.ParquetWriter(file, self._schema, use_dictionary=self._label_names) as writer:
            for group in self._groups(pieces):
                writer.write_table(group.combine_chunks(), len(group))

    def _named(self, labels: Results) -> Any:
        return self._labels.take(as_column(labels, labels >= 0))

    def _groups(self, pieces: Iterable[bytes]) -> Iterator[Any]:
        rest, size = pa.Table.from_batches([], self._schema), 0
        for piece in pieces:
            rest = pa.concat_tables([rest, pa.ipc.open_stream(piece).read_all()])
            if not size and len(rest) >= _TELLING_ROWS:
                size = _group_rows(rest[:_TELLING_ROWS])
            while size and len(rest) >= size:
                yield rest[:size]
                rest = rest[size:]
        if len(rest):
            yield rest


def _group_rows(first: Any) -> int:
    """Size the row groups by the first rows alone, so that how pieces fell changes no byte."""
    size = 0
    for column in first.columns:
        if pa.types.is_primitive(column.type) and not pa.types.is_null(column.type):
            size += len(first) * -(-column.type.bit_width // 8)
        else:
            size += len(repr(column.to_pylist()))
    return max(1, min(GROUP_BYTES * len(first) // size, _MAX_GROUP_ROWS))
