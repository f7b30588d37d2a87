"""Results as CSV: the contest's form for a folder of tensors, and the ordinary one."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np

from mpiinfer.errors import InputError
from mpiinfer.model.fields import value_names
from mpiinfer.results.base import Batch, ResultColumns, Writer
from mpiinfer.results.top import top_classes
from mpiinfer.support.resources import native


class CsvWriter(Writer):
    def __init__(self, columns: ResultColumns) -> None:
        self._numbers, self._top = columns.numbers, columns.top
        self._records = records = columns.result.records
        if records:
            names = (name for each in records for name in value_names(each.name, each.size))
            columns = replace(columns, labels=tuple(names))
            if twice := [name for name, count in Counter(columns.labels).items() if count > 1]:
                raise InputError(f"two outputs would be the column {twice[0]!r}; rename one")
        self._are_labels = columns.result.is_label
        # The contest has a space after the comma. Readers take a quote as one only without it.
        gap = " " if columns.numbers is not None and columns.result.is_label else ""
        cells = [*map(native().text_cell, columns.labels), ""]
        self._cells = cells
        self._endings = [f",{cell}\n" if cell[:1] == '"' else f",{gap}{cell}\n" for cell in cells]
        self._header = f",{gap}".join(map(native().text_cell, columns.names)) + "\n"
        kept = zip(columns.kept, columns.kept_types, strict=True)
        types = {f"--keep: column {name!r}": kind for name, kind in kept}
        types |= {f"the output {e.name!r}": e.arrow_type for e in records if e.arrow_type}
        for name, kind in types.items():
            if kind.num_fields or "binary" in str(kind) or "extension" in str(kind):
                raise InputError(f"{name} holds {kind}, which CSV cannot; write .parquet")

    def encode(self, batch: Batch) -> bytes:
        first, leads = batch.start, [_as_text(column) for column in batch.kept]
        if self._numbers is not None:
            cells = [b"%d" % n for n in self._numbers[first : first + len(batch.results)]]
            edges = np.cumsum([0, *map(len, cells)], dtype=np.int64)
            first, leads = -1, [(edges, np.frombuffer(b"".join(cells), np.uint8))]
        if self._records:
            from mpiinfer.results.records import flat_columns

            leads += map(_as_text, flat_columns(batch.results, self._records))
            nothing_more = np.zeros(len(batch.results), np.int32), ["\n"]
            return bytes(native().label_lines(first, leads, *nothing_more))
        if self._top:
            ranked = top_classes(batch.results, self._top)
            return bytes(native().top_lines(first, leads, *ranked, self._cells))
        if self._are_labels:
            return bytes(native().label_lines(first, leads, batch.results, self._endings))
        return bytes(native().score_lines(first, leads, batch.results))

    def join(self, file: BinaryIO, pieces: Iterable[bytes]) -> None:
        file.write(self._header.encode())
        file.writelines(pieces)


def _as_text(column: Any) -> Any:
    from mpiinfer.rows.arrow import as_text

    return as_text(column)
