"""Finds where a network would lose a row that its graph answers, for an infinity on the way.

The kernels pass every infinity on, to find bad rows. A graph may turn one back into a number, as
exp(log(0)) does. This follows the range of each buffer, from inputs that are finite.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from mpiinfer.model.activations import ACTIVATIONS
from mpiinfer.model.steps import (
    COMBINATIONS,
    Activate,
    Combine,
    Dense,
    Normalise,
    Reduce,
    Scale,
    Softmax,
    Step,
    operation_name,
)

_BOTH, _NEGATIVE, _POSITIVE = frozenset((-1, 1)), frozenset((-1,)), frozenset((1,))
_MAKERS = ("log", "exp", "sqrt", "reciprocal", "divide")
# The signs of the infinities that each of these turns into numbers.
_HIDES = {
    **dict.fromkeys(("relu", "elu", "softplus", "exp", "softmax", "largest", "maximum"), _NEGATIVE),
    **dict.fromkeys(("tanh", "sigmoid", "erf", "reciprocal", "positive"), _BOTH),
    "minimum": _POSITIVE,
}
_KEEP_INFINITY = ("dense", "scale", "pick", "add", "subtract", "multiply", "saturate")
_WIDE = 32  # so many infinities, each times a weight, are sure to have both signs


@dataclass(frozen=True)
class _Reach:
    """What the graph may hold in a buffer."""

    low: float
    high: float
    infinities: frozenset[int] = frozenset()  # their signs
    has_nan: bool = False
    # Of the step that made those, and what they have been through.
    maker: str = ""
    is_spoilt: bool = False  # whether a kernel may hold NaN, or the other sign
    layer_width: int = 0  # of a dense layer
    skips_zero: bool = False  # as constants of both signs do

    @property
    def may_be_zero(self) -> bool:
        return self.low <= 0 <= self.high and not self.skips_zero


@dataclass(frozen=True)
class HiddenInfinity:
    maker: str
    hider: str
    is_past_a_layer: bool

    def __str__(self) -> str:
        return f"its {self.maker} may give an infinity or NaN, which its {self.hider} takes in"


def follow_infinities(
    steps: list[Step], dtype: np.dtype[Any]
) -> tuple[list[Step], list[HiddenInfinity]]:
    """The steps, with `saturate` for each clip that meets an infinity; and what is still lost."""
    if not any(_name(step) in _MAKERS for step in steps):
        return steps, []
    largest = float(np.finfo(dtype).max)
    steps, reaches, hidden = list(steps), [_Reach(-largest, largest)], []
    powers = _powers(steps)
    for index, step in enumerate(steps):
        given = [reaches[source] for source in step.sources]
        if index + 1 in powers:
            given = [replace(given[0], infinities=frozenset())]
        for reach in given[-1:] if _name(step) == "divide" else given:
            if not _is_hidden(step, reach):
                continue
            if isinstance(step, Activate) and step.activation == "clip" and not reach.is_spoilt:
                steps[index] = step = replace(step, activation="saturate")
            else:
                hidden.append(HiddenInfinity(reach.maker, _name(step), reach.layer_width > 0))
        with np.errstate(all="ignore"):
            ends = np.array(_ends(step, given, dtype), float)
            low, high = np.nan_to_num(ends, nan=0).clip(-largest, largest).tolist()
        skips_zero = isinstance(step, Scale) and bool(step.shift.all() and not step.factor.any())
        reach = _Reach(low, high, skips_zero=skips_zero)
        reaches.append(_odd_values(step, given, reach, overflows=ends[1] > largest))
    return steps, hidden


def _name(step: Step) -> str:
    return step.activation if isinstance(step, Activate) else operation_name(step)


def _powers(steps: list[Step]) -> set[int]:
    """The buffers exp(p log(x)) that are only read where x is not 0, as x**p is built."""
    found = set()
    for step in (each for each in steps if _name(each) == "mask"):
        base, power = step.sources
        buffer = power
        names: list[str] = []
        while buffer > base and len(names) < 3:
            names.append(_name(steps[buffer - 1]))
            buffer = steps[buffer - 1].sources[0]
        if buffer == base and names == ["exp", "scale", "log"]:
            found.add(power)
    return found


def _hidden_signs(step: Step) -> frozenset[int]:
    if isinstance(step, Activate) and step.activation in ("clip", "saturate"):
        bounds = zip((-1, 1), step.parameters, strict=True)
        return frozenset(sign for sign, bound in bounds if np.isfinite(bound))
    return _BOTH if _name(step) == "divide" else _HIDES.get(_name(step), frozenset())


def _is_hidden(step: Step, reach: _Reach) -> bool:
    name = _name(step)
    if name == "relu" and reach.layer_width >= _WIDE:  # it leaves enough to spoil the next layer
        return False
    if name == "saturate" and not reach.is_spoilt:
        return False
    return bool(reach.infinities & _hidden_signs(step)) or (name == "positive" and reach.has_nan)


def _ends(step: Step, given: list[_Reach], dtype: np.dtype[Any]) -> tuple[float, float]:
    """The least and the greatest output. Either may be infinite."""
    name, low, high = _name(step), min(r.low for r in given), max(r.high for r in given)
    values: Any = [low, high]
    if isinstance(step, Dense):
        size = np.abs(step.weight).sum(axis=1) * max(-low, high) + np.abs(step.bias)
        values = [-size.max(), size.max()]
    elif isinstance(step, Scale):
        values = step.evaluate({step.source: np.array([[low], [high]])})
    elif name in ("sin", "cos") or isinstance(step, Normalise):
        values = [-step.outputs, step.outputs]
    elif isinstance(step, Softmax):
        values = [-np.inf, 0] if step.is_log else [0, 1]
    elif name in ("reciprocal", "divide") and given[-1].low <= 0 <= given[-1].high:
        values = [0 if low >= 0 else -np.inf, np.inf]
    elif isinstance(step, Activate):
        low = max(low, np.finfo(dtype).tiny * (name == "log")) if name in ("log", "sqrt") else low
        points = np.clip([low, -1, 0, high], low, max(low, high)).astype(dtype)
        values = ACTIVATIONS[name](points, *step.parameters)
        values = [-1, *values] if "gelu" in name or name == "silu" else values
    elif isinstance(step, Combine):
        corners = np.array(list(product(*((each.low, each.high) for each in given))))
        values = [*COMBINATIONS[name](*corners.T), *[0] * (name == "mask")]
        if name == "multiply" and step.sources[0] == step.sources[1]:
            values = np.square(np.clip([low, 0, high], low, high))
    elif isinstance(step, Reduce) and name == "sum":
        values = [-np.inf if low < 0 else low, np.inf if high > 0 else high]
    return float(np.min(values)), float(np.max(values))


def _odd_values(step: Step, given: list[_Reach], reach: _Reach, overflows: bool) -> _Reach:
    """Add the infinities and NaN that pass through the step, and those that it makes."""
    name, operand = _name(step), given[-1]
    odd = [each for each in given if each.infinities or each.has_nan]
    if odd and name != "positive":
        signs = frozenset().union(*(each.infinities for each in odd))
        width = max(each.layer_width for each in odd)
        if isinstance(step, Dense):
            signs = _BOTH if signs and width < _WIDE else frozenset()
            width = step.outputs
        elif isinstance(step, Scale):
            signs = frozenset(s * int(f) for s in signs for f in set(np.sign(step.factor)) if f)
        elif name in ("subtract", "multiply", "divide", "abs", "leaky_relu"):
            signs = _BOTH if signs else signs
        else:
            signs -= _hidden_signs(step)
        is_spoilt = name not in _KEEP_INFINITY or any(each.is_spoilt for each in odd)
        reach = _Reach(reach.low, reach.high, signs, True, odd[0].maker, is_spoilt, width)
    made: frozenset[int] = frozenset()
    if name == "log" and operand.low <= 0:
        made = _NEGATIVE
    elif name in ("reciprocal", "divide") and operand.may_be_zero:
        made = _BOTH
        reach = replace(reach, is_spoilt=True)  # the kernels do not keep the sign of a zero
    elif name == "exp" and overflows:
        made = _POSITIVE
    if made or (name == "sqrt" and operand.low < 0):
        return replace(reach, infinities=reach.infinities | made, has_nan=True, maker=name)
    return reach
