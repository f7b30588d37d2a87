"""A network as plain data, and its reference evaluation.

A network is a straight-line program over one row. Buffer 0 is the input, step i writes buffer
i + 1, and the last buffer is the output.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.fields import Field
from mpiinfer.steps import Dense, Softmax, Step

Floats = NDArray[np.floating[Any]]  # float32, or float64 for fp64

MAX_WIDTH = 65_536
MAX_LAYERS = 256


@dataclass(frozen=True, eq=False)
class Network:
    inputs: int
    steps: tuple[Step, ...] = field(repr=False)
    labels: tuple[str, ...]  # a name for each column of the deciding buffer
    class_buffer: int | None = field(default=None, repr=False)  # only a classifier has one
    output_names: tuple[str, ...] = field(default=(), repr=False)
    row_shape: tuple[int, ...] = field(default=(), repr=False)  # where the file states it
    tensor_sizes: dict[str, int] = field(default_factory=dict, repr=False)  # of a graph's inputs
    notes: tuple[str, ...] = field(default=(), repr=False)
    other_files: tuple[Path, ...] = field(default=(), repr=False)  # that hold its weights
    output_sizes: dict[str, int] = field(default_factory=dict, repr=False)  # of a graph's outputs
    output_axes: dict[str, str] = field(default_factory=dict, repr=False)  # where one has a name
    feature_names: tuple[str, ...] = field(default=(), repr=False)  # of a lone input's values
    # A graph's inputs, if any takes whole numbers. Rows are checked, and then held as floats.
    fields: tuple[Field, ...] = field(default=(), repr=False)
    precision: str = "fp32"  # or "fp64": of its constants, and so of its rows and scores
    is_float64: bool = field(default=False, repr=False)  # whether the model itself is
    # In fp32: the steps from before their constants were rounded, if any were.
    unrounded: tuple[Step, ...] = field(default=(), repr=False)

    @property
    def outputs(self) -> int:
        return self.steps[-1].outputs

    @property
    def is_classifier(self) -> bool:
        return bool(self.class_buffer)


def float_type(precision: str) -> np.dtype[Any]:
    """Of rows and scores. Tensor cores take and give float32 too."""
    return np.dtype(np.float64 if precision == "fp64" else np.float32)


def classifier(layers: list[tuple[Floats, Floats]], labels: tuple[str, ...]) -> Network:
    """Dense layers, given as (weight, bias), with ReLU between them and softmax at the end."""
    dense = [
        Dense(index, weight, bias, "relu" if index < len(layers) - 1 else None)
        for index, (weight, bias) in enumerate(layers)
    ]
    steps: tuple[Step, ...] = (*dense, Softmax(len(dense), dense[-1].outputs))
    return Network(dense[0].inputs, steps, labels, len(dense), labels)


def deciding_buffer(network: Network) -> int:
    """A row's label is the place of this buffer's largest value. Later steps are for scores."""
    return network.class_buffer or len(network.steps)


def reader_counts(network: Network) -> Counter[int]:
    """By buffer. Choosing the label counts as reading."""
    readers = Counter(source for step in network.steps for source in step.sources)
    readers[deciding_buffer(network)] += 1
    return readers


def dense_steps(network: Network) -> list[Dense]:
    return [step for step in network.steps if isinstance(step, Dense)]


def buffer_widths(network: Network) -> list[int]:
    return [network.inputs, *(step.outputs for step in network.steps)]


def layer_widths(network: Network) -> list[int]:
    """The input's width, then each dense step's."""
    return [network.inputs, *(step.outputs for step in dense_steps(network))]


def multiply_adds(network: Network) -> int:
    return sum(step.weight.size for step in dense_steps(network))


def fingerprint(network: Network) -> str:
    """A digest of the steps. Resume state holds it, so their class names and fields must stay."""
    digest = hashlib.sha256(repr(network.class_buffer).encode())
    for step in network.steps:
        digest.update(type(step).__name__.encode())
        for value in vars(step).values():
            digest.update(value.tobytes() if isinstance(value, np.ndarray) else b"%a" % (value,))
    return digest.hexdigest()


def reference_buffers(
    network: Network, rows: NDArray[Any], dtype: type[np.floating[Any]] = np.float64
) -> list[NDArray[Any]]:
    """Every buffer's values for `rows`, computed plainly in `dtype`."""
    with np.errstate(all="ignore"):
        buffers = [rows.astype(dtype)]
        for step in network.steps:
            buffers.append(step.evaluate(buffers))
    return buffers
