"""Bring a network's weights into fp16's range, by powers of two, which change no result.

An importer folds input and output scaling into the weights, which may then be 1e-9 or 1e9.
"""

from dataclasses import replace

import numpy as np

from mpiinfer.activations import Array
from mpiinfer.network import Network, dense_steps
from mpiinfer.steps import Activate, Dense, Scale, Step

_SMALLEST = 2.0**-13  # below this fp16 starts to lose bits
_LARGEST = 2.0**15
_LARGEST_FOR_INPUTS = 2.0**8  # larger weights are there because their input is tiny


def balanced(network: Network) -> Network:
    first = dense_steps(network)[0]
    is_scaled = first.source > 0 and isinstance(network.steps[first.source - 1], Scale)
    steps: list[Step] = []
    numbers = {0: 0}
    for buffer, original in enumerate(network.steps, 1):
        step = original.renumbered(numbers)
        if isinstance(step, Dense):
            _add_dense(steps, step, has_raw_inputs=original is first and not is_scaled)
        else:
            steps.append(step)
        numbers[buffer] = len(steps)
    class_buffer = network.class_buffer and numbers[network.class_buffer]
    return replace(network, steps=tuple(steps), class_buffer=class_buffer)


def _add_dense(steps: list[Step], layer: Dense, has_raw_inputs: bool) -> None:
    sizes = _factors(layer.weight.T, _LARGEST_FOR_INPUTS) if has_raw_inputs else None
    if sizes is not None:
        steps.append(Scale(layer.source, 0 * sizes, sizes, 0 * sizes))
        layer = replace(layer, source=len(steps), weight=layer.weight / sizes)
    sizes = _factors(layer.weight, _LARGEST)
    if sizes is None:
        steps.append(layer)
        return
    steps.append(Dense(layer.source, layer.weight / sizes[:, None], 0 * sizes))
    steps.append(Scale(len(steps), 0 * sizes, sizes, layer.bias))
    if layer.activation:
        steps.append(Activate(len(steps), layer.outputs, layer.activation, layer.parameters))


def _factors(lines: Array, largest: float) -> Array | None:
    """A power of two near each line's largest weight, or None if all lines are in range."""
    sizes = np.abs(lines).max(axis=1)
    if ((sizes == 0) | ((sizes >= _SMALLEST) & (sizes <= largest))).all():
        return None
    return np.asarray(np.ldexp(np.float32(1), np.frexp(sizes)[1].clip(-120, 120)))
