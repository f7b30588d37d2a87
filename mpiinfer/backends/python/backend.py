"""The user's code on one device, a batch at a time. A row on which it raises gets no answer.

One thread runs all of that code, since its libraries keep settings and the current GPU by thread.
"""

import copy
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from inspect import isgenerator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.backends.base import Backend, Request, RunStats, batch_rows_to_verify
from mpiinfer.backends.python import answers, code
from mpiinfer.errors import BAD_INPUT, FAILED, InputError, Refusal, describe
from mpiinfer.model.base import Model
from mpiinfer.model.python import PythonModel
from mpiinfer.rows.arrays import IS_ANSWERED, Ranges, Results, ResultSpec, labels_of, records_of
from mpiinfer.rows.block import Rows
from mpiinfer.rows.records import are_near, as_scores, stored_form
from mpiinfer.support.formatting import counted
from mpiinfer.support.threads import ThreadPool

MAX_FAILING_ROWS = 256  # one after another
_STEP_SECONDS = 0.1
_MAX_CHUNK_ROWS = 2**16

_RAISED = object()
_REMEDY = "look for a fault in its state or its device, or in how it takes a single row"

_Places = NDArray[np.intp]  # in a batch
_Part = tuple[slice | _Places, answers.Arrays]
_Answered = list[_Part]


class PythonBackend(Backend):
    repeats_exactly = False
    model: PythonModel

    def __init__(self, request: Request) -> None:
        model, size = request.model, request.model.batch_rows
        super().__init__(model, f"Python, batches of {size:,}", request.gpu, request.threads)
        self.precision, self.full_load = model.own_precision, size
        self._batch_seconds = _STEP_SECONDS
        self._ahead: dict[tuple[int, int], tuple[_Answered, float]] = {}  # by start and length
        # How many consecutive rows have just failed, and the first one's error.
        self._failing, self._first_error = 0, BaseException()
        self._latest_error = BaseException()  # of any call
        self._thread = ThreadPool(1)
        with request.clock.phase("warmup"):
            self._call = self._thread.submit(code.start, self.model, request.gpu).result()

    def learn_outputs(self, first_rows: Iterable[Rows]) -> Model:
        """Its answers are kept, so that a scoring job computes no row twice."""
        for rows in first_rows:
            began = time.perf_counter()
            found = self._thread.submit(self._answer, rows).result()
            self._ahead[rows.start, len(rows)] = found, time.perf_counter() - began
            if found:
                break
        else:
            if not self._failing:
                raise InputError(f"no row got an answer: {self.rejections[0]}; check the inputs")
            raise self._keeps_failing(len(rows) + rows.start - 1)
        records = records_of(self.model.records).empty(len(rows))
        _store(found, records)
        neighbours = code.imported_neighbours(self.model)
        return replace(
            self.model,
            first_answers=stored_form(records),
            other_files=(*self.model.other_files, *neighbours),
            neighbours=tuple(neighbours.values()),
        )

    def predict(self, rows: Rows, wanted: ResultSpec, out: Results) -> RunStats:
        records = out if wanted.records else records_of(self.model.records).empty(len(rows))
        seconds = self._thread.submit(self._fill, rows, records).result()
        if not wanted.records:
            scores = as_scores(records, self.model.records, self.scores.dtype)
            out[:] = labels_of(scores) if wanted.is_label else scores
        return RunStats(compute=seconds)

    def upload(self, rows: Rows) -> Rows:
        self._ahead.clear()
        return rows

    def chunk_rows(self, wanted: ResultSpec) -> int:
        rows = min(super().chunk_rows(wanted), _MAX_CHUNK_ROWS)
        return max(1, rows // self.full_load) * self.full_load

    def step_rows(self, chunk_rows: int) -> int:
        return min(chunk_rows, max(1, int(_STEP_SECONDS / self._batch_seconds)) * self.full_load)

    def rows_to_verify(self, seen: int, count: int) -> int:
        """Whole batches, since a row's neighbours may change its rounding."""
        return batch_rows_to_verify(self.full_load, seen, count)

    def are_same(self, results: Results, others: Results) -> bool:
        return not len(results) or are_near(results, others)

    def _fill(self, rows: Rows, records: Results) -> float:
        began, earlier, batches = time.perf_counter(), 0.0, self._batches(rows)
        rows = replace(rows, carried=())  # Arrow's columns are slow to slice
        for start, stop in batches:
            batch = rows[start:stop]
            found, seconds = self._ahead.pop((batch.start, len(batch)), (None, 0.0))
            _store(self._answer(batch) if found is None else found, records[start:stop])
            earlier += seconds
        seconds = time.perf_counter() - began + earlier
        self.seconds_ahead += earlier
        self._batch_seconds = seconds / len(batches)
        return seconds

    def _batches(self, rows: Rows) -> Ranges:
        """Where each starts and stops in `rows`. A benchmark's rows may go round to row 0."""
        numbers = rows.numbers
        is_cut = (numbers[1:] % self.full_load == 0) | (np.diff(numbers) != 1)
        return list(pairwise([0, *(np.flatnonzero(is_cut) + 1).tolist(), len(rows)]))

    def _answer(self, batch: Rows) -> _Answered:
        for row in np.flatnonzero(~batch.is_valid).tolist():  # such a row holds why
            self.reject(batch.start + row, str(batch.values[-1][row]))
        if not len(places := np.flatnonzero(batch.is_valid)):
            return []
        if (returned := self._try(batch, places)) is not _RAISED:
            return [self._checked(batch, places, returned)]
        cause, good = self._latest_error, []
        found: _Answered = []
        for part, returned in self._search(batch, places):
            good.append(part)
            if self.model.records:
                with suppress(InputError):  # a few rows may take another shape, as after `squeeze`
                    found.append(self._checked(batch, part, returned))
        if sum(map(len, good)) == len(places):
            self.split_batches += 1
            self.split_reason = self.split_reason or describe(cause)
        elif self.model.records:
            self._require_still_working(cause)
        return found if len(found) == len(good) else self._answer_again(batch, good)

    def _try(self, batch: Rows, places: _Places) -> Any:
        """What it returns for these rows of the batch, or else `_RAISED`."""
        where = slice(None) if len(places) == len(batch) else places
        try:
            returned = self._call(self._copy_of([each[where] for each in batch.values]))
            returned = answers.joined(list(returned)) if isgenerator(returned) else returned
        except Exception as error:
            self._latest_error = error
            return _RAISED
        except BaseException as error:
            text = f"{self.model} ended near row {batch.start + int(places[0]):,}"
            raise code.failure(error, text, FAILED) from None
        self._failing = 0
        return returned

    def _search(self, batch: Rows, places: _Places) -> Iterator[tuple[_Places, Any]]:
        """Halve these rows, on which it raised. Yields those that work, with what it returned."""
        if len(places) == 1:
            self._note_failure(batch.start + int(places[0]))
        for half in np.array_split(places, 2) if len(places) > 1 else ():
            if (returned := self._try(batch, half)) is _RAISED:
                yield from self._search(batch, half)
            else:
                yield half, returned

    def _answer_again(self, batch: Rows, good: list[_Places]) -> _Answered:
        """All these rows together if it can, and else part by part."""
        for parts in ([np.concatenate(good)], good):
            found = []
            for part in parts:
                if (returned := self._try(batch, part)) is _RAISED:
                    break
                found.append(self._checked(batch, part, returned))
            else:
                return found
        text = (
            f"{self.model} now fails on rows from {batch.start:,} that it had answered; {_REMEDY}"
        )
        raise code.failure(self._latest_error, text, FAILED)

    def _checked(self, batch: Rows, places: _Places, returned: Any) -> _Part:
        first, last = batch.start + int(places[0]), batch.start + int(places[-1])
        try:
            if not self.model.records:
                row = first, tuple(each[places[:1]] for each in batch.values)
                outputs = answers.first_outputs(returned, len(places))
                self.model = replace(self.model.giving(outputs), answered_row=row)
            arrays = answers.as_outputs(returned, len(places), self.model.records)
        except Refusal as refusal:
            raise InputError(f"{self.model}, rows {first:,} to {last:,}: {refusal}") from None
        # The model may fill the same arrays again, in its next call.
        if len(places) < len(batch):
            return places, list(map(_copied, arrays))
        return slice(None), [_copied(each) if each.dtype.hasobject else each for each in arrays]

    def _copy_of(self, values: Iterable[NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """The model may change its batch, whose rows may be needed again."""
        return dict(zip(self.model.columns, map(_copied, values), strict=True))

    def _note_failure(self, row: int) -> None:
        self.reject(row, describe(self._latest_error))
        self._first_error = self._first_error if self._failing else self._latest_error
        self._failing += 1
        if self._failing >= MAX_FAILING_ROWS:
            raise self._keeps_failing(row)

    def _keeps_failing(self, row: int) -> Exception:
        rows, has_worked = counted(self._failing, "row"), bool(self.model.records)
        where = f"{rows} on end, up to row {row:,}" if has_worked else f"all of its first {rows}"
        text = f"{self.model} failed on {where}; correct it, or let it answer such rows itself"
        return code.failure(self._first_error, text, FAILED if has_worked else BAD_INPUT)

    def _require_still_working(self, cause: BaseException) -> None:
        """Rows must not lose their answers to a model that has broken, as after a GPU's fault."""
        row, values = self.model.answered_row
        try:
            returned = self._call(self._copy_of(values))
            if isgenerator(returned):
                list(returned)
        except BaseException:
            text = f"{self.model} now fails on row {row:,} too, which it had answered; {_REMEDY}"
            raise code.failure(cause, text, FAILED) from None


def _copied(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind != "O":
        return values.copy()
    first = next((each for each in values.flat if each is not None), None)
    return copy.deepcopy(values) if isinstance(first, np.ndarray | list | dict) else values.copy()


def _store(found: _Answered, records: Results) -> None:
    if len(found) != 1 or not isinstance(found[0][0], slice):
        records[:] = np.zeros((), records.dtype)
    for where, arrays in found:
        for place, array in enumerate(arrays):
            records[str(place)][where] = array
        records[IS_ANSWERED][where] = True
