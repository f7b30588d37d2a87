"""Builds a network from arithmetic on *cells*.

A cell is a whole number that names one value of a row: its buffer and its column. Slicing,
joining and reshaping arrays of cells costs no step until a result is needed in one piece.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from mpiinfer.importers.fusion import ExactScale, merge, prune, respell
from mpiinfer.importers.infinities import HiddenInfinity, follow_infinities
from mpiinfer.importers.limits import MAX_STEPS, MAX_VALUES, MAX_WEIGHTS, require_within
from mpiinfer.model.activations import Array
from mpiinfer.model.fields import Field
from mpiinfer.model.network import MAX_LAYERS, MAX_WIDTH, Network, float_type, in_fp32
from mpiinfer.model.precision import finite_steps
from mpiinfer.model.steps import Activate, Combine, Dense, Pick, Reduce, Scale, Softmax, Step


class Builder:
    def __init__(self, inputs: int, is_float64: bool = False, fields: Sequence[Field] = ()) -> None:
        """`fields` say which columns may hold NaN or an infinity. With none, no column may."""
        require_within(inputs, MAX_WIDTH, "values in a row")
        self.input, self.is_float64 = np.arange(inputs), is_float64
        self.is_exact = False  # set while the arithmetic that leads to a comparison is built
        self.hidden_infinities: list[HiddenInfinity] = []  # `finish` finds them
        self._takes = takes = _odd_columns(inputs, fields)
        self._takes_nan, self._takes_infinity = takes[0], takes[1] | takes[2]
        self._is_past_a_layer = [False]  # by buffer
        self._steps: list[Step] = []
        self._widths = [inputs]
        self._picked: dict[bytes, int] = {}
        self._layers = self._weights = self._values = 0

    def activate(self, cells: Array, name: str, a: float = 0.0, b: float = 0.0) -> Array:
        source = self._buffer(cells)
        is_replaced = (self._takes_infinity & ~self._takes_nan).any()  # and not just unread
        if name == "clip" and is_replaced and not self._is_past_a_layer[source]:
            name = "saturate"
        step = Activate(source, cells.size, name, (a, b))
        return self._add(step).reshape(cells.shape)

    def scale(
        self, cells: Array, centre: ArrayLike = 0, factor: ArrayLike = 1, shift: ArrayLike = 0
    ) -> Array:
        cells, *constants = np.broadcast_arrays(cells, centre, factor, shift)
        source = self._buffer(cells)
        centre, factor, shift = (values.astype(np.float64).ravel() for values in constants)
        if not (centre.any() or shift.any() or (factor != 1).any()):
            return cells
        kind = ExactScale if self.is_exact else Scale
        return self._add(kind(source, centre, factor, shift)).reshape(cells.shape)

    def constant(self, values: Array) -> Array:
        """From a column that is finite in any valid row."""
        column = np.argmin(2 * self._takes_nan + self._takes_infinity)
        cell = np.asarray(self.input[column])
        cell = self.activate(cell, "saturate") if self._takes_infinity[column] else cell
        return self.scale(cell, factor=0, shift=values)

    def combine(self, operation: str, left: Array, right: Array) -> Array:
        shape = np.broadcast_shapes(left.shape, right.shape)
        sources = tuple(
            self._buffer(cells if cells.size == 1 else np.broadcast_to(cells, shape))
            for cells in (left, right)
        )
        return self._add(Combine(sources, int(np.prod(shape)), operation)).reshape(shape)

    def along_last_axis(self, cells: Array, make_step: Callable[[int, int], Step]) -> Array:
        """`make_step` takes a buffer and its width."""
        width = cells.shape[-1]
        lines = [
            self._add(make_step(self._buffer(line), width)) for line in cells.reshape(-1, width)
        ]
        return np.reshape(lines, (*cells.shape[:-1], -1))

    def dense(self, cells: Array, weight: Array) -> Array:
        bias = np.zeros(len(weight))
        return self.along_last_axis(cells, lambda source, _: Dense(source, weight, bias))

    def finish(self, output: Array, classes: Array | None = None) -> Network:
        """`classes` are the cells whose largest gives the label. Columns get numbers for names."""
        results = [self._buffer(output)] + ([] if classes is None else [self._buffer(classes)])
        steps, results = respell(self._steps, results, self.is_float64)
        dtype = float_type("fp64" if self.is_float64 else "fp32")
        steps, self.hidden_infinities = follow_infinities(steps, dtype)
        steps, results = merge(steps, results)
        inputs = len(self.input)
        if not _shows_bad_inputs(steps, self._takes, results):
            steps, results = _with_input_check(steps, self._takes, results)
        steps, results = _in_running_order(steps, inputs, results)

        last = steps[-1]
        class_buffer = len(steps) if isinstance(last, Softmax) else None
        class_buffer = results[1] if classes is not None else class_buffer
        if class_buffer and isinstance(deciding := steps[class_buffer - 1], Softmax):
            class_buffer = deciding.source or class_buffer  # softmax keeps the order of its inputs
        labels, names = (
            tuple(map(str, range(steps[buffer - 1].outputs)))
            for buffer in (class_buffer or len(steps), len(steps))
        )
        exact = finite_steps(steps)
        network = Network(
            inputs, exact, labels, class_buffer, names, precision="fp64", is_float64=self.is_float64
        )
        return network if self.is_float64 else in_fp32(network)

    def _buffer(self, cells: Array) -> int:
        require_within(cells.size, MAX_WIDTH, "values in one step")
        buffers, columns = np.divmod(cells.ravel(), MAX_WIDTH)
        first = int(buffers[0])
        if (buffers == first).all() and np.array_equal(columns, np.arange(self._widths[first])):
            return first
        key = cells.tobytes()
        if key not in self._picked:
            sources, choices = np.unique(buffers, return_inverse=True)
            self._add(Pick(tuple(sources.tolist()), choices, columns))
            self._picked[key] = len(self._steps)
        return self._picked[key]

    def _add(self, step: Step) -> Array:
        require_within(step.outputs, MAX_WIDTH, "values in one step")
        if isinstance(step, Dense):
            self._layers += 1
            self._weights += step.weight.size
        self._values += step.outputs
        self._steps.append(step)
        self._widths.append(step.outputs)
        is_past = any(self._is_past_a_layer[source] for source in step.sources)
        self._is_past_a_layer.append(is_past or isinstance(step, Dense))
        require_within(self._layers, MAX_LAYERS, "dense layers")
        require_within(self._weights, MAX_WEIGHTS, "weights")
        require_within(len(self._steps), MAX_STEPS, "steps")
        require_within(self._values, MAX_VALUES, "values over all steps")
        return len(self._steps) * MAX_WIDTH + np.arange(step.outputs)


def _odd_columns(inputs: int, fields: Sequence[Field]) -> Array:
    """For NaN, minus infinity and infinity: whether each column may hold it."""
    takes, first = np.zeros((3, inputs), bool), 0
    for field in fields:
        for kind, places in enumerate((field.placeholders, *field.infinities)):
            takes[kind, first:][list(places)] = True
        first += field.size
    return takes


def _shows_bad_inputs(steps: list[Step], takes: Array, results: list[int]) -> bool:
    """Whether a value that its column may not hold is sure to spoil each result."""
    is_strict = ~(takes[0] | takes[1] | takes[2])
    return _reach_all(steps, ~takes[0], results, stop_at="") and _reach_all(
        steps, is_strict, results, stop_at="saturate"
    )


def _reach_all(steps: list[Step], columns: Array, results: list[int], stop_at: str) -> bool:
    widths = [len(columns), *(step.outputs for step in steps)]
    for result in results:
        shown = [np.full(width, buffer == result) for buffer, width in enumerate(widths)]
        for buffer, step in reversed(list(enumerate(steps, 1))):
            if isinstance(step, Pick):
                for choice, source in enumerate(step.sources):
                    shown[source][step.columns[shown[buffer] & (step.choices == choice)]] = True
                continue
            if getattr(step, "activation", None) == stop_at:
                continue
            is_mask = isinstance(step, Combine) and step.operation == "mask"
            for source in step.sources[: 1 if is_mask else 2]:
                by_column = isinstance(step, Activate | Scale | Combine) and widths[source] > 1
                shown[source] |= shown[buffer] if by_column else shown[buffer].any()
        if not shown[0][columns].all():
            return False
    return True


def _with_input_check(
    steps: list[Step], takes: Array, results: list[int]
) -> tuple[list[Step], list[int]]:
    """Adds 0 times each input to every input, so that one bad column spoils them all."""
    check: list[Step] = []
    spoilt, width = 0, takes.shape[1]
    for low, high in itertools.product((False, True), repeat=2):  # the infinities that may pass
        columns = np.flatnonzero(~takes[0] & (takes[1] == low) & (takes[2] == high))
        if not columns.size:
            continue
        if columns.size < width:
            check.append(Pick((0,), np.zeros_like(columns), columns))
        if low or high:
            bounds = 0 if low else -np.inf, 0 if high else np.inf
            check.append(Activate(len(check), columns.size, "saturate", bounds))
        check.append(Scale(len(check), *np.zeros((3, columns.size))))
        check.append(Reduce(len(check), "sum"))
        check.append(Combine((spoilt, len(check)), width, "add"))
        spoilt = len(check)
    numbers = {buffer: buffer + len(check) for buffer in range(len(steps) + 1)}
    return [*check, *(step.renumbered(numbers) for step in steps)], [numbers[r] for r in results]


def _in_running_order(
    steps: list[Step], inputs: int, results: list[int]
) -> tuple[list[Step], list[int]]:
    """Each result comes from a step, and the output from the last."""
    steps, results = list(steps), list(results)
    for index in reversed(range(len(results))):
        buffer = results[index]
        if buffer == 0 or (index == 0 and buffer < len(steps)):
            width = steps[buffer - 1].outputs if buffer else inputs
            steps.append(Pick((buffer,), np.zeros(width, int), np.arange(width)))
            results[index] = len(steps)
    return prune(steps, results)
