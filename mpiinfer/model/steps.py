"""The kinds of step in a network, each with its plain NumPy meaning.

A step reads the buffers numbered in `sources`, and gives `outputs` values for each row.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from mpiinfer.model.activations import ACTIVATIONS, Array, Parameters

Buffers = Sequence[Array] | Mapping[int, Array]  # each shaped (rows, width)

COMBINATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    # Unlike a product, this drops a NaN or an infinity where `left` is 0.
    "mask": lambda left, right: np.where(left != 0, right, 0) + 0 * left,
}


@dataclass(frozen=True, eq=False)
class _OneSource:
    source: int

    @property
    def sources(self) -> tuple[int, ...]:
        return (self.source,)

    def renumbered(self, numbers: Mapping[int, int]) -> Self:
        return replace(self, source=numbers[self.source])


@dataclass(frozen=True, eq=False)
class Dense(_OneSource):
    weight: Array  # (outputs, inputs), finite
    bias: Array
    activation: str | None = None
    parameters: Parameters = (0.0, 0.0)

    @property
    def inputs(self) -> int:
        return int(self.weight.shape[1])

    @property
    def outputs(self) -> int:
        return int(self.weight.shape[0])

    def evaluate(self, buffers: Buffers) -> Array:
        values = buffers[self.source]
        sums: Array = values @ self.weight.T.astype(values.dtype, copy=False) + self.bias
        return ACTIVATIONS[self.activation](sums, *self.parameters) if self.activation else sums


@dataclass(frozen=True, eq=False)
class Activate(_OneSource):
    outputs: int
    activation: str
    parameters: Parameters = (0.0, 0.0)

    def evaluate(self, buffers: Buffers) -> Array:
        return ACTIVATIONS[self.activation](buffers[self.source], *self.parameters)


@dataclass(frozen=True, eq=False)
class Scale(_OneSource):
    """`(x - centre) * factor + shift`. Centring first keeps the digits of 1e6 + 0.5."""

    centre: Array
    factor: Array
    shift: Array

    @property
    def outputs(self) -> int:
        return len(self.factor)

    def evaluate(self, buffers: Buffers) -> Array:
        return np.asarray((buffers[self.source] - self.centre) * self.factor + self.shift)


@dataclass(frozen=True, eq=False)
class Softmax(_OneSource):
    outputs: int
    is_log: bool = False

    def evaluate(self, buffers: Buffers) -> Array:
        values = buffers[self.source]
        gaps = values - values.max(axis=1, keepdims=True)
        total = np.exp(gaps).sum(axis=1, keepdims=True)
        return np.asarray(gaps - np.log(total) if self.is_log else np.exp(gaps) / total)


@dataclass(frozen=True, eq=False)
class Normalise(_OneSource):
    """LayerNorm, less its gain and bias."""

    outputs: int
    epsilon: float

    def evaluate(self, buffers: Buffers) -> Array:
        values = buffers[self.source]
        variance = values.var(axis=1, keepdims=True) + self.epsilon
        return np.asarray((values - values.mean(axis=1, keepdims=True)) / np.sqrt(variance))


@dataclass(frozen=True, eq=False)
class Reduce(_OneSource):
    operation: Literal["sum", "largest"]
    outputs: Literal[1] = 1

    def evaluate(self, buffers: Buffers) -> Array:
        reduce = np.sum if self.operation == "sum" else np.max
        return np.asarray(reduce(buffers[self.source], axis=1, keepdims=True))


@dataclass(frozen=True, eq=False)
class Combine:
    """Two buffers, value by value. One that is 1 wide serves every column of the other."""

    sources: tuple[int, ...]
    outputs: int
    operation: str

    def renumbered(self, numbers: Mapping[int, int]) -> Self:
        return replace(self, sources=tuple(numbers[source] for source in self.sources))

    def evaluate(self, buffers: Buffers) -> Array:
        return COMBINATIONS[self.operation](*(buffers[source] for source in self.sources))


@dataclass(frozen=True, eq=False)
class Pick:
    """Output j is column `columns[j]` of buffer `sources[choices[j]]`."""

    sources: tuple[int, ...]
    choices: Array
    columns: Array

    @property
    def outputs(self) -> int:
        return len(self.columns)

    def renumbered(self, numbers: Mapping[int, int]) -> Self:
        return replace(self, sources=tuple(numbers[source] for source in self.sources))

    def evaluate(self, buffers: Buffers) -> Array:
        parts = [buffers[source] for source in self.sources]
        starts = np.cumsum([0, *(part.shape[1] for part in parts)])
        return np.hstack(parts)[:, starts[self.choices] + self.columns]


Step = Dense | Activate | Scale | Softmax | Normalise | Reduce | Combine | Pick

# In the order of kernels/steps.h. Exported files store a name's place here, so a new one goes last.
OPERATIONS = (
    *("dense", "activate", "scale", "pick", *COMBINATIONS),
    *("sum", "largest", "softmax", "log_softmax", "normalise"),
)
FUNCTIONS = (None, *ACTIVATIONS)


def operation_name(step: Step) -> str:
    if isinstance(step, Combine | Reduce):
        return step.operation
    if isinstance(step, Softmax) and step.is_log:
        return "log_softmax"
    return type(step).__name__.lower()


def step_codes(step: Step) -> tuple[int, int, float, float]:
    """The numbers of its operation and its function, and its two parameters."""
    function, parameters = None, (0.0, 0.0)
    if isinstance(step, Dense | Activate):
        function, parameters = step.activation, step.parameters
    elif isinstance(step, Normalise):
        parameters = (step.epsilon, 0.0)
    return OPERATIONS.index(operation_name(step)), FUNCTIONS.index(function), *parameters


def parameter_count(step: Step) -> int:
    if isinstance(step, Scale):
        changes = (step.centre.any(), (step.factor != 1).any(), step.shift.any())
        return step.outputs * int(sum(changes))
    if isinstance(step, Dense):
        return step.weight.size + (step.outputs if step.bias.any() else 0)
    return 0


def describe_step(step: Step) -> str:
    if not isinstance(step, Dense | Activate) or not step.activation:
        return operation_name(step)
    parameters = step.parameters[: ACTIVATIONS[step.activation].parameter_count]
    text = f"dense, {step.activation}" if isinstance(step, Dense) else step.activation
    return f"{text}({', '.join(f'{value:g}' for value in parameters)})" if parameters else text
