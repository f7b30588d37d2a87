"""What all formats of input have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpiinfer.arrays import shape_problem
from mpiinfer.data.options import TableOptions
from mpiinfer.errors import InputError

if TYPE_CHECKING:
    from mpiinfer.data.columns import Selection


@dataclass(frozen=True)
class Wanted:
    """What to take from each row: `width` values for the model, or with 0 only a true label."""

    width: int
    row_shape: tuple[int, ...] = ()
    table: TableOptions = field(default_factory=TableOptions)
    truth: str | None = None  # the column of true labels
    classes: frozenset[str] = frozenset()  # which tell such a column from its header
    input_names: tuple[str, ...] = ()  # the model's own


class Pace(NamedTuple):
    rows: int  # in a chunk, at most
    threads: int = 1


class Chunk(NamedTuple):
    rows: NDArray[Any]  # (count, width), of any real type and in either order
    carried: list[Any]  # Arrow arrays: the kept columns, and then any true labels

    def cut(self, start: int, stop: int) -> "Chunk":
        return Chunk(self.rows[start:stop], [column[start:stop] for column in self.carried])


class Shard(ABC):
    """A file of rows. It holds nothing open, so that one rank can describe it to the others."""

    count: int
    selection: "Selection | None" = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name, self.part = str(path), ""
        self.size = path.stat().st_size
        self.files = [path]
        self.notes: list[str] = []
        self.carried_types: list[Any] = []

    @abstractmethod
    def read(self, start: int, stop: int, pace: Pace) -> Iterator[Chunk]:
        """These rows in order. A chunk may be longer than `pace` asks."""

    def types_of(self, places: tuple[int, ...]) -> list[Any]:
        """Of these columns, in Arrow."""
        return []

    def stretch_around(self, row: int) -> tuple[int, int]:
        """The rows that can be reached only by decoding from the first of them."""
        return row, row + 1

    def check_array(self, shape: tuple[int, ...], dtype: np.dtype[Any], wanted: Wanted) -> None:
        if not wanted.width:
            if not shape or any(size != 1 for size in shape[1:]) or dtype.kind not in "biufUSO":
                raise InputError(
                    f"{self.name}: holds {dtype} values of shape {shape}; "
                    "give one true label a row, as a class's name or index"
                )
            return
        if dtype.kind not in "biuf":
            raise InputError(f"{self.name}: holds {dtype} values; save real numbers")
        if problem := shape_problem(shape, wanted.width, wanted.row_shape):
            raise InputError(f"{self.name}: has {problem}")
        if not np.can_cast(dtype, np.float32):
            self.notes.append(f"{dtype.name} values were rounded to fp32")
        elif dtype.name == "float16":
            self.notes.append("float16 values were converted to fp32")


def joined_columns(parts: Sequence[list[Any]]) -> list[Any]:
    """From each chunk's Arrow arrays."""
    if not parts or not parts[0]:
        return []
    import pyarrow

    return [pyarrow.concat_arrays(arrays) for arrays in zip(*parts, strict=True)]


def spans(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + size, stop)) for first in range(start, stop, size))


def cut_short(path: Path) -> InputError:
    return InputError(
        f"{path}: it changed during the job, or differs between hosts; "
        "run the job again once it is whole"
    )


def some_of(names: list[str], most: int = 3) -> str:
    """For a message: the first few, and the last."""
    shown = [name if len(name) <= 200 else f"{name[:200]}..." for name in names]
    return ", ".join(shown if len(shown) <= most + 1 else [*shown[:most], "...", shown[-1]])
