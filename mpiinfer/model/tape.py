"""Steps under construction, and the linear maps that a derivative is made of.

A map takes one *direction* forward, from a step's input to its output, or else backward, as its
transpose does. A direction is a buffer's number or, while it is the same for all rows, an array.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpiinfer.errors import Refusal
from mpiinfer.model.activations import Array
from mpiinfer.model.steps import Activate, Combine, Dense, Pick, Reduce, Scale, Step

Direction = int | Array
_MAX_LINKS = 2**24


class Tape:
    """Each method appends a step, and returns its buffer."""

    def __init__(self, inputs: int, least_factor: float) -> None:
        """A constant below `least_factor` counts as 0, as a dead weight's 1e-40 does in fp32."""
        self.steps: list[Step] = []
        self.widths = [inputs]
        self._least_factor = least_factor

    def append(self, step: Step) -> int:
        self.steps.append(step)
        self.widths.append(step.outputs)
        return len(self.steps)

    def activate(self, source: int, name: str, a: float = 0.0, b: float = 0.0) -> int:
        return self.append(Activate(source, self.widths[source], name, (a, b)))

    def scale(self, source: int, factor: Array | float, shift: Array | float = 0) -> int:
        zeros = np.zeros(self.widths[source])
        factors = np.where(np.abs(factor) < self._least_factor, zeros, factor)
        return self.append(Scale(source, zeros, factors, zeros + shift))

    def combine(self, operation: str, left: int, right: int) -> int:
        width = max(self.widths[left], self.widths[right])
        return self.append(Combine((left, right), width, operation))

    def product(self, left: int, right: int) -> int:
        return self.combine("multiply", left, right)

    def total(self, source: int) -> int:
        return self.append(Reduce(source, "sum"))

    def spread(self, source: int, width: int) -> int:
        """Its first value, so many times."""
        return self.append(Pick((source,), np.zeros(width, int), np.zeros(width, int)))

    def add(self, left: Direction, right: Direction) -> Direction:
        if isinstance(right, int):
            return (
                self.combine("add", left, right)
                if isinstance(left, int)
                else self.scale(right, 1, left)
            )
        return self.scale(left, 1, right) if isinstance(left, int) else np.asarray(left + right)


class LinearMap(ABC):
    @abstractmethod
    def apply(self, tape: Tape, direction: Direction) -> Direction: ...

    @property
    def transposed(self) -> "LinearMap":
        return self


@dataclass(frozen=True, eq=False)
class Factors(LinearMap):
    values: Array | float

    def apply(self, tape: Tape, direction: Direction) -> Direction:
        if isinstance(direction, int):
            return tape.scale(direction, self.values)
        return direction * self.values


@dataclass(frozen=True, eq=False)
class Slopes(LinearMap):
    """Factors that differ by row. A buffer that is 1 wide serves every value."""

    buffer: int

    def apply(self, tape: Tape, direction: Direction) -> Direction:
        if isinstance(direction, int):
            return tape.product(direction, self.buffer)
        is_narrow = tape.widths[self.buffer] < len(direction)
        slopes = tape.spread(self.buffer, len(direction)) if is_narrow else self.buffer
        return tape.scale(slopes, direction)


class Matrix(LinearMap):
    """All its steps hold the very same arrays, which is how the kernels know to share them."""

    def __init__(self, weight: Array) -> None:
        self._weight, self._bias = weight, np.zeros(len(weight))

    def apply(self, tape: Tape, direction: Direction) -> Direction:
        if isinstance(direction, int):
            return tape.append(Dense(direction, self._weight, self._bias))
        used = np.flatnonzero(direction)
        return np.asarray(self._weight[:, used] @ direction[used])

    @cached_property
    def transposed(self) -> "Matrix":
        return Matrix(np.ascontiguousarray(self._weight.T))


@dataclass(frozen=True, eq=False)
class Links(LinearMap):
    """Adds input `starts[i]` to output `ends[i]`, for each i: it picks, spreads or sums."""

    starts: Array
    ends: Array
    inputs: int
    outputs: int

    @classmethod
    def spreading(cls, width: int) -> "Links":
        return cls(np.zeros(width, int), np.arange(width), 1, width)

    def apply(self, tape: Tape, direction: Direction) -> Direction:
        if not isinstance(direction, int):
            return np.bincount(self.ends, direction[self.starts], self.outputs)
        if self.outputs == 1 and np.array_equal(self.starts, np.arange(self.inputs)):
            return tape.total(direction)
        if self._matrix:
            return self._matrix.apply(tape, direction)
        choices, columns = np.ones(self.outputs, int), np.zeros(self.outputs, int)
        choices[self.ends], columns[self.ends] = 0, self.starts
        zero = [tape.scale(tape.spread(direction, 1), 0)] if choices.any() else []
        return tape.append(Pick((direction, *zero), choices, columns))

    @cached_property
    def transposed(self) -> "Links":
        return Links(self.ends, self.starts, self.outputs, self.inputs)

    @cached_property
    def _matrix(self) -> Matrix | None:
        """Only where some output is a sum."""
        if np.bincount(self.ends).max() == 1:
            return None
        if self.inputs * self.outputs > _MAX_LINKS:
            raise Refusal("it repeats too many values for a Jacobian; pick fewer inputs with --wrt")
        weight = np.zeros((self.outputs, self.inputs))
        np.add.at(weight, (self.ends, self.starts), 1)
        return Matrix(weight)
