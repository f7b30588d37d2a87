"""True labels, as class indices."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.readers.base import ChunkLimits, ReadSpec, ShareOut
from mpiinfer.readers.inputs import Inputs, open_inputs
from mpiinfer.readers.locate import Location
from mpiinfer.rows.arrays import Ranges
from mpiinfer.rows.block import Rows
from mpiinfer.rows.grid import Grid
from mpiinfer.support.formatting import some_of
from mpiinfer.support.textfiles import MISSING

UNLABELLED = -1
_LIMITS = ChunkLimits(2**16)


def open_truth(
    locations: list[Location],
    classes: Sequence[str],
    rows: int,
    share_out: ShareOut,
    sample: int,
    encoding: str | None = None,
    grid: Grid | None = None,
) -> Inputs:
    """Open a file of true labels. Blank lines are skipped, and a short count is refused."""
    column = None if locations[0].format.has_datasets else locations[0].part

    def opened(header: str | None) -> Inputs:
        spec = ReadSpec(
            0,
            header=header,
            empty_rows="skip",
            encoding=encoding,
            inputs_grid=grid,
            truth=column,
            classes=frozenset(classes),
        )
        return open_inputs(locations, spec, share_out, sample=sample)

    file = opened(None)
    if file.count == rows + 1 and locations[0].format.has_columns:  # pandas names a lone column 0
        with suppress(InputError):
            other = opened("yes")
            if other.shards[0].selection and other.shards[0].selection.names == ("0",):
                file = other
    if file.count != rows:
        raise InputError(
            f"{file.name}: holds {file.count:,} true labels, but the inputs have {rows:,} rows; "
            "give one for each row, as a class's name or index, and -1 where none is known"
        )
    return file


class TruthColumn:
    """Reads true labels: a class's name or, unless the names are numbers themselves, its index."""

    def __init__(self, names: Sequence[str], source: str) -> None:
        self._names, self._source = list(names), source
        keys = [_key(name) for name in names]
        has_numbers = any(isinstance(key, int | float) for key in keys)
        self._loose: dict[object, int] = dict.fromkeys([*map(_key, MISSING), -1], UNLABELLED)
        self._loose |= {} if has_numbers else {index: index for index in range(len(names))}
        self._loose |= {key: index for index, key in enumerate(keys)}
        self._exact = {name: index for index, name in enumerate(names)}
        if len(self._exact) < len(names):
            raise InputError("--truth needs a name of its own for each class; correct --labels")

    def indices(self, chunk: Rows) -> NDArray[np.int32]:
        """The class indices in the chunk's last carried column, or else in its only values."""
        if chunk.carried:
            from mpiinfer.rows.arrow import as_rows

            coded = chunk.carried[-1].dictionary_encode("encode")
            values = coded.dictionary.to_pylist()
            codes = as_rows([coded.indices], len(coded), np.int32)[:, 0]
        else:
            distinct, codes = np.unique(chunk.array[:, 0], return_inverse=True)
            values = distinct.tolist()
        found = [self._index(value) for value in values]
        if None in found:
            row = int(np.argmax(np.array([index is None for index in found])[codes]))
            raise InputError(
                f"{self._source}, row {chunk.numbers[row]:,} (counting from 0): the true label "
                f"{str(values[codes[row]])[:40]!r} is none of the classes, {some_of(self._names)}; "
                "correct it, or name the classes with --labels"
            )
        return np.asarray(np.array(found, np.int32)[codes])

    def _index(self, value: Any) -> int | None:
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        text = "" if value is None else text.strip()
        return self._exact.get(text, self._loose.get(_key(text)))


class TruthFile:
    """Reads true labels from a file of their own, in step with a rank's rows."""

    def __init__(self, file: Inputs, classes: Sequence[str], ranges: Ranges) -> None:
        column = TruthColumn(classes, file.name)

        def labels() -> Iterator[NDArray[np.int32]]:
            return map(column.indices, file.read(ranges, _LIMITS))

        for _ in labels():  # refuse a bad label before the work
            pass
        self._labels, self._rest = labels(), np.empty(0, np.int32)

    def indices(self, chunk: Rows) -> NDArray[np.int32]:
        """The class indices for the next chunk of the inputs."""
        count = len(chunk)
        while len(self._rest) < count:
            self._rest = np.concatenate([self._rest, next(self._labels)])
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken


TrueLabels = TruthColumn | TruthFile


def _key(text: str) -> object:
    """3, 03 and 3.0 are one label, and so are Cat and cat, or True and 1."""
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        return "" if np.isnan(float(text)) else float(text)
    return {"true": 1, "false": 0}.get(text.casefold(), text.casefold())
