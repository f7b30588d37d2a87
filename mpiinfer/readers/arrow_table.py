"""What Parquet and JSON Lines share: typed Arrow columns, with lists and structs, as rows."""

import math
from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.model.base import RowShape
from mpiinfer.readers import lists
from mpiinfer.readers.base import ANY_WIDTH, NoRows, ReadSpec
from mpiinfer.readers.table import TableShard, wrong_width
from mpiinfer.readers.typed import field_of_each_value, typed_rows
from mpiinfer.rows.arrays import shape_problem
from mpiinfer.rows.arrow import as_rows, is_text_or_bytes
from mpiinfer.rows.block import Rows
from mpiinfer.support.formatting import some_of

ColumnPath = tuple[str, ...]  # a column's name, and then those of any fields within it


def column_at(batch: Any, path: ColumnPath) -> Any:
    column = batch.column(path[0])
    for name in path[1:]:  # flatten gives a field the nulls of its struct
        column = column.flatten()[column.type.get_field_index(name)]
    return column


class ArrowShard(TableShard):
    @abstractmethod
    def _first_batches(self, name: str) -> Iterator[Any]:
        """From the start, with at least this column."""

    def _column_type(self, field: Any) -> Any:
        return field.type

    def _choose_among(self, schema: Any, spare: Collection[int], spec: ReadSpec) -> None:
        self._fields = spec.fields
        self._list_shapes: dict[str, tuple[int, ...]] = {}
        self._types = {field.name: self._column_type(field) for field in schema}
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
        names = (name for name in chosen.named(chosen.features) if name in self._types)
        texts = tuple(name for name in names if is_text_or_bytes(self._types[name]))
        shape = self._axes_of(*shapes.popitem()) if is_one_array else (total,)
        self.row_shape = RowShape(shape, widths, texts)

    def _add_fields(self, path: ColumnPath, kind: Any) -> None:
        for field in kind if pa.types.is_struct(kind) else ():
            if (name := ".".join(inner := (*path, field.name))) not in self._types:
                self._types[name], self._paths[name] = self._column_type(field), inner
                self._add_fields(inner, field.type)

    def type_of(self, name: str) -> Any:
        return self._types[name]

    def _chunk(self, columns: dict[str, Any], start: int, count: int) -> Rows:
        chosen = self.selection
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

    def _shape_of(self, name: str) -> tuple[int, ...]:
        """The lengths of a column's lists, as its type or else its first row has them."""
        declared, _ = lists.declared_shape(self._types[name])
        for batch in () if all(declared) or not self.count else self._first_batches(name):
            if all(shape := lists.first_shape(column_at(batch, self._paths.get(name, (name,))))):
                return shape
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
                    "name it with --keep, or the features with --columns; or turn it into numbers "
                    "in a Python model, FILE.py:NAME"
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
