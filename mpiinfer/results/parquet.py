"""Results as Parquet. A piece is an Arrow stream, and the root cuts the row groups."""

from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.results.base import Batch, ResultColumns, Writer
from mpiinfer.results.records import nested_columns
from mpiinfer.results.top import top_classes
from mpiinfer.rows.arrays import Results, joined_columns, transpose_into
from mpiinfer.rows.arrow import as_column, as_rows, as_values, row_bytes, text_column

GROUP_BYTES = 2**25
_TEXT_WEIGHT = 4  # texts and lists are copied several times on their way to the file
_MAX_GROUP_ROWS = 2**18
# pyarrow holds 600 bytes for each column of each group until the end, so a wide table has few.
_MIN_COLUMN_BYTES, _MAX_GROUP_BYTES = 2**13, 160 * 2**20
_MANY_COLUMNS = 2**12


class ParquetWriter(Writer):
    def __init__(self, columns: ResultColumns) -> None:
        if columns.numbers and columns.numbers[-1] >= 2**63:
            raise InputError(f"{columns.numbers[-1]} is too large a number for Parquet; write .csv")
        self._numbers = columns.numbers and np.array(columns.numbers, np.int64)
        self._labels = text_column(columns.labels)
        self._top, self._are_labels = columns.top, columns.result.is_label
        self._records = records = columns.result.records
        value = pa.null() if records else pa.from_numpy_dtype(columns.result.dtype)
        own = [pa.string() if self._are_labels else value] * columns.result.size
        own = [pa.string(), value] * columns.top if columns.top else own
        if records:
            own = [each.type for each in nested_columns(columns.result.empty(0), records)]
        types = [pa.int64(), *columns.kept_types, *own]
        self._schema = pa.schema(zip(columns.names, types, strict=True))
        self._label_names = [
            name
            for name, kind in zip(columns.names[-len(own) :], own, strict=True)
            if kind == pa.string()
        ]
        # Until they are written, scores are one column of lists: many short ones cost far more.
        self._scores = 0 if self._top or self._are_labels or records else len(own)
        self._piece_schema = self._schema
        if self._scores:
            others = list(self._schema)[: -self._scores]
            self._piece_schema = pa.schema([*others, ("", pa.list_(value, self._scores))])

    def encode(self, batch: Batch) -> memoryview:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self._piece_schema) as stream:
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
        elif self._records:
            own = nested_columns(results, self._records)
        else:
            own = [_as_lists(results)]
        return pa.Table.from_arrays([keys, *kept, *own], schema=self._piece_schema)

    def open(self, file: Any) -> "RowGroupWriter":
        has_statistics = self._scores < _MANY_COLUMNS or self._schema.names[: -self._scores]
        parquet = pq.ParquetWriter(
            file, self._schema, use_dictionary=self._label_names, write_statistics=has_statistics
        )
        return RowGroupWriter(parquet, self._scores)

    def join(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        groups = self.open(file)
        with groups.parquet:
            for piece in pieces:
                groups.add(self._read(piece))
            groups.flush()

    def _read(self, piece: bytes) -> Any:
        table = pa.ipc.open_stream(piece).read_all()
        if table.schema == self._piece_schema:
            return table
        columns = [column.combine_chunks() for column in table.columns]
        if self._scores and not columns[-1].type.num_fields:  # from 0.1.0, with one for each score
            scores = as_rows(columns[-self._scores :], len(table), np.float32)
            columns[-self._scores :] = [_as_lists(scores)]
        # A stream does not give back every extension type.
        return pa.table(columns, self._piece_schema.names).cast(self._piece_schema)

    def _named(self, labels: Results) -> Any:
        return self._labels.take(as_column(labels, labels >= 0))


def _as_lists(scores: Results) -> Any:
    return pa.FixedSizeListArray.from_arrays(as_column(scores.ravel()), scores.shape[1])


class RowGroupWriter:
    """Cuts rows into groups by their own sizes, so that how pieces fell changes no byte."""

    def __init__(self, parquet: Any, scores: int) -> None:
        """With `scores`, a table's last column has lists of so many, which become columns."""
        self.parquet = parquet  # pyarrow's writer, which the caller closes
        self._most = max(GROUP_BYTES, min(scores * _MIN_COLUMN_BYTES, _MAX_GROUP_BYTES))
        dtype = np.dtype(parquet.schema.types[-1].to_pandas_dtype() if scores else "f4")
        rows = min(self._most // max(1, scores * dtype.itemsize) + 1, _MAX_GROUP_ROWS)
        self._scores = np.empty((scores, rows), dtype)  # by column
        self._others: list[list[Any]] = []
        self._rows = self._bytes = 0

    def add(self, table: Any) -> None:
        """Write the groups that these rows fill, and hold the rest."""
        sizes = _sizes_of_rows(
            table.remove_column(table.num_columns - 1) if len(self._scores) else table
        )
        ends, start = np.cumsum(sizes + self._scores[:, 0].nbytes), 0
        while start < len(table):
            before = int(ends[start - 1]) if start else 0
            filling = int(np.searchsorted(ends, before + self._most - self._bytes))
            stop = min(filling + 1, start + _MAX_GROUP_ROWS - self._rows, len(table))
            self._hold(table[start:stop])
            self._bytes += int(ends[stop - 1]) - before
            start = stop
            if self._bytes >= self._most or self._rows == _MAX_GROUP_ROWS:
                self.flush()

    def flush(self) -> None:
        others, rows = self._others, self._rows
        self._others, self._rows, self._bytes = [], 0, 0
        if rows:
            columns = [*joined_columns(others), *map(as_column, self._scores[:, :rows])]
            self.parquet.write_table(
                pa.Table.from_arrays(columns, schema=self.parquet.schema), rows
            )

    def _hold(self, table: Any) -> None:
        """As copies, since any part of a piece would keep all of it in memory."""
        columns = table.columns
        if len(self._scores):
            scores = as_values(columns.pop().chunk(0).flatten()).reshape(len(table), -1)
            transpose_into(self._scores[:, self._rows : self._rows + len(table)], scores)
        self._others.append([pa.concat_arrays(column.chunks) for column in columns])
        self._rows += len(table)


def _sizes_of_rows(table: Any) -> NDArray[np.int64]:
    sizes, fixed = np.zeros(len(table), np.int64), 0
    for index, kind in enumerate(table.schema.types):
        if pa.types.is_floating(kind) or pa.types.is_integer(kind):
            fixed += kind.byte_width
        else:
            sizes += np.concatenate(list(map(row_bytes, table.column(index).chunks)))
    return _TEXT_WEIGHT * sizes + fixed
