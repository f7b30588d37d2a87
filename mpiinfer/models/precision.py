"""A model in the precision that it is to compute in: its own, unless the user names another."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from mpiinfer.activations import Array
from mpiinfer.errors import InputError
from mpiinfer.graph import Graph
from mpiinfer.models.limits import Refusal
from mpiinfer.network import Network
from mpiinfer.steps import Activate, Dense, Scale, Step

_FLOAT32, _FLOAT64 = np.finfo(np.float32), np.finfo(np.float64)
_Model = TypeVar("_Model", bound=Network | Graph)


def own_precision(model: Network | Graph) -> str:
    return "fp64" if model.is_float64 else "fp32"


def held_for(model: _Model, precision: str | None, name: str = "the model") -> _Model:
    """The model with its constants and scores in the type that `precision` computes with."""
    is_wide = (precision or own_precision(model)) == "fp64"
    if isinstance(model, Graph):
        if is_wide and model.why_not_fp64:
            raise InputError(
                f"{name}: it is a float64 model, which ONNX Runtime cannot run as one "
                f"({model.why_not_fp64}); to run it in float32, give --precision fp32"
            )
        return replace(model, precision="fp64" if is_wide and model.is_float64 else "fp32")
    assert isinstance(model, Network)
    try:
        return in_fp64(model) if is_wide else in_fp32(model)  # type: ignore[return-value]
    except Refusal as refusal:
        cause = str(refusal).partition(";")[0]
        raise InputError(f"{name}: {cause}; leave --precision out, to compute in fp64") from None


def in_fp64(network: Network) -> Network:
    if network.precision == "fp64":
        return network
    steps = (_converted(step, _float64) for step in network.unrounded or network.steps)
    return replace(network, steps=tuple(steps), precision="fp64", unrounded=())


def in_fp32(network: Network) -> Network:
    """Raises `Refusal` if float32 cannot hold its constants."""
    if network.precision == "fp32":
        return network
    steps = tuple(map(_rounded, network.steps))
    unrounded = tuple(map(_sharing_weights, network.steps, steps))
    return replace(network, steps=steps, precision="fp32", unrounded=unrounded)


def finite_in_fp64(step: Step) -> Step:
    """A step as the builder left it, made fit for the kernels."""
    return _converted(_with_parameters_in(step, np.float64), _float64)


def _rounded(step: Step) -> Step:
    if isinstance(step, Dense) and step.activation == "to_float32":
        step = replace(step, activation=None)
    elif isinstance(step, Activate) and step.activation == "to_float32":
        step = replace(step, activation="clip", parameters=(-np.inf, np.inf))
    if isinstance(step, Scale) and (np.abs(step.factor[step.factor != 0]) < _FLOAT32.tiny).any():
        raise Refusal("it scales by less than float32 can hold; export it in other units")
    return _converted(_with_parameters_in(step, np.float32), _float32)


def _sharing_weights(exact: Step, rounded: Step) -> Step:
    """Most weights of a float32 model lose nothing, and need no second copy."""
    if isinstance(exact, Dense) and isinstance(rounded, Dense):
        is_same = np.array_equal(exact.weight, rounded.weight)
        return replace(exact, weight=rounded.weight) if is_same else exact
    return exact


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
