"""Parquet files, a row group at a time, in bounded memory however wide and long that is."""

import tempfile
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mpiinfer.arrow import as_column, as_rows, as_values
from mpiinfer.errors import InputError, ReadError
from mpiinfer.graph import RowShape
from mpiinfer.readers.base import ANY_WIDTH, Chunk, ChunkLimits, ReadSpec
from mpiinfer.readers.table import TableShard, select, wrong_width
from mpiinfer.readers.typed import field_of_each_value, typed_rows
from mpiinfer.typed_rows import Rows

# A column that is being read holds its dictionary and its pages: up to 3 MB, as pyarrow writes it.
OPEN_COLUMN_BYTES = 96 * 2**20
_COLUMNS_PER_READER = 8
_MAX_THREADS = 4  # each keeps memory of its own
_BATCH_BYTES, _MAX_BATCH_ROWS = 12 * 2**20, 2**16
_TEXTS = (pa.string(), pa.large_string())
_PEEKED_ROWS = 64
_ELEMENT_BYTES = 16  # a list's, while it is decoded


class ParquetShard(TableShard):
    def __init__(self, path: Path, spec: ReadSpec) -> None:
        super().__init__(path, spec)
        with self._opened() as file:
            schema, metadata = file.schema_arrow, file.metadata
        sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        self._edges = [0, *accumulate(sizes)]
        self.count = self._edges[-1]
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
        lists = [field.name for field in schema if hasattr(field.type, "value_field")]
        self.selection = chosen = select(path, schema.names, spare, spec, lists)
        self._fields = spec.fields
        self._types = dict(zip(schema.names, map(_plain_type, schema.types), strict=True))
        for name in chosen.named(chosen.features + chosen.carried):
            if len(schema.get_all_field_indices(name)) > 1:
                raise InputError(f"{path}: two columns are named {name!r}; rename one")
        if any(kind.num_fields for kind in self.types_of(chosen.truth)):
            raise InputError(f"{path}: a true label is a list there; give a class's name or index")
        if spec.width == ANY_WIDTH:
            widths = {n: self._first_length(n) for n in chosen.named(chosen.features) if n in lists}
            total = len(chosen.features) - len(widths) + sum(widths.values())
            self.row_shape = RowShape((total,), widths)
        else:
            self._list_widths = self._check_features(spec)

    def types_of(self, places: tuple[int, ...]) -> list[Any]:
        return [self._types[name] for name in self.selection.named(places)]

    def block_around(self, row: int) -> tuple[int, int]:
        group = bisect_right(self._edges, row) - 1
        return self._edges[group], self._edges[group + 1]

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Chunk]:
        chosen = self.selection
        features, carried = chosen.named(chosen.features), chosen.named(chosen.carried)
        names = [name for name in dict.fromkeys(features + carried) if name not in self._ranges]
        names = names or [next(iter(self._types))]  # any column will give the batches
        # As codes, a category is decoded once and not for each row.
        texts = [n for n in features if self._types[n] in _TEXTS and n not in carried]
        with self._opened(texts) as file:
            try:
                while start < stop:
                    group = bisect_right(self._edges, start) - 1
                    first, end = self._edges[group], min(stop, self._edges[group + 1])
                    span = start - first, end - first
                    for columns in _read_group(file, group, names, *span, limits.threads):
                        count = len(columns[names[0]])
                        for name, (origin, step) in self._ranges.items():
                            columns[name] = as_column(
                                origin + step * np.arange(start, start + count)
                            )
                        typed = zip(carried, self.carried_types, strict=True)
                        yield Chunk(
                            self._rows({name: columns[name] for name in features}, start, count),
                            [self._as_type(name, columns[name], kind) for name, kind in typed],
                        )
                        start += count
                    if start != end:
                        return
            except (pa.ArrowException, OSError) as error:
                raise self._damaged(error, f" near row {start:,}") from None

    def _opened(self, coded: list[str] | None = None) -> Any:
        self.path.open("rb").close()  # for the system's own error
        try:
            return pq.ParquetFile(
                pa.OSFile(bytes(self.path)),
                read_dictionary=coded,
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

    def _first_length(self, name: str) -> int:
        with self._opened() as file:
            try:
                for batch in file.iter_batches(_PEEKED_ROWS, columns=[name]):
                    if lengths := batch[0].value_lengths().drop_null():
                        return int(lengths[0].as_py())
            except (pa.ArrowException, OSError) as error:
                raise self._damaged(error, "") from None
        return 0

    def _check_features(self, spec: ReadSpec) -> dict[str, int]:
        """The width of each feature that is a list."""
        widths: dict[str, int] = {}
        names = self.selection.named(self.selection.features)
        sizes = list(spec.tensor_sizes.values())
        fields, place = field_of_each_value(spec.fields), 0
        for index, name in enumerate(names):
            kind, field = self._types[name], fields[place] if place < len(fields) else None
            if hasattr(kind, "value_field"):
                own = sizes[index] if len(names) == len(sizes) > 1 else 0
                widths[name], kind = getattr(kind, "list_size", own), kind.value_type
            place += widths.get(name, 1) or max(1, spec.width - place - len(names[index + 1 :]))
            if field and field.is_text:
                if "string" not in str(kind) and not pa.types.is_null(kind):
                    raise InputError(
                        f"{self.path}: column {name!r} holds {self._types[name]}, but the model's "
                        f"input {field.name[:60]!r} takes text; save that column as text"
                    )
            elif not _is_number(kind):
                raise InputError(
                    f"{self.path}: column {name!r} holds {self._types[name]}, and not numbers; "
                    "name it with --keep, or the features with --columns"
                )
            is_rounded = not field or field.dtype == np.float32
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
        return widths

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
                self._unlisted(name, column, start) if name in self._list_widths else column
                for name, column in columns.items()
            ]
            return typed_rows(self._fields, values, count)
        if not self._list_widths:
            return as_rows(list(columns.values()), count)
        parts = [
            self._unlisted(name, column, start)
            if name in self._list_widths
            else as_rows([column], count)
            for name, column in columns.items()
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _unlisted(self, name: str, column: Any, start: int) -> NDArray[Any]:
        width = self._list_widths[name]
        lengths = as_rows([column.value_lengths()], len(column))[:, 0]
        is_there = ~np.isnan(lengths)
        if (odd := np.flatnonzero(is_there & (lengths != width))).size:
            raise InputError(
                f"{self.path}, row {start + odd[0]:,}: {name!r} holds {lengths[odd[0]]:.0f} "
                f"values, but the model needs {width:,} from it; check the row, and --columns"
            )
        if self._fields:
            found = as_values(column.flatten()).reshape(-1, width)
            if is_there.all():
                return found
            typed = np.ma.masked_array(np.zeros((len(column), width), found.dtype), mask=True)
            typed[is_there] = found
            return typed
        rows = np.full((0 if is_there.all() else len(column), width), np.nan, np.float32)
        if values := column.flatten():
            found = as_rows([values], len(values)).reshape(-1, width)
            if is_there.all():
                return found
            with np.errstate(over="ignore"):
                rows[is_there] = found
        return rows


def _plain_type(kind: Any) -> Any:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _is_number(kind: Any) -> bool:
    tests = ("is_integer", "is_floating", "is_decimal", "is_boolean", "is_null")
    return any(getattr(pa.types, test)(kind) for test in tests)


def _read_group(
    file: Any, group: int, names: list[str], start: int, stop: int, threads: int
) -> Iterator[dict[str, Any]]:
    """Yield these rows in batches. Columns too large to hold open go through a temporary file."""
    facts = file.metadata.row_group(group)
    row_bytes = max(facts.total_byte_size // facts.num_rows, _decoded_bytes(facts))
    size = max(1, min(_BATCH_BYTES // row_bytes, _MAX_BATCH_ROWS))
    step = len(names) if 3 * facts.total_byte_size < OPEN_COLUMN_BYTES else _COLUMNS_PER_READER
    readers, spill_file, used = [], None, pa.total_allocated_bytes()
    pa.set_cpu_count(min(threads, _MAX_THREADS))
    with ExitStack() as files:
        for part in (names[at : at + step] for at in range(0, len(names), step)):
            batches = file.iter_batches(size, [group], part, use_threads=threads > 1)
            batches = _within(batches, start, stop)
            if pa.total_allocated_bytes() - used > OPEN_COLUMN_BYTES:
                spill_file = spill_file or _SpillFile(files)
                readers.append(spill_file.spill(batches))
            else:
                readers.append(chain([next(batches)], batches))  # which opens the columns
        for parts in zip(*readers, strict=True):
            yield {
                name: column
                for batch in parts
                for name, column in zip(batch.schema.names, batch.columns, strict=True)
            }


def _decoded_bytes(group: Any) -> int:
    """The size of a decoded row, which on disk may take next to nothing."""
    counts = (group.column(index).num_values for index in range(group.num_columns))
    rows = int(group.num_rows)
    return sum(4 if count == rows else _ELEMENT_BYTES * count // rows for count in counts)


def _within(batches: Iterator[Any], start: int, stop: int) -> Iterator[Any]:
    """Keep only these rows, since pyarrow cannot start in the middle of a group."""
    row = 0
    for batch in batches:
        if row + len(batch) > start:
            yield batch[max(0, start - row) : stop - row]
        row += len(batch)
        if row >= stop:
            return


class _SpillFile:
    """One temporary file, for any number of streams."""

    def __init__(self, files: ExitStack) -> None:
        with _needing_room():
            file = files.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        path = f"/proc/self/fd/{file.fileno()}"  # so that pyarrow needs no Python to reach it
        self._sink, self._source = (files.enter_context(pa.OSFile(path, mode)) for mode in "wr")

    def spill(self, batches: Iterator[Any]) -> Iterator[Any]:
        first, start = next(batches), self._sink.tell()
        writer = pa.ipc.new_stream(self._sink, first.schema)
        for batch in chain([first], batches):
            with _needing_room():
                writer.write_batch(batch)
        return chain(pa.ipc.open_stream(self._source.get_stream(start, self._sink.tell() - start)))


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ReadError(
            f"a large Parquet row group needs room for its columns in a temporary file ({error}); "
            "point TMPDIR at a larger disk, or save the file with smaller row groups"
        ) from None
