"""Bring a network's weights into fp16's range, by powers of two, which change no result.

An importer folds input and output scaling into the weights, which may then be 1e-9 or 1e9. A
network's hidden values are taken to be near 1, and that tells the two kinds of factor apart.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from mpiinfer.backends.base import Unsupported
from mpiinfer.model.activations import Array
from mpiinfer.model.network import Network, reader_counts
from mpiinfer.model.steps import Activate, Dense, Scale, Step

_SMALLEST = 2.0**-13  # below this fp16 starts to lose bits
_LARGEST_OF_OUTPUT = 2.0**15
_LARGEST_OF_INPUT = 2.0**8  # larger weights are there because their input is tiny


def balanced(network: Network) -> Network:
    readers = reader_counts(network)
    dead, inner = _dead_units(network, readers), _feeding_a_layer(network)
    raw = _holding_inputs(network)
    steps: list[Step] = []
    numbers = {0: 0}
    for buffer, original in enumerate(network.steps, 1):
        step = original.renumbered(numbers)
        if isinstance(step, Dense):
            source = original.sources[0]
            weight, ins, outs = _split(step.weight, buffer in inner, dead[source], dead[buffer])
            if source in raw and buffer not in inner and (ins is not None or outs is not None):
                raise Unsupported(
                    "a layer leads straight from the inputs to the outputs, with weights too "
                    "large or too small for fp16; bf16 can hold them"
                )
            if ins is not None:
                step = replace(step, source=_scale(steps, step.source, ins, readers[source] == 1))
            _add_dense(steps, replace(step, weight=weight), outs)
        else:
            steps.append(step)
        numbers[buffer] = len(steps)
    class_buffer = network.class_buffer and numbers[network.class_buffer]
    return replace(network, steps=tuple(steps), class_buffer=class_buffer)


def needs_tiny_operands(step: Step) -> bool:
    """Whether tiny operands matter here. Beside an ordinary bias, what fp16 loses does not."""
    if not isinstance(step, Dense):
        return False
    is_small = np.abs(step.bias) < 2.0**-10 * np.abs(step.weight).max(axis=1)
    return bool(is_small.mean() >= 0.5)


def _split(
    weight: Array, is_inner: bool, dead_ins: Array, dead_outs: Array
) -> tuple[Array, Array | None, Array | None]:
    """The weights in range, and any factors that were taken out for their inputs and outputs."""
    # An inner layer's sums are most likely near 1. A last layer's may have any size.
    early = None if is_inner else _factors(weight, _LARGEST_OF_INPUT, dead_outs)
    weight = weight if early is None else weight / early[:, None]
    ins = _factors(weight.T, _LARGEST_OF_INPUT, dead_ins)
    weight = weight if ins is None else weight / ins
    late = _factors(weight, _LARGEST_OF_OUTPUT, dead_outs)
    if late is None:
        return weight, ins, early
    return weight / late[:, None], ins, late if early is None else early * late


def _factors(lines: Array, largest: float, is_dead: Array) -> Array | None:
    """A power of two near each line's largest weight, or None if all lines are in range."""
    sizes = np.abs(lines).max(axis=1)
    if ((sizes <= largest) & ((sizes >= _SMALLEST) | (sizes == 0) | is_dead)).all():
        return None
    return np.asarray(np.ldexp(np.float32(1), np.frexp(sizes)[1].clip(-120, 120)))


def _scale(steps: list[Step], source: int, factors: Array, is_only_reader: bool) -> int:
    before = steps[source - 1] if source else None
    if is_only_reader and isinstance(before, Scale):  # rows stream through one scaling, not two
        steps[source - 1] = replace(
            before, factor=before.factor * factors, shift=before.shift * factors
        )
        return source
    steps.append(Scale(source, 0 * factors, factors, 0 * factors))
    return len(steps)


def _add_dense(steps: list[Step], layer: Dense, factors: Array | None) -> None:
    if factors is None:
        steps.append(layer)
        return
    steps.append(Dense(layer.source, layer.weight, 0 * factors))
    steps.append(Scale(len(steps), 0 * factors, factors, layer.bias))
    if layer.activation:
        steps.append(Activate(len(steps), layer.outputs, layer.activation, layer.parameters))


def _feeding_a_layer(network: Network) -> set[int]:
    buffers: set[int] = set()
    for buffer, step in reversed(list(enumerate(network.steps, 1))):
        if isinstance(step, Dense) or buffer in buffers:
            buffers.update(step.sources)
    return buffers


def _holding_inputs(network: Network) -> set[int]:
    """The buffers that the inputs reach without passing through a layer."""
    buffers = {0}
    for buffer, step in enumerate(network.steps, 1):
        if not isinstance(step, Dense) and buffers.intersection(step.sources):
            buffers.add(buffer)
    return buffers


def _dead_units(network: Network, readers: Counter[int]) -> list[Array]:
    """Each buffer's units that weight decay left with next to nothing going in or out."""
    dead = [np.zeros(1, bool)] * (len(network.steps) + 1)
    for buffer, step in reversed(list(enumerate(network.steps, 1))):
        before = network.steps[step.sources[0] - 1] if step.sources[0] else None
        if isinstance(step, Dense) and isinstance(before, Dense) and readers[step.source] == 1:
            going_in = np.abs(before.weight).max(axis=1)
            coming_out = np.abs(step.weight) * ~dead[buffer][:, None]
            is_unheard = coming_out <= _SMALLEST * coming_out.max(axis=1, keepdims=True)
            dead[step.source] = (going_in <= _SMALLEST * going_in.max()) & is_unheard.all(axis=0)
    return dead
