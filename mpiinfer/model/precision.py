"""A network's steps with their constants in float32 or float64."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mpiinfer.errors import Refusal
from mpiinfer.model.activations import Array
from mpiinfer.model.steps import Activate, Dense, Scale, Step

_FLOAT32, _FLOAT64 = np.finfo(np.float32), np.finfo(np.float64)
Steps = tuple[Step, ...]


def widened(steps: Sequence[Step]) -> Steps:
    convert = _once_each(_float64)
    return tuple(_converted(step, convert) for step in steps)


def narrowed(steps: Sequence[Step]) -> tuple[Steps, Steps]:
    """The rounded steps, and the exact ones. Raises `Refusal` if float32 cannot hold them."""
    convert = _once_each(_float32)
    rounded = tuple(_converted(_for_fp32(step), convert) for step in steps)
    # Most weights of a float32 model lose nothing, and need no second copy.
    smallest = _once_each(
        lambda exact: convert(exact) if (convert(exact) == exact).all() else exact
    )
    exact = (replace(s, weight=smallest(s.weight)) if isinstance(s, Dense) else s for s in steps)
    return rounded, tuple(exact)


def finite_steps(steps: Sequence[Step]) -> Steps:
    """Steps as they were built, made fit for the kernels in fp64."""
    return widened([_with_parameters_in(step, np.float64) for step in steps])


def _once_each(convert: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Steps that share an array go on sharing it. The arrays must outlive the result."""
    found: dict[int, Array] = {}

    def converted(values: Array) -> Array:
        if id(values) not in found:
            found[id(values)] = convert(values)
        return found[id(values)]

    return converted


def _for_fp32(step: Step) -> Step:
    if isinstance(step, Dense) and step.activation == "to_float32":
        step = replace(step, activation=None)
    elif isinstance(step, Activate) and step.activation == "to_float32":
        step = replace(step, activation="clip", parameters=(-np.inf, np.inf))
    if isinstance(step, Scale) and (np.abs(step.factor[step.factor != 0]) < _FLOAT32.tiny).any():
        raise Refusal("it scales by less than float32 can hold; export it in other units")
    return _with_parameters_in(step, np.float32)


def _with_parameters_in(step: Step, kind: type[np.float32 | np.float64]) -> Step:
    if not isinstance(step, Dense | Activate):
        return step
    largest = np.inf if step.activation == "saturate" else float(np.finfo(kind).max)
    with np.errstate(over="ignore"):
        a, b = np.clip(step.parameters, -largest, largest).astype(kind).tolist()
    return replace(step, parameters=(a, b))


def _converted(step: Step, convert: Callable[[Array], Array]) -> Step:
    if isinstance(step, Dense):
        return replace(step, weight=convert(step.weight), bias=convert(step.bias))
    if isinstance(step, Scale):
        return Scale(step.source, *map(convert, (step.centre, step.factor, step.shift)))
    return step


def _float64(values: Array) -> Array:
    return _finite(np.ascontiguousarray(values, np.float64), "")


def _float32(values: Array) -> Array:
    if values.ndim == 1:  # the largest number stands for a bound that is infinite
        is_unbounded = np.abs(values) == _FLOAT64.max
        values = np.where(is_unbounded, np.sign(values) * _FLOAT32.max, values)
    with np.errstate(over="ignore"):
        return _finite(np.ascontiguousarray(values, np.float32), " in float32")


def _finite(values: Array, where: str) -> Array:
    if not np.isfinite(values).all():
        raise Refusal(
            f"its constants do not stay finite{where}; look for a division by 0, "
            "mask with -1e9 and not -inf, or export it in other units"
        )
    return values
