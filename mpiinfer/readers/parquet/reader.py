"""A Parquet file's columns as rows, a row group at a time."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mpiinfer.errors import InputError
from mpiinfer.readers.arrow_table import ArrowShard, ColumnPath, column_at
from mpiinfer.readers.base import ChunkLimits, NoRows, ReadSpec
from mpiinfer.readers.parquet import kept
from mpiinfer.readers.parquet.groups import read_group
from mpiinfer.rows.arrow import as_column, is_text_or_bytes, row_bytes
from mpiinfer.rows.block import Rows
from mpiinfer.support.formatting import some_of

_TEXTS = (pa.string(), pa.large_string())
_LONG_TEXT_BYTES = 2**10
_PEEKED_ROWS = 64


class ParquetShard(ArrowShard):
    def __init__(self, path: Path, spec: ReadSpec) -> None:
        super().__init__(path, spec)
        self._int96_unit = "us"  # which Spark writes, and reads
        with self._opened() as file:
            schema, metadata = file.schema_arrow, file.metadata
        sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        self._edges = [0, *accumulate(sizes)]
        self.count = self._edges[-1]
        try:
            self._choose_columns(schema, metadata, spec)
        except InputError:
            if not self.count:
                raise NoRows from None
            raise
        carried = self.selection.named(self.selection.carried)
        if names := sorted(kept.int96_columns(metadata) & {*carried} & {*schema.names}):
            self._choose_int96_unit(names)

    def _choose_int96_unit(self, names: list[str]) -> None:
        try:
            with self._opened(unit="us") as coarse, self._opened(unit="ns") as fine:
                needs, schema = kept.int96_needs(coarse, fine, names), fine.schema_arrow
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error, "") from None
        if len(needs) > 1:
            raise InputError(
                f"{self.path}: its timestamps ({some_of(names)}) have nanoseconds and also years "
                "outside 1677 to 2262, which no type of the results holds; keep another column"
            )
        if "ns" in needs:
            self._int96_unit = "ns"
            self._types |= {field.name: kept.type_of(field) for field in schema}

    def _choose_columns(self, schema: Any, metadata: Any, spec: ReadSpec) -> None:
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        # pandas saves an index of evenly spaced integers as its first value and its step.
        self._ranges = {
            entry["name"]: (entry["start"], entry["step"])
            for entry in index
            if isinstance(entry, dict)
            and isinstance(entry["name"], str)
            and entry["name"] not in schema.names
            and len(range(entry["start"], entry["stop"], entry["step"])) == self.count  # or stale
        }
        schema = pa.schema([*schema, *((name, pa.int64()) for name in self._ranges)])
        spare = {p for p, name in enumerate(schema.names) if name in (*index, *self._ranges)}
        self._choose_among(schema, spare, spec)
        if spec.by_column:
            self.with_nulls = {*self.with_nulls, *_with_nulls(metadata)}

    def _column_type(self, field: Any) -> Any:
        return kept.type_of(field)

    def block_around(self, row: int) -> tuple[int, int]:
        group = bisect_right(self._edges, row) - 1
        return self._edges[group], self._edges[group + 1]

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Rows]:
        chosen = self.selection
        features, carried = chosen.named(chosen.features), chosen.named(chosen.carried)
        unread = {*self._ranges, *self._keys}
        names = [name for name in dict.fromkeys(features + carried) if name not in unread]
        names = names or [next(iter(self._types))]  # any column will give the batches
        paths = {name: self._paths.get(name, (name,)) for name in names}
        # As codes, a category is decoded once and not for each row.
        texts = [n for n in features if self._types.get(n) in _TEXTS and n not in carried]
        kept_texts = [n for n in names if n in carried and is_text_or_bytes(self._types[n])]
        with self._opened(texts) as file:
            try:
                while start < stop:
                    group = bisect_right(self._edges, start) - 1
                    first, end = self._edges[group], min(stop, self._edges[group + 1])
                    span = start - first, end - first
                    longest = self._longest_texts(file, group, {n: paths[n] for n in kept_texts})
                    if longest > _LONG_TEXT_BYTES:  # then so were the pages that it read
                        pa.default_memory_pool().release_unused()
                    for columns in read_group(file, group, paths, span, longest, limits):
                        count = len(columns[names[0]])
                        yield self._chunk(columns, start, count)
                        start += count
                    if start != end:
                        return
            except (pa.ArrowException, OSError) as error:
                raise self._damaged(error, f" near row {start:,}") from None

    def _chunk(self, columns: dict[str, Any], start: int, count: int) -> Rows:
        for name, (origin, step) in self._ranges.items():
            columns[name] = as_column(origin + step * np.arange(start, start + count))
        return super()._chunk(columns, start, count)

    def _longest_texts(self, file: Any, group: int, paths: dict[str, ColumnPath]) -> int:
        """From their dictionaries. On disk, a long text that repeats takes next to nothing."""
        if not paths:
            return 0
        with self._opened(list(paths), file.metadata) as coded:
            first = next(coded.iter_batches(1, [group], list(paths), use_threads=False))
        columns = (column_at(first, path) for path in paths.values())
        return sum(int(row_bytes(getattr(c, "dictionary", c)).max(initial=0)) for c in columns)

    def _opened(self, coded: list[str] | None = None, metadata: Any = None, unit: str = "") -> Any:
        self.path.open("rb").close()  # for the system's own error
        try:
            return pq.ParquetFile(
                pa.OSFile(bytes(self.path)),
                metadata=metadata,
                read_dictionary=coded,
                coerce_int96_timestamp_unit=unit or self._int96_unit,
                pre_buffer=False,
                buffer_size=2**16,
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error, "") from None

    def _damaged(self, error: Exception, place: str) -> Exception:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            return error
        text = " ".join(str(error).split())[:200]
        return InputError(f"{self.path}: not a whole Parquet file{place} ({text}); save it again")

    def _first_batches(self, name: str) -> Iterator[Any]:
        with self._opened() as file:
            try:
                yield from file.iter_batches(_PEEKED_ROWS, columns=[name])
            except (pa.ArrowException, OSError) as error:
                raise self._damaged(error, "") from None


def _with_nulls(metadata: Any) -> Iterator[str]:
    """The columns of whole numbers or truth values that may have any, by their statistics."""
    for index in range(metadata.num_columns):
        column = metadata.schema.column(index)
        if column.max_definition_level and column.physical_type in ("INT32", "INT64", "BOOLEAN"):
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            found = (group.column(index).statistics for group in groups if group.num_rows)
            if any(not each or not each.has_null_count or each.null_count for each in found):
                yield column.path
