"""Runs a graph on made-up rows, to learn its outputs and to see that rows stay apart."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.backends.onnxruntime.analysis import IsRandom, RowsAffectEachOther
from mpiinfer.backends.onnxruntime.graph import Output
from mpiinfer.backends.onnxruntime.session import Failure, Session, Values, rows_of
from mpiinfer.model.fields import Field

ROWS = 4
_SCALE_OF_OTHERS = 100.0

Answers = list[NDArray[Any]]  # for each output, shaped (rows, width)


def made_up_rows(fields: Sequence[Field], table_sizes: dict[str, int]) -> Iterator[Values]:
    """Yield ever tamer sets of rows, from the model's own categories and from small numbers.

    Whole numbers may be indices, divisors or a mask, so they take several tries.
    """
    has_whole_numbers = any(field.dtype.kind in "iub" for field in fields)
    for tameness in range(3 if has_whole_numbers else 1):
        rng, found = np.random.default_rng(1), []
        for field in fields:
            shape, entries = (ROWS, field.size), table_sizes.get(field.name)
            values: NDArray[Any]
            if field.dtype.kind == "f":
                values = rng.uniform(0.1, 1, shape)
            elif field.is_text:
                values = rng.choice(["a b", "c"], shape)
            elif entries and tameness < 2:
                values = rng.integers(min(entries, 100), size=shape)
            elif tameness == 0 and field.dtype.kind != "b":
                values = rng.integers(1, 6, shape)
            else:
                values = rng.integers(2, size=shape)
                values[:, 0] = 1  # a mask must let something through
            values = values.astype(field.dtype)
            for column, known in field.categories.items():
                values[:, column] = [known[n] for n in rng.integers(len(known), size=ROWS)]
            found.append(values)
        yield found


def _other_rows(fields: Sequence[Field], rows: Values) -> Values:
    """Each row's neighbour in its place, with large floats of either sign."""
    rng, others = np.random.default_rng(2), [np.roll(each, 1, axis=0) for each in rows]
    for field, values in zip(fields, others, strict=True):
        if field.dtype.kind == "f":
            free = [column for column in range(field.size) if column not in field.categories]
            values[:, free] = rng.uniform(-1, 1, (len(values), len(free))) * _SCALE_OF_OTHERS
    return others


class Trial:
    """Raises `Failure` if the graph does not take the rows."""

    def __init__(
        self,
        session: Session,
        fields: Sequence[Field],
        rows: Values,
        names: list[str],
        fixed_batch: int,
    ) -> None:
        self._session, self._fields, self._names = session, fields, names
        self._size = fixed_batch or ROWS
        self.rows = tuple(rows)
        tensors = session.run(fields, _taken(self.rows, range(self._size)), names, self._size)
        self._fewer = None
        if not fixed_batch:  # other places, other neighbours and another count
            self._fewer = session.run(fields, _taken(self.rows, [3, 2, 1]), names, ROWS - 1)
        smaller = self._fewer or tensors
        self.outputs = [self._output(*each) for each in zip(names, tensors, smaller, strict=True)]
        self.answers = self._as_rows(tensors, self._size)
        if fixed_batch == 1:
            rest = (self._run(_taken(self.rows, [row])) for row in range(1, ROWS))
            self.answers = list(map(np.concatenate, zip(self.answers, *rest, strict=True)))

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(each).all() for each in self.answers)

    def require_separate_rows(self, tolerance: float) -> None:
        rows = _taken(self.rows, range(self._size))
        with suppress(Failure):  # wild values show most, but a graph may not take them
            answers = [each[: self._size] for each in self.answers]
            require_no_leak(self._run, rows, _other_rows(self._fields, rows), answers)
        if self._size == 1:
            return
        if self._fewer:
            order, moved = [3, 2, 1], self._as_rows(self._fewer, ROWS - 1)
        else:
            order = list(reversed(range(self._size)))
            moved = self._run(_taken(rows, order))
        if not are_close(moved, _taken(self.answers, order), tolerance):
            raise RowsAffectEachOther(
                "a row's answer changed with its place in the batch, or the batch's size"
            )

    def _run(self, values: Values) -> Answers:
        tensors = self._session.run(self._fields, values, self._names, self._size)
        return self._as_rows(tensors, self._size)

    def _output(self, name: str, tensor: NDArray[Any], smaller: NDArray[Any]) -> Output:
        size, shape = self._size, tensor.shape
        if self._fewer:
            pairs = enumerate(zip(shape, smaller.shape, strict=False))
            axes = [axis for axis, (more, less) in pairs if more * (size - 1) == less * size]
        else:
            axes = [axis for axis, length in enumerate(shape) if length % size == 0]
        if not axes and size > 1:
            raise RowsAffectEachOther(
                f"output {name[:60]!r} has no part of a fixed size for each row"
            )
        return Output(name, axes[0] if axes else 0, tensor.size // size)

    def _as_rows(self, tensors: Answers, size: int) -> Answers:
        answers = []
        for tensor, output in zip(tensors, self.outputs, strict=True):
            if (rows := rows_of(tensor, output, size)) is None or not output.width:
                raise RowsAffectEachOther(
                    f"output {output.name[:60]!r} has no part of a fixed size for each row"
                )
            answers.append(rows)
        return answers


def require_no_leak(
    run: Callable[[Values], Answers], rows: Values, others: Values, answers: Answers
) -> None:
    """With every second row swapped for another, the rest must keep their very bits."""
    for start in range(min(2, len(rows[0]))):
        mixed = [each.copy() for each in others]
        for target, source in zip(mixed, rows, strict=True):
            target[start::2] = source[start::2]
        if not _are_same(run(mixed), answers, slice(start, None, 2)):
            if not _are_same(run(rows), answers, slice(None)):
                raise IsRandom("the same rows gave other answers a second time")
            raise RowsAffectEachOther("a row's answer changed with the rows beside it")


def are_close(answers: Answers, expected: Answers, tolerance: float) -> bool:
    """To that share of an output's largest value. Rounding may tip a few whole numbers."""
    for ours, theirs in zip(answers, expected, strict=True):
        if ours.shape != theirs.shape:
            return False
        is_float, ours, theirs = ours.dtype.kind == "f", ours.astype(float), theirs.astype(float)
        allowed = tolerance * np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        is_near = np.isclose(ours, theirs, 0, allowed, equal_nan=True)
        if not (is_near.all() if is_float else is_near.mean() > 0.6):
            return False
    return True


def _are_same(answers: Answers, expected: Answers, rows: slice) -> bool:
    pairs = zip(answers, expected, strict=True)
    return all(np.array_equal(ours[rows], theirs[rows], equal_nan=True) for ours, theirs in pairs)


def _taken(values: Values, rows: Sequence[int]) -> list[NDArray[Any]]:
    return [each.take(rows, axis=0, mode="wrap") for each in values]
