"""The interface of a writer: each rank encodes pieces, and the root joins them into one file."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpiinfer.rows.arrays import Results, ResultSpec
from mpiinfer.rows.grid import Grid
from mpiinfer.rows.wrt import JacobianNames


@dataclass(frozen=True)
class ResultColumns:
    """What a results file holds."""

    count: int
    result: ResultSpec
    labels: tuple[str, ...]  # of the classes, or of the columns of scores
    numbers: list[int] | None = None  # a tensor folder's; without them rows count from 0
    kept: tuple[str, ...] = ()
    kept_types: tuple[Any, ...] = ()
    top: int | None = None  # so many classes a row are written, each with its score
    grid: Grid | None = None  # of the inputs
    outputs: tuple[tuple[str, int], ...] = ()  # each one's name, and how many of the scores it has
    has_named_scores: bool = False  # by their classes, or by --labels
    output_axes: Mapping[str, str] = field(default_factory=dict)  # the model's own names for them
    output_dims: tuple[str, ...] = ()  # that option
    attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by variable
    jacobian: JacobianNames | None = None  # whose columns follow those of `outputs`

    @property
    def names(self) -> list[str]:
        key, label = ("row", "label") if self.numbers is None else ("image_number", "guess")
        own = [label] if self.result.is_label else list(self.labels)
        if self.top:
            endings = ["", *(f"_{place}" for place in range(2, self.top + 1))]
            own = [word + ending for ending in endings for word in ("label", "score")]
        own = [f"output_{name}" if self.result.records and name == key else name for name in own]
        kept = list(self.kept)
        for index, name in enumerate(kept):
            while name in (key, *own, *kept[:index]):
                name = f"input_{name}"
            kept[index] = name
        return [key, *kept, *own]


class Batch(NamedTuple):
    """The results of some adjoining rows."""

    start: int
    results: Results
    kept: list[Any]  # Arrow arrays
    labels: tuple[NDArray[np.int32], ...] = ()  # with --truth: the predicted ones, and the true

    def cut(self, start: int, stop: int) -> "Batch":
        kept = [column[start:stop] for column in self.kept]
        labels = tuple(each[start:stop] for each in self.labels)
        return Batch(self.start + start, self.results[start:stop], kept, labels)


class Extent(NamedTuple):
    """Some adjoining bytes of a file."""

    offset: int
    size: int


class Writer(ABC):
    notes: Sequence[str] = ()  # for the report
    places: tuple[Any, ...] = ()  # that `lay_out` found; the other ranks get the root's

    @abstractmethod
    def __init__(self, columns: ResultColumns) -> None:
        """Raises `InputError` if the format cannot hold these columns."""

    @abstractmethod
    def encode(self, batch: Batch) -> bytes | memoryview:
        """Make a piece. Resume state holds these bytes, so later releases must still join them."""

    def join(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        """Write the file from the pieces, in row order. If they are in place, add only a header."""
        return None

    def offset(self, row: int) -> int | None:
        """Where a piece that starts at `row` lies in the file, if that is known beforehand."""
        return None

    @property
    def writes_in_place(self) -> bool:
        return self.offset(0) is not None

    def prepare(self) -> None:
        """On the root, before any work: gather what only the root needs, or refuse."""
        return None

    # For a file in which a piece has several places.

    def lay_out(self, path: Path) -> None:
        """On the root: create the file unless it is there, and set `places`."""
        return None

    def extents(self, start: int, rows: int) -> list[Extent]:
        """Where the bytes of that piece lie, in their order."""
        raise NotImplementedError

    # For results that are a folder.

    def join_folder(self, folder: Path, pieces: Iterable[bytes]) -> None:
        """In place of `join`."""
        raise NotImplementedError

    @staticmethod
    def is_own(folder: Path) -> bool:
        """Whether it holds earlier results and nothing else, so that it may be replaced."""
        return False
