"""A Parquet file's columns as rows, a row group at a time."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.model.base import RowShape
from mpiinfer.readers.base import ANY_WIDTH, ChunkLimits, NoRows, ReadSpec
from mpiinfer.readers.parquet import kept, lists
from mpiinfer.readers.parquet.groups import ColumnPath, column_at, read_group
from mpiinfer.readers.table import TableShard, wrong_width
from mpiinfer.readers.typed import field_of_each_value, typed_rows
from mpiinfer.rows.arrays import shape_problem
from mpiinfer.rows.arrow import as_column, as_rows, is_text_or_bytes, row_bytes
from mpiinfer.rows.block import Rows
from mpiinfer.support.formatting import some_of

_TEXTS = (pa.string(), pa.large_string())
_LONG_TEXT_BYTES = 2**10
_PEEKED_ROWS = 64


class ParquetShard(TableShard):
    def __init__(self, path: Path, spec: ReadSpec) -> None:
        super().__init__(path, spec)
        self._int96_unit = "us"  # which Spark writes, and reads
        with self._opened() as file:
            schema, metadata = file.schema_arrow, file.metadata
        sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        self._edges = [0, *accumulate(sizes)]
        self.count = self._edges[-1]
        self._fields = spec.fields
        try:
            self._choose_columns(schema, spec)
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

    def _choose_columns(self, schema: Any, spec: ReadSpec) -> None:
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
        self._types = {field.name: kept.type_of(field) for field in schema}
        self._paths: dict[str, ColumnPath] = {}  # of the fields of structs
        for field in schema:
            self._add_fields((field.name,), field.type)
        listed = [name for name, kind in self._types.items() if lists.is_list(kind)]
        self.select(schema.names, spare, spec, listed, list(self._paths))
        chosen = self.selection
        for name in chosen.named(chosen.features + chosen.carried):
            if len(schema.get_all_field_indices(name)) > 1:
                raise InputError(f"{self.path}: two columns are named {name!r}; rename one")
        if any(self._types.get(name, pa.null()).num_fields for name in chosen.named(chosen.truth)):
            raise InputError(
                f"{self.path}: a true label is a list there; give a class's name or index"
            )
        if spec.width != ANY_WIDTH:
            self._list_shapes = self._check_features(spec)
            return
        shapes = {n: self._shape_of(n) for n in chosen.named(chosen.features) if n in listed}
        widths = {name: math.prod(shape) for name, shape in shapes.items()}
        if not (self.count or all(widths.values())):
            raise NoRows
        total = len(chosen.features) - len(widths) + sum(widths.values())
        is_one_array = len(shapes) == len(chosen.features) == 1
        self.row_shape = RowShape(
            self._axes_of(*shapes.popitem()) if is_one_array else (total,), widths
        )

    def _add_fields(self, path: ColumnPath, kind: Any) -> None:
        for field in kind if pa.types.is_struct(kind) else ():
            if (name := ".".join(inner := (*path, field.name))) not in self._types:
                self._types[name], self._paths[name] = kept.type_of(field), inner
                self._add_fields(inner, field.type)

    def type_of(self, name: str) -> Any:
        return self._types[name]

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
        chosen = self.selection
        for name, (origin, step) in self._ranges.items():
            columns[name] = as_column(origin + step * np.arange(start, start + count))
        features = {
            name: self.key_column(name, count) if name in self._keys else columns[name]
            for name in chosen.named(chosen.features)
        }
        carried = [
            self.key_column(name, count, kind)
            if name in self._keys
            else self._as_type(name, columns[name], kind)
            for name, kind in zip(chosen.named(chosen.carried), self.carried_types, strict=True)
        ]
        return replace(self._rows(features, start, count), carried=carried)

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

    def _shape_of(self, name: str) -> tuple[int, ...]:
        """The lengths of a column's lists, as its type or else its first row has them."""
        declared, _ = lists.declared_shape(self._types[name])
        if all(declared) or not self.count:
            return declared
        with self._opened() as file:
            try:
                for batch in file.iter_batches(_PEEKED_ROWS, columns=[name]):
                    column = column_at(batch, self._paths.get(name, (name,)))
                    if all(shape := lists.first_shape(column)):
                        return shape
            except (pa.ArrowException, OSError) as error:
                raise self._damaged(error, "") from None
        return declared

    def _axes_of(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A tensor is stored as one list, and its type has its axes."""
        kind = self._types[name]
        order = getattr(kind, "permutation", None) or []
        if order != sorted(order):
            raise InputError(
                f"{self.path}: the tensors in {name!r} have permuted axes; "
                "save them in C order, from numpy.ascontiguousarray"
            )
        return tuple(getattr(kind, "shape", shape))

    def _check_features(self, spec: ReadSpec) -> dict[str, tuple[int, ...]]:
        """The shape of each feature that is a list."""
        widths: dict[str, int] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        names = self.selection.named(self.selection.features)
        sizes = list(spec.tensor_sizes.values())
        fields, place = field_of_each_value(spec.fields), 0
        for index, name in enumerate(names):
            field = fields[place] if place < len(fields) else None
            if name in self._keys:
                self.take_key_as_feature(name, field)
                place += 1
                continue
            if lists.is_list(kind := self._types[name]):
                shape, kind = lists.declared_shape(kind)
                shapes[name] = shape = self._shape_of(name) if len(shape) > 1 else shape
                own = sizes[index] if len(names) == len(sizes) > 1 else 0
                widths[name] = math.prod(shape) or own
                axes = self._axes_of(name, shape)
                if len(names) == 1 < len(axes) and all(axes):
                    problem = shape_problem((self.count, *axes), spec.width, spec.row_shape)
                    if problem:
                        raise InputError(f"{self.path}: column {name!r} has {problem}")
            place += widths.get(name, 1) or max(1, spec.width - place - len(names[index + 1 :]))
            if field and field.is_text:
                if "string" not in str(kind) and not pa.types.is_null(kind):
                    raise InputError(
                        f"{self.path}: column {name!r} holds {self._types[name]}, but the model's "
                        f"input {field.name[:60]!r} takes text; save that column as text"
                    )
            elif pa.types.is_struct(self._types[name]):
                inner = [each for each in self._paths if each.startswith(f"{name}.")]
                raise InputError(
                    f"{self.path}: column {name!r} is a struct; name its fields with --columns, "
                    f"among {some_of(inner, 8)}, or the column with --keep"
                )
            elif not _is_number(kind):
                raise InputError(
                    f"{self.path}: column {name!r} holds {self._types[name]}, and not numbers; "
                    "name it with --keep, or the features with --columns"
                )
            is_rounded = (field.dtype if field else spec.dtype) == np.float32
            if kind in (pa.float64(), pa.int64()) and is_rounded and not self.notes:
                self.notes.append("64-bit values were rounded to fp32")
        free = [name for name, width in widths.items() if not width]
        found = len(names) - len(widths) + sum(widths.values())
        if len(free) > 1:
            raise InputError(
                f"{self.path}: {free[0]!r} and {free[1]!r} are both lists of no fixed length; "
                "pick one with --columns, or save them as fixed-size lists"
            )
        if free and found < spec.width:
            widths[free[0]] = spec.width - found
        elif found != spec.width or free:
            raise wrong_width(self.path, self.selection, found + len(free), spec)
        # A column with no whole row to go by has its width all at the first level.
        return {
            name: shape if all(shape) else (widths[name], *[1] * (len(shape) - 1))
            for name, shape in shapes.items()
        }

    def _as_type(self, name: str, column: Any, kind: Any) -> Any:
        try:
            return column if column.type == kind else column.cast(kind)
        except pa.ArrowException as error:
            raise InputError(
                f"{self.path}: column {name!r} is {kind} in another shard, which cannot hold its "
                f"values ({error}); save the shards with one schema"
            ) from None

    def _rows(self, columns: dict[str, Any], start: int, count: int) -> Rows:
        if self._fields:
            values = [
                self._unlisted(name, column, start) if name in self._list_shapes else column
                for name, column in columns.items()
            ]
            return typed_rows(self._fields, values, count)
        if not self._list_shapes:
            return Rows.of(as_rows(list(columns.values()), count, self.dtype))
        parts = [
            self._unlisted(name, column, start)
            if name in self._list_shapes
            else as_rows([column], count, self.dtype)
            for name, column in columns.items()
        ]
        return Rows.of(parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1))

    def _unlisted(self, name: str, column: Any, start: int) -> NDArray[Any]:
        try:
            dtype = None if self._fields else self.dtype
            return lists.flattened(column, self._list_shapes[name], dtype)
        except lists.OddLength as odd:
            raise InputError(
                f"{self.path}, row {start + odd.row:,}: {name!r} holds {odd.found} values, but "
                f"the model needs {odd.expected:,} from it; check the row, and --columns"
            ) from None


def _is_number(kind: Any) -> bool:
    tests = ("is_integer", "is_floating", "is_decimal", "is_boolean", "is_null")
    return any(getattr(pa.types, test)(kind) for test in tests)
