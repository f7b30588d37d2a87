"""The derivative of each kind of step, in steps that the kernels already have.

At a kink the slope is PyTorch's: 0 for ReLU and abs, the left one for leaky ReLU and ELU, 1 at
the bounds of a clip, and equal shares among values that tie for the largest.
"""

import math
from collections.abc import Callable

import numpy as np

from mpiinfer.model.steps import (
    Activate,
    Combine,
    Dense,
    Normalise,
    Pick,
    Reduce,
    Scale,
    Softmax,
    Step,
)
from mpiinfer.model.tape import Factors, LinearMap, Links, Matrix, Slopes, Tape

Chain = list[LinearMap]  # in forward order. A derivative is the sum of some chains.

_FLAT = 40  # beyond this, bell curves are 0 and sigmoids 0 or 1, even in float64


def _is_positive(tape: Tape, x: int) -> int:
    return tape.activate(x, "positive")


def _sign(tape: Tape, x: int) -> int:
    return tape.combine("subtract", _is_positive(tape, x), _is_positive(tape, tape.scale(x, -1)))


def _are_equal(tape: Tape, x: int, y: int) -> int:
    """1 or 0. One of them may be infinite."""
    gap = tape.activate(tape.combine("subtract", x, y), "saturate", -1, 1)
    return tape.scale(_is_positive(tape, tape.activate(gap, "abs")), -1, 1)


def _bell(tape: Tape, x: int, width: float) -> int:
    """exp(-x^2 / width)"""
    near = tape.activate(x, "clip", -_FLAT, _FLAT)
    return tape.activate(tape.scale(tape.product(near, near), -1 / width), "exp")


def _elu(tape: Tape, x: int, y: int, alpha: float) -> int:
    is_above = _is_positive(tape, x)
    curve = tape.activate(tape.activate(x, "clip", -math.inf, 0), "exp")
    below = tape.product(curve, tape.scale(is_above, -alpha, alpha))
    return tape.combine("add", is_above, below)


def _gelu(tape: Tape, x: int, y: int, _: float) -> int:
    mass = tape.scale(tape.activate(tape.scale(x, math.sqrt(0.5)), "erf"), 0.5, 0.5)
    density = tape.scale(_bell(tape, x, 2), 1 / math.sqrt(2 * math.pi))
    return tape.combine("add", mass, tape.product(x, density))


def _gelu_tanh(tape: Tape, x: int, y: int, _: float) -> int:
    x, linear = tape.activate(x, "clip", -_FLAT, _FLAT), math.sqrt(8 / math.pi)
    square, cubic = tape.product(x, x), 0.044715 * linear
    gate = tape.activate(tape.product(x, tape.scale(square, cubic, linear)), "sigmoid")
    inner = tape.product(tape.scale(gate, -1, 1), tape.scale(square, 3 * cubic, linear))
    return tape.combine("add", gate, tape.product(y, inner))


def _silu(tape: Tape, x: int, y: int, _: float) -> int:
    gate = tape.activate(x, "sigmoid")
    return tape.combine("add", gate, tape.product(y, tape.scale(gate, -1, 1)))


def _root(tape: Tape, x: int, y: int, _: float) -> int:
    """At 0 its slope is infinite. But a norm, or the root of a ReLU, has only a kink there."""
    slope = tape.scale(tape.activate(y, "reciprocal"), 0.5)
    is_fused = isinstance(tape.steps[y - 1], Dense)
    return tape.combine("mask", y, slope) if not is_fused and _is_flat_at_zero(tape, x) else slope


def _is_flat_at_zero(tape: Tape, buffer: int) -> bool:
    """Whether it is a sum of squares and of values that were cut off at 0."""
    pending, seen = [buffer], {buffer}
    while pending:
        if not (buffer := pending.pop()):
            return False
        match step := tape.steps[buffer - 1]:
            case Dense(activation="relu") | Activate(activation="relu"):
                continue
            case Activate(activation="clip", parameters=(0, _)):
                continue
            case Combine(operation="multiply") if step.sources[0] == step.sources[1]:
                continue
            case Scale() if not (step.centre.any() or step.shift.any() or (step.factor < 0).any()):
                pass
            case Pick() | Reduce(operation="sum") | Combine(operation="add"):
                pass
            case _:
                return False
        pending += set(step.sources) - seen
        seen |= set(step.sources)
    return True


# Each takes the function's input, its output and its first parameter, and gives the slope's buffer.
_Slope = Callable[[Tape, int, int, float], int]
_FROM_THE_OUTPUT: dict[str, _Slope] = {
    "relu": lambda tape, x, y, _: _is_positive(tape, y),
    "tanh": lambda tape, x, y, _: tape.scale(tape.product(y, y), -1, 1),
    "sigmoid": lambda tape, x, y, _: tape.product(y, tape.scale(y, -1, 1)),
    "exp": lambda tape, x, y, _: y,
    "sqrt": _root,
    "reciprocal": lambda tape, x, y, _: tape.scale(tape.product(y, y), -1),
}
_FROM_THE_INPUT: dict[str, _Slope] = {
    "leaky_relu": lambda tape, x, y, slope: tape.scale(_is_positive(tape, x), 1 - slope, slope),
    "elu": _elu,
    "clip": lambda tape, x, y, _: _are_equal(tape, x, y),
    "saturate": lambda tape, x, y, _: _are_equal(tape, x, y),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": _silu,
    "softplus": lambda tape, x, y, _: tape.activate(x, "sigmoid"),
    "sin": lambda tape, x, y, _: tape.activate(x, "cos"),
    "cos": lambda tape, x, y, _: tape.scale(tape.activate(x, "sin"), -1),
    "log": lambda tape, x, y, _: tape.activate(x, "reciprocal"),
    "erf": lambda tape, x, y, _: tape.scale(_bell(tape, x, 1), 2 / math.sqrt(math.pi)),
    "abs": lambda tape, x, y, _: _sign(tape, x),
}
_CASTS = ("to_float16", "to_bfloat16", "to_float32")


def needs_its_input(activation: str | None) -> bool:
    """Whether its slope does, so that it cannot be part of a dense step."""
    return activation in _FROM_THE_INPUT


def derivative(tape: Tape, step: Step, y: int, place: int) -> list[Chain]:
    """Of buffer `y`, which `step` writes, with respect to `step.sources[place]`."""
    x = step.sources[place]
    if isinstance(step, Scale):
        return [[Factors(step.factor)]]
    if isinstance(step, Pick):
        ends = np.flatnonzero(step.choices == place)
        return [[Links(step.columns[ends], ends, tape.widths[x], step.outputs)]] * bool(len(ends))
    if isinstance(step, Combine):
        widening = [Links.spreading(step.outputs)] * (tape.widths[x] < step.outputs)
        return [[*widening, *chain] for chain in _of_combination(tape, step, y, place)]
    if isinstance(step, Softmax | Normalise | Reduce):
        return _of_whole_row(tape, step, x, y)
    if step.activation == "positive":
        return []
    chain: Chain = [Matrix(step.weight)] if isinstance(step, Dense) else []
    if step.activation and step.activation not in _CASTS:
        slope = (_FROM_THE_OUTPUT | _FROM_THE_INPUT)[step.activation]
        chain.append(Slopes(slope(tape, x, y, step.parameters[0])))
    return [chain]


def _of_combination(tape: Tape, step: Combine, y: int, place: int) -> list[Chain]:
    own, other = step.sources[place], step.sources[1 - place]
    match step.operation, place:
        case ("add", _) | ("subtract", 0):
            return [[]]
        case "subtract", _:
            return [[Factors(-1.0)]]
        case "multiply", _:
            slopes = other
        case "divide", 0:
            slopes = tape.activate(other, "reciprocal")
        case "divide", _:
            slopes = tape.scale(tape.combine("divide", y, own), -1)
        case "mask", 0:
            return []
        case "mask", _:
            slopes = _is_positive(tape, tape.activate(other, "abs"))
        case _:
            lead = _sign(tape, tape.combine("subtract", own, other))
            slopes = tape.scale(lead, 0.5 if step.operation == "maximum" else -0.5, 0.5)
    return [[Slopes(slopes)]]


def _of_whole_row(tape: Tape, step: Softmax | Normalise | Reduce, x: int, y: int) -> list[Chain]:
    width = tape.widths[x]
    spread = Links.spreading(width)
    total = spread.transposed
    if isinstance(step, Reduce):
        if step.operation == "sum":
            return [[total]]
        ties = _are_equal(tape, x, y)
        return [[Slopes(tape.combine("divide", ties, tape.total(ties))), total]]
    if isinstance(step, Softmax):
        shares = Slopes(tape.activate(y, "exp") if step.is_log else y)
        after: Chain = [] if step.is_log else [shares]
        return [after, [shares, total, Factors(-1.0), spread, *after]]
    gaps = tape.combine("subtract", x, tape.scale(tape.total(x), 1 / width))
    variance = tape.scale(tape.total(tape.product(gaps, gaps)), 1 / width, step.epsilon)
    gain = Slopes(tape.activate(tape.activate(variance, "sqrt"), "reciprocal"))
    less_mean: Chain = [total, Factors(-1 / width), gain, spread]
    return [[gain], less_mean, [Slopes(y), *less_mean, Slopes(y)]]
