"""The interface of a reader: a `Shard` is one file, and yields its rows in chunks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from mpiinfer.errors import InputError, unreadable
from mpiinfer.model.base import RowShape
from mpiinfer.model.fields import Field
from mpiinfer.model.network import Floats
from mpiinfer.rows.arrays import shape_problem
from mpiinfer.rows.block import Rows
from mpiinfer.rows.grid import Grid

ANY_WIDTH = -1  # in place of a width: open the file only to learn the shape of its rows
MAX_DECODED_BYTES = 2**30  # of a compressed chunk, or of a coordinate
MAX_ARRAY_ROWS, MAX_ROW_VALUES = 10**12, 2**26  # a small file can declare any shape
FLOAT32 = np.dtype(np.float32)

ShareOut = Callable[[Sequence[Callable[[], Any]]], list[Any]]  # runs tasks, spread over the ranks


@dataclass(frozen=True)
class ReadSpec:
    """What to take from each row: `width` values for the model, or with 0 only a true label."""

    width: int
    row_shape: tuple[int, ...] = ()
    columns: tuple[str, ...] = ()  # this and the next seven are the options of those names
    keep: tuple[str, ...] = ()
    header: str | None = None
    empty_rows: str | None = None
    comments: str | None = None
    quotes: str | None = None
    encoding: str | None = None  # of text, if it is not UTF-8
    feature_dims: tuple[str, ...] = ()
    inputs_grid: Grid | None = None  # which true labels must follow
    is_nested: bool = False  # whether the file was found by searching a folder's folders
    dataset: str = ""  # what followed a colon in the file's name
    truth: str | None = None  # the column of true labels
    classes: frozenset[str] = frozenset()  # which tell such a column from its header
    tensor_sizes: dict[str, int] = field(default_factory=dict)  # of an ONNX model's inputs
    feature_names: tuple[str, ...] = ()  # of the values of its one input
    fields: tuple[Field, ...] = ()  # the model's inputs, if their types matter
    keeps_types: bool = False  # whether it takes them so, or else as floats once they are checked
    dtype: np.dtype[Any] = FLOAT32  # for a network: the type for values that have to be converted
    by_column: bool = False  # with ANY_WIDTH: whether the model takes any columns as they are


class ChunkLimits(NamedTuple):
    rows: int  # in a chunk
    threads: int = 1
    spare_bytes: int = 0  # of memory, that a reader may use to save time


@dataclass(frozen=True)
class Selection:
    """Which of a table's columns are used."""

    names: tuple[str, ...]  # of all the file's columns; the rest are places among these
    features: tuple[int, ...]
    kept: tuple[int, ...]
    truth: tuple[int, ...]  # none or one
    is_by_position: bool = False  # whether nothing named the features
    given: int = 0  # for `by_column`: how many of the first kept columns are the model's

    @property
    def carried(self) -> tuple[int, ...]:
        return self.kept + self.truth

    def named(self, places: Sequence[int]) -> list[str]:
        return [self.names[place] for place in places]


class Shard(ABC):
    """A file of rows. It holds nothing open, so that one rank can describe it to the others."""

    count: int  # of rows, which a subclass sets
    selection: Selection | None = None  # in a format whose columns have names
    numbers: list[int] | None = None  # of its rows, if each is a file of its own
    grid: Grid | None = None  # in a format whose dimensions have names
    can_be_mapped = False
    decimal_mark = ""  # in a format whose cells are text with no type
    with_nulls: Collection[str] = ()  # for `by_column`: the columns that may have any
    row_shape = RowShape(())  # a subclass sets it when it is asked for ANY_WIDTH

    def __init__(self, path: Path, spec: ReadSpec, size: int | None = None) -> None:
        self.path, self.dtype = path, spec.dtype
        self.name, self.part = str(path), ""
        self.size = path.stat().st_size if size is None else size
        self.files = [path]
        self.notes: list[str] = []
        self.carried_types: list[Any] = []

    @abstractmethod
    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Rows]:
        """Yield these rows in order. `Inputs` cuts up any chunk that is too long."""

    @classmethod
    def load_libraries(cls, path: Path) -> None:
        """Every rank calls this first, so that none imports only after another has."""
        return None

    @classmethod
    def open_all(
        cls, files: Sequence[tuple[Path, ReadSpec]], share_out: ShareOut
    ) -> tuple[list["Shard"], list[str]]:
        """The shards in order, and any notes. Every rank calls this, but only one opens a file."""
        shards = share_out([partial(cls.open, path, spec) for path, spec in files])
        if readable := [shard for shard in shards if isinstance(shard, cls)]:
            cls.finish_opening(readable, share_out)
        return shards, []

    @classmethod
    def open(cls, path: Path, spec: ReadSpec) -> "Shard":
        try:
            return cls(path, spec)
        except NoRows:
            return EmptyShard(path, spec)
        except OSError as error:
            raise unreadable(path, error) from None

    @classmethod
    def finish_opening(cls, shards: list[Self], share_out: ShareOut) -> None:
        """Do any work that needs all the shards, or all the ranks. Every rank calls this."""
        return None

    def mapped(self, start: int, stop: int) -> Floats:
        """These rows as a memory map, if `can_be_mapped`."""
        raise NotImplementedError

    def block_around(self, row: int) -> tuple[int, int]:
        """The rows that can be reached only by decoding from the first of them."""
        return row, row + 1

    def check_array(self, shape: tuple[int, ...], dtype: np.dtype[Any], spec: ReadSpec) -> None:
        """For a format that holds one array: refuse a shape or a type that does not suit."""
        try:
            self._check_array(shape, dtype, spec)
        except InputError:
            if shape[:1] == (0,):
                raise NoRows from None
            raise

    def _check_array(self, shape: tuple[int, ...], dtype: np.dtype[Any], spec: ReadSpec) -> None:
        if shape and (shape[0] > MAX_ARRAY_ROWS or math.prod(shape[1:]) > MAX_ROW_VALUES):
            raise InputError(
                f"{self.name}: declares {shape[0]:,} rows of {math.prod(shape[1:]):,} values, past "
                f"the limit of {MAX_ARRAY_ROWS:,} of {MAX_ROW_VALUES:,}; check its shape"
            )
        if not spec.width:
            if not shape or any(size != 1 for size in shape[1:]) or dtype.kind not in "biufUSO":
                raise InputError(
                    f"{self.name}: holds {dtype} values of shape {shape}; "
                    "give one true label a row, as a class's name or index"
                )
            return
        if spec.width == ANY_WIDTH:
            self.row_shape = RowShape(shape[1:])
            return
        if text := next((each.name for each in spec.fields if each.is_text), None):
            if dtype.kind not in "USO" or not all(each.is_text for each in spec.fields):
                raise InputError(
                    f"{self.name}: holds {dtype} values, but the model's input {text[:60]!r} takes "
                    "text; save the rows as CSV or Parquet, with a column for each input"
                )
        elif dtype.kind not in "biuf":
            raise InputError(f"{self.name}: holds {dtype} values; save real numbers")
        if problem := shape_problem(shape, spec.width, spec.row_shape):
            raise InputError(f"{self.name}: has {problem}")
        if FLOAT32 not in ([each.dtype for each in spec.fields] or [spec.dtype]):
            return
        if not np.can_cast(dtype, np.float32):
            self.notes.append(f"{dtype.name} values were rounded to fp32")
        elif dtype.name == "float16":
            self.notes.append("float16 values were converted to fp32")


class NoRows(Exception):
    """A reader raises this for a file that holds too little even to be described."""


class EmptyShard(Shard):
    """Stands for such a file. Spark and its kin write one for a task that got no rows."""

    count = 0

    def __init__(self, path: Path, spec: ReadSpec) -> None:
        super().__init__(path, spec)
        self.notes.append("holds no rows")

    def read(self, start: int, stop: int, limits: ChunkLimits) -> Iterator[Rows]:
        return iter(())


def cut_short(path: Path) -> InputError:
    return InputError(
        f"{path}: it changed during the job, or differs between hosts; "
        "run the job again once it is whole"
    )


def require_decodable(place: str, shape: Sequence[int] | None, dtype: np.dtype[Any]) -> None:
    """For what has to be in memory whole."""
    if shape and (size := math.prod(shape) * dtype.itemsize) > MAX_DECODED_BYTES:
        raise InputError(
            f"{place}: {size / 2**30:,.1f} GiB of it must be read at once, past the limit of "
            f"{MAX_DECODED_BYTES >> 30} GiB for a chunk or a coordinate; save it in smaller pieces"
        )
