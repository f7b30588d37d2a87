"""A network as plain data, and its reference evaluation.

A network is a straight-line program over one row. Buffer 0 is the input, step i writes buffer
i + 1, and the last buffer is the output.
"""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

MAX_WIDTH = 65_536
MAX_LAYERS = 256


@dataclass(frozen=True, eq=False)
class Dense:
    source: int
    weight: Floats  # (outputs, inputs), finite
    bias: Floats
    activation: Literal["relu"] | None

    @property
    def inputs(self) -> int:
        return int(self.weight.shape[1])

    @property
    def outputs(self) -> int:
        return int(self.weight.shape[0])


@dataclass(frozen=True)
class Softmax:
    source: int
    outputs: int


Step = Dense | Softmax


@dataclass(frozen=True, eq=False)
class Network:
    inputs: int
    steps: tuple[Step, ...] = field(repr=False)
    labels: tuple[str, ...]

    @property
    def outputs(self) -> int:
        return self.steps[-1].outputs


def classifier(layers: list[tuple[Floats, Floats]], labels: tuple[str, ...]) -> Network:
    """Dense layers, given as (weight, bias), with ReLU between them and softmax at the end."""
    dense = [
        Dense(index, weight, bias, "relu" if index < len(layers) - 1 else None)
        for index, (weight, bias) in enumerate(layers)
    ]
    return Network(dense[0].inputs, (*dense, Softmax(len(dense), dense[-1].outputs)), labels)


def dense_steps(network: Network) -> list[Dense]:
    return [step for step in network.steps if isinstance(step, Dense)]


def layer_widths(network: Network) -> list[int]:
    """The input's width, then each dense step's."""
    return [network.inputs, *(step.outputs for step in dense_steps(network))]


def ends_in_softmax(network: Network) -> bool:
    return isinstance(network.steps[-1], Softmax)


def multiply_adds(network: Network) -> int:
    return sum(step.weight.size for step in dense_steps(network))


def fingerprint(network: Network) -> str:
    digest = hashlib.sha256()
    for step in dense_steps(network):
        digest.update(repr((step.source, step.weight.shape, step.activation)).encode())
        digest.update(step.weight.tobytes() + step.bias.tobytes())
    return digest.hexdigest()


def reference_buffers(
    network: Network, rows: NDArray[Any], dtype: type[np.floating[Any]] = np.float64
) -> list[NDArray[Any]]:
    """Every buffer's values for `rows`, computed plainly in `dtype`."""
    with np.errstate(all="ignore"):
        buffers = [rows.astype(dtype)]
        for step in network.steps:
            values = buffers[step.source]
            if isinstance(step, Dense):
                values = values @ step.weight.T.astype(dtype) + step.bias
                buffers.append(np.maximum(values, 0) if step.activation == "relu" else values)
            else:
                powers = np.exp(values - values.max(axis=1, keepdims=True))
                buffers.append(powers / powers.sum(axis=1, keepdims=True))
    return buffers
