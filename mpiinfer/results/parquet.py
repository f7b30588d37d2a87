"""Results as Parquet. A piece is an Arrow stream, and the root cuts the row groups."""

from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mpiinfer.arrays import Results
from mpiinfer.arrow import as_column, row_bytes, text_column
from mpiinfer.errors import InputError
from mpiinfer.results.base import Batch, ResultColumns, Writer
from mpiinfer.results.top import top_classes

GROUP_BYTES = 2**25
_TEXT_WEIGHT = 4  # texts and lists are copied several times on their way to the file
_MAX_GROUP_ROWS = 2**18


class ParquetWriter(Writer):
    def __init__(self, columns: ResultColumns) -> None:
        if columns.numbers and columns.numbers[-1] >= 2**63:
            raise InputError(f"{columns.numbers[-1]} is too large a number for Parquet; write .csv")
        self._numbers = columns.numbers and np.array(columns.numbers, np.int64)
        self._labels = text_column(columns.labels)
        self._top, self._are_labels = columns.top, columns.result.is_label
        value = pa.from_numpy_dtype(columns.result.dtype)
        own = [pa.string() if self._are_labels else value] * columns.result.size
        own = [pa.string(), value] * columns.top if columns.top else own
        types = [pa.int64(), *columns.kept_types, *own]
        self._schema = pa.schema(zip(columns.names, types, strict=True))
        self._label_names = [
            name
            for name, kind in zip(columns.names[-len(own) :], own, strict=True)
            if kind == pa.string()
        ]

    def encode(self, batch: Batch) -> memoryview:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self._schema) as stream:
            stream.write_table(self.table_of(batch))
        return memoryview(sink.getvalue()).cast("B")

    def table_of(self, batch: Batch) -> Any:
        start, results, kept, _ = batch
        rows = np.arange(start, start + len(results))
        keys = as_column(rows if self._numbers is None else np.take(self._numbers, rows))
        if self._top:
            ranked = zip(*(each.T for each in top_classes(results, self._top)), strict=True)
            own = [c for labels, scores in ranked for c in (self._named(labels), as_column(scores))]
        elif self._are_labels:
            own = [self._named(results)]
        else:
            own = list(map(as_column, results.T))
        return pa.Table.from_arrays([keys, *kept, *own], schema=self._schema)

    def open(self, file: Any) -> "RowGroupWriter":
        return RowGroupWriter(
            pq.ParquetWriter(file, self._schema, use_dictionary=self._label_names)
        )

    def join(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        groups = self.open(file)
        with groups.parquet:
            for piece in pieces:
                groups.add(pa.ipc.open_stream(piece).read_all())
            groups.flush()

    def _named(self, labels: Results) -> Any:
        return self._labels.take(as_column(labels, labels >= 0))


class RowGroupWriter:
    """Cuts rows into groups by their own sizes, so that how pieces fell changes no byte."""

    def __init__(self, parquet: Any) -> None:
        self.parquet = parquet  # pyarrow's writer, which the caller closes
        self._tables: list[Any] = []
        self._rows = self._bytes = 0

    def add(self, table: Any) -> None:
        """Write the groups that these rows fill, and hold the rest."""
        ends, start = np.cumsum(_sizes_of_rows(table)), 0
        while start < len(table):
            before = int(ends[start - 1]) if start else 0
            filling = int(np.searchsorted(ends, before + GROUP_BYTES - self._bytes))
            stop = min(filling + 1, start + _MAX_GROUP_ROWS - self._rows, len(table))
            self._tables.append(table[start:stop])
            self._rows += stop - start
            self._bytes += int(ends[stop - 1]) - before
            start = stop
            if self._bytes >= GROUP_BYTES or self._rows == _MAX_GROUP_ROWS:
                self.flush()

    def flush(self) -> None:
        tables, self._tables, self._rows, self._bytes = self._tables, [], 0, 0
        if tables:
            group = pa.concat_tables(tables).combine_chunks()
            self.parquet.write_table(group, len(group))


def _sizes_of_rows(table: Any) -> NDArray[np.int64]:
    sizes, fixed = np.zeros(len(table), np.int64), 0
    for index, kind in enumerate(table.schema.types):
        if pa.types.is_floating(kind) or pa.types.is_integer(kind):
            fixed += kind.byte_width
        else:
            sizes += np.concatenate(list(map(row_bytes, table.column(index).chunks)))
    return _TEXT_WEIGHT * sizes + fixed
