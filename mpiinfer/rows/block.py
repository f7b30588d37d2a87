"""A block of rows, as readers give it and backends take it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.rows.arrays import joined_columns

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Rows:
    """Either one array of any real type and strides, or each input's values in its own type."""

    values: tuple[NDArray[Any], ...]  # each is shaped (rows, values in a row)
    carried: Sequence[Any] = ()  # Arrow arrays: the kept columns, and then any true labels
    # Only typed rows have this. It goes by text and whole numbers; `finite_rows` judges floats.
    valid: Mask | None = None
    first: int | NDArray[np.int64] = 0  # the number of the first row in the job, or of each

    @classmethod
    def of(cls, array: NDArray[Any], carried: Sequence[Any] = ()) -> "Rows":
        return cls((array,), carried)

    @property
    def array(self) -> NDArray[Any]:
        (array,) = self.values
        return array

    @property
    def is_typed(self) -> bool:
        return self.valid is not None

    @property
    def is_valid(self) -> Mask:
        return np.ones(len(self), bool) if self.valid is None else self.valid

    @property
    def numbers(self) -> NDArray[np.int64]:
        first = self.first
        return first if isinstance(first, np.ndarray) else np.arange(first, first + len(self))

    @property
    def start(self) -> int:
        return int(self.first[0] if isinstance(self.first, np.ndarray) else self.first)

    def __len__(self) -> int:
        return len(self.values[0])

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Rows":
        """Only a slice keeps the carried columns."""
        values, valid = tuple(each[rows] for each in self.values), self.valid
        valid = None if valid is None else valid[rows]
        if not isinstance(rows, slice):
            return Rows(values, (), valid, self.numbers[rows])
        first = self.first
        first = first[rows] if isinstance(first, np.ndarray) else first + (rows.start or 0)
        return Rows(values, [column[rows] for column in self.carried], valid, first)

    def numbered_from(self, first: int) -> "Rows":
        return replace(self, first=first)


def joined_rows(parts: Sequence[Rows]) -> Rows:
    return Rows(
        tuple(map(np.concatenate, zip(*(part.values for part in parts), strict=True))),
        joined_columns([part.carried for part in parts]),
        np.concatenate([part.is_valid for part in parts]) if parts[0].is_typed else None,
        np.concatenate([part.numbers for part in parts]),
    )
