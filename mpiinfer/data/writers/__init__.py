"""Each rank encodes its results in pieces, and the root joins the pieces into one file."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

from mpiinfer.engines.backend import Emit, Results
from mpiinfer.errors import InputError


@dataclass(frozen=True)
class Columns:
    """What a results file holds."""

    count: int
    emit: Emit
    labels: tuple[str, ...]  # of the classes, or of the columns of scores
    numbers: list[int] | None = None  # a tensor folder's; without them rows count from 0
    kept: tuple[str, ...] = ()
    kept_types: tuple[Any, ...] = ()

    @property
    def names(self) -> list[str]:
        key, label = ("row", "label") if self.numbers is None else ("image_number", "guess")
        own = [label] if self.emit == "labels" else list(self.labels)
        kept = list(self.kept)
        for index, name in enumerate(kept):
            while name in (key, *own, *kept[:index]):
                name = f"input_{name}"
            kept[index] = name
        return [key, *kept, *own]


class Batch(NamedTuple):
    start: int
    results: Results
    kept: list[Any]  # Arrow arrays


class Writer(Protocol):
    def encode(self, batch: Batch) -> bytes | memoryview:
        """Resume state holds these bytes, so a later release must still be able to join them."""

    def place(self, row: int) -> int | None:
        """Where a piece that starts at `row` lies in the file, if that is known beforehand."""

    def join(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        """Pieces that have a place are in the file already."""


def check_format(path: Path, has_kept_columns: bool) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".npy", ".parquet"):
        raise InputError(
            f"{path}: the results' format comes from the name; use .csv, .npy or .parquet"
        )
    if suffix == ".npy" and has_kept_columns:
        raise InputError(f"{path}: a .npy has no room for --keep's columns; use .csv or .parquet")


def writer_for(path: Path, columns: Columns) -> Writer:
    if path.suffix.lower() == ".parquet":
        from mpiinfer.data.writers.parquet import ParquetWriter

        return ParquetWriter(columns)
    from mpiinfer.data.writers.csv import CsvWriter
    from mpiinfer.data.writers.npy import NpyWriter

    return NpyWriter(columns) if path.suffix.lower() == ".npy" else CsvWriter(columns)
