"""A network as plain data, and its reference evaluation.

A network is a straight-line program over one row. Buffer 0 is the input, step i writes buffer
i + 1, and the last buffer is the output.
"""

import hashlib
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpiinfer.errors import InputError, Refusal
from mpiinfer.model.activations import Array
from mpiinfer.model.base import Description, Model
from mpiinfer.model.precision import narrowed, widened
from mpiinfer.model.steps import Dense, Softmax, Step, describe_step, parameter_count
from mpiinfer.support.formatting import counted, first_few

Floats = NDArray[np.floating[Any]]  # float32, or float64 for fp64

MAX_WIDTH = 65_536
MAX_LAYERS = 256


class Jacobian(NamedTuple):
    """Of a network whose output is another's scores and then, score by score, their derivatives."""

    scores_buffer: int  # the steps up to this one are the other network
    wrt: tuple[int, ...]  # the inputs' positions
    is_forward: bool


@dataclass(frozen=True, eq=False)
class Network(Model):
    """It has `fields` only if an input takes whole numbers, which it checks and holds as floats."""

    runtime = "fused"

    inputs: int
    steps: tuple[Step, ...] = field(repr=False)
    labels: tuple[str, ...]  # a name for each column of the deciding buffer
    class_buffer: int | None = field(default=None, repr=False)  # only a classifier has one
    output_names: tuple[str, ...] = field(default=(), repr=False)
    # In fp32: the steps from before their constants were rounded, if any were.
    unrounded: tuple[Step, ...] = field(default=(), repr=False)
    jacobian: Jacobian | None = field(default=None, repr=False)

    @property
    def outputs(self) -> int:
        return self.steps[-1].outputs

    @property
    def is_classifier(self) -> bool:
        return bool(self.class_buffer)

    @property
    def widths(self) -> list[int]:
        own = self.steps[: scores_buffer(self)]
        return [self.inputs, *(step.outputs for step in own if isinstance(step, Dense))]

    @property
    def multiply_adds(self) -> int:
        return sum(step.weight.size for step in dense_steps(self))

    def digest(self) -> str:
        """Resume state holds it, so the steps' class names and fields must stay."""
        digest = hashlib.sha256(repr(self.class_buffer).encode())
        for step in self.steps:
            digest.update(type(step).__name__.encode())
            for each in vars(step).values():
                digest.update(each.tobytes() if isinstance(each, np.ndarray) else b"%a" % (each,))
        return digest.hexdigest()

    def describe(self) -> Description:
        counts = list(map(parameter_count, self.steps))
        size = f"{counted(sum(counts), 'parameter')}, {counted(self.multiply_adds, 'multiply-add')}"
        deciding = f"a label goes by the largest value of step {self.class_buffer}"
        sources = ([str(each or "input") for each in step.sources] for step in self.steps)
        return Description(
            [("", deciding if self.class_buffer else ""), ("Size", f"{size} a row")],
            {
                "Step": list(range(1, len(self.steps) + 1)),
                "Does": list(map(describe_step, self.steps)),
                "Reads": [first_few(each, 4) for each in sources],
                "Width": [step.outputs for step in self.steps],
                "Parameters": counts,
            },
        )

    def held_for(self, precision: str | None, name: str = "the model") -> "Network":
        try:
            return in_fp64(self) if (precision or self.own_precision) == "fp64" else in_fp32(self)
        except Refusal as refusal:
            cause = str(refusal).partition(";")[0]
            remedy = "leave --precision out, to compute in fp64"
            raise InputError(f"{name}: {cause}; {remedy}") from None

    def ranks_classes(self) -> bool:
        buffers = reference_buffers(self, np.random.default_rng(0).normal(size=(16, self.inputs)))
        return is_label_mostly_top(buffers[-1], buffers[deciding_buffer(self)].argmax(axis=1))


def in_fp64(network: Network) -> Network:
    if network.precision == "fp64":
        return network
    steps = widened(network.unrounded or network.steps)
    return replace(network, steps=steps, precision="fp64", unrounded=())


def in_fp32(network: Network) -> Network:
    """Raises `Refusal` if float32 cannot hold its constants."""
    if network.precision == "fp32":
        return network
    steps, unrounded = narrowed(network.steps)
    return replace(network, steps=steps, precision="fp32", unrounded=unrounded)


def require_derivable(model: Model, precision: str, name: str) -> Network:
    if not isinstance(model, Network):
        reason = f" ({model.runtime_reason})" if model.runtime_reason else ""
        raise InputError(
            f"{name}: a Jacobian needs a dense network on the fused kernels, and this runs through "
            f"{model.runtime}{reason}; take the derivatives in the framework that trained it"
        )
    if precision not in ("fp32", "fp64"):
        raise InputError(f"{name}: a Jacobian is not computed in {precision}; use fp32 or fp64")
    return model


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


def scores_buffer(network: Network) -> int:
    return network.jacobian.scores_buffer if network.jacobian else len(network.steps)


def deciding_buffer(network: Network) -> int:
    """A row's label is the place of this buffer's largest value. Later steps are for scores."""
    return network.class_buffer or scores_buffer(network)


def reader_counts(network: Network) -> Counter[int]:
    """By buffer. Choosing the label counts as reading."""
    readers = Counter(source for step in network.steps for source in step.sources)
    readers[deciding_buffer(network)] += 1
    return readers


def dense_steps(network: Network) -> list[Dense]:
    return [step for step in network.steps if isinstance(step, Dense)]


def weight_owners(network: Network) -> list[int]:
    """By step: the first with the same weights and biases. Only a Jacobian's steps share them."""
    firsts: dict[tuple[int, int], int] = {}
    return [
        firsts.setdefault((id(step.weight), id(step.bias)), index)
        if network.jacobian and isinstance(step, Dense)
        else index
        for index, step in enumerate(network.steps)
    ]


def buffer_widths(network: Network) -> list[int]:
    return [network.inputs, *(step.outputs for step in network.steps)]


def is_label_mostly_top(scores: Array, labels: Array) -> bool:
    """Whether the largest score is the label's, as it is not where the scores are distances."""
    is_valid = np.isfinite(scores).all(axis=1) & (labels < scores.shape[1])
    scores, labels = scores[is_valid], labels[is_valid]
    is_largest = scores[np.arange(len(scores)), labels] == scores.max(axis=1, initial=-np.inf)
    return bool(2 * is_largest.sum() >= len(scores))


def reference_buffers(
    network: Network, rows: NDArray[Any], dtype: type[np.floating[Any]] = np.float64
) -> list[NDArray[Any]]:
    """Every buffer's values for `rows`, computed plainly in `dtype`."""
    with np.errstate(all="ignore"):
        buffers = [rows.astype(dtype)]
        for step in network.steps:
            buffers.append(step.evaluate(buffers))
    return buffers
