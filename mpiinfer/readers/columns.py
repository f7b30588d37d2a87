"""Rows as named NumPy columns in their own types, in whole batches, for a Python model.

A column's type is settled for the whole data set, so that it does not depend on where a batch lies.
"""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.readers.base import ChunkLimits, ReadSpec, Shard, ShareOut
from mpiinfer.readers.inputs import Inputs
from mpiinfer.rows.arrays import Ranges
from mpiinfer.rows.block import Rows, joined_rows

_DATA = "data"
_NUMBER_ROWS, _OBJECT_ROWS = 1024, 64  # in a batch, by default
_BATCH_VALUES = 2**22


class ColumnInputs(Inputs):
    """Its `features` name the columns."""

    def __init__(
        self,
        shards: list[Shard],
        notes: list[str],
        sample: int,
        spec: ReadSpec,
        share_out: ShareOut,
        batch_rows: int | None = None,
    ) -> None:
        super().__init__(shards, notes, sample, spec)
        self.is_typed, self.can_be_mapped = True, False
        filled = [shard for shard in shards if shard.count]
        self._shape, chosen = filled[0].row_shape.shape, filled[0].selection
        self._table = None
        self.row_values = max(1, sum(shard.size for shard in shards) // (4 * self.count))
        usual = _NUMBER_ROWS
        if chosen and chosen.given:
            from mpiinfer.readers.column_types import TableColumns  # arrays need no pyarrow

            self._table = TableColumns(filled, share_out)
            self.features = list(self.kept_names[: chosen.given])
            self.kept_names = self.kept_names[chosen.given :]
            self.kept_types = self.kept_types[chosen.given :]
            self.row_values = max(self.row_values, self._table.least_values)
            usual = _OBJECT_ROWS if self._table.has_objects else usual
        elif not chosen:
            if odd := next((each for each in filled if each.row_shape.shape != self._shape), None):
                raise InputError(
                    f"{odd.name}: its rows have the shape {odd.row_shape.shape}, and those of "
                    f"{filled[0].name} {self._shape}; save all shards alike"
                )
            self.features += [_DATA] * (_DATA not in self.features)
            self.row_values = max(1, int(np.prod(self._shape)))
        fitting = max(1, _BATCH_VALUES // self.row_values)
        self.batch_rows = batch_rows or min(usual, 2 ** (fitting.bit_length() - 1))

    def read(self, ranges: Ranges, limits: ChunkLimits) -> Generator[Rows, None, None]:
        """Each chunk ends at a multiple of `batch_rows`, or at the end of its range."""
        size = self.batch_rows
        for span in ranges:
            held: list[Rows] = []
            for chunk in map(self._by_column, super().read([span], limits)):
                if rest := -chunk.start % size:
                    held.append(chunk[:rest])
                    if len(chunk) < rest:
                        continue
                    yield _joined(held)
                    chunk = chunk[rest:]
                if whole := len(chunk) - len(chunk) % size:
                    yield chunk[:whole]
                held = [chunk[whole:]] if whole < len(chunk) else []
            if held:
                yield _joined(held)

    def _by_column(self, chunk: Rows) -> Rows:
        if chunk.is_typed:
            return chunk
        is_valid = np.ones(len(chunk), bool)
        if self._table:
            given = len(self.features)
            values = self._table.as_arrays(chunk.carried[:given], self._shard_of(chunk.start)[0])
            return Rows(values, chunk.carried[given:], is_valid, chunk.start)
        parts: list[NDArray[Any]] = []
        if self.grid:
            columns = np.split(chunk.array, np.cumsum(self.grid.widths)[:-1], axis=1)
            parts = [c.reshape(-1, *s) for c, s in zip(columns, self.grid.row_shapes, strict=True)]
        array = chunk.array.astype(chunk.array.dtype.newbyteorder("="), copy=False)
        parts.append(array.reshape(len(chunk), *self._shape))
        return replace(chunk, values=tuple(parts[: len(self.features)]), valid=is_valid)


def _joined(parts: list[Rows]) -> Rows:
    return parts[0] if len(parts) == 1 else joined_rows(parts).numbered_from(parts[0].start)
