"""Operators that work value by value. Constants fold, and rows become steps."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mpiinfer.errors import Refusal
from mpiinfer.importers.onnx.values import Node, Operator, Rows, Tensor, array_of, require_small
from mpiinfer.model.activations import ACTIVATIONS, Array
from mpiinfer.model.steps import COMBINATIONS

_MAX_WHOLE_POWER = 16


def activate(node: Node, tensor: Tensor, name: str, a: float = 0.0, b: float = 0.0) -> Tensor:
    if isinstance(tensor, Rows):
        return Rows(node.builder.activate(tensor.cells, name, a, b), tensor.axis)
    keeps_whole = tensor.dtype.kind == "i" and name in ("abs", "relu")
    return np.asarray(ACTIVATIONS[name](tensor if keeps_whole else tensor * 1.0, a, b))


def combine(node: Node, operation: str, *operands: Tensor | float) -> Tensor:
    tensors = [each if isinstance(each, Rows) else np.asarray(each) for each in operands]
    (left, right), axis = node.aligned(tensors)
    require_small(np.broadcast_shapes(array_of(left).shape, array_of(right).shape))
    has_rows = isinstance(left, Rows) or isinstance(right, Rows)
    if operation == "divide" and node.builder.is_exact and has_rows and _needs_true_division(right):
        return Rows(node.builder.combine(operation, node.cells(left), node.cells(right)), axis)
    if isinstance(left, Rows):
        if isinstance(right, Rows):
            return Rows(node.builder.combine(operation, left.cells, right.cells), axis)
        return Rows(_with_constant(node, operation, left.cells, right), axis)
    if isinstance(right, Rows):
        if operation == "subtract":
            return Rows(node.builder.scale(right.cells, centre=left, factor=-1), axis)
        if operation == "divide":
            inverse = node.builder.activate(right.cells, "reciprocal")
            return Rows(node.builder.scale(inverse, factor=left), axis)
        if operation == "mask":
            return Rows(np.where(left != 0, right.cells, node.builder.constant(np.zeros(()))), axis)
        return Rows(_with_constant(node, operation, right.cells, left), axis)
    if operation == "divide" and left.dtype.kind == right.dtype.kind == "i":
        return np.asarray((left - np.fmod(left, right)) // right)  # toward 0, as in C
    return np.asarray(COMBINATIONS[operation](left * 1, right * 1))  # times 1: no truth values


def _needs_true_division(tensor: Tensor) -> bool:
    """Whether a product with its inverse could round otherwise than a division."""
    return isinstance(tensor, Rows) or bool((np.abs(np.frexp(tensor * 1.0)[0]) > 0.5).any())


def _with_constant(node: Node, operation: str, cells: Array, constant: Array) -> Array:
    builder, constant = node.builder, constant * 1.0
    if operation in ("add", "subtract"):
        return builder.scale(cells, centre=-constant if operation == "add" else constant)
    if operation in ("multiply", "divide", "mask"):
        return builder.scale(cells, factor=1 / constant if operation == "divide" else constant)
    if constant.size == 1:
        bound = constant.item()
        bounds = (bound, math.inf) if operation == "maximum" else (-math.inf, bound)
        return builder.activate(cells, "clip", *bounds)
    largest = np.finfo(np.float64).max
    return builder.combine(operation, cells, builder.constant(constant.clip(-largest, largest)))


def _function(name: str, **defaults: float) -> Operator:
    def convert(node: Node) -> Tensor:
        parameters = (node.setting(key, default=value) for key, value in defaults.items())
        return activate(node, node.inputs[0], name, *parameters)

    return convert


def _chain(operation: str) -> Operator:
    return lambda node: functools.reduce(functools.partial(combine, node, operation), node.inputs)


def _formula(formula: Callable[..., Tensor]) -> Operator:
    return lambda node: formula(node, *node.inputs)


def _gelu(node: Node, x: Tensor) -> Tensor:
    return activate(node, x, "gelu_tanh" if node.setting("approximate") == "tanh" else "gelu")


def _selu(node: Node, x: Tensor) -> Tensor:
    curve = activate(node, x, "elu", node.setting("alpha", default=1.6732632423543772))
    return combine(node, "multiply", curve, node.setting("gamma", default=1.0507009873554805))


def _celu(node: Node, x: Tensor) -> Tensor:
    alpha = node.setting("alpha", default=1.0)
    curve = activate(node, combine(node, "divide", x, alpha), "elu", 1.0)
    if alpha < 0:
        raise Refusal("a negative alpha is not supported; export it with a positive one")
    return combine(node, "multiply", curve, alpha)


def _prelu(node: Node, x: Tensor, slope: Tensor) -> Tensor:
    if isinstance(slope, np.ndarray) and slope.size == 1:
        return activate(node, x, "leaky_relu", slope.item())
    below = combine(node, "multiply", combine(node, "minimum", x, 0.0), slope)
    return combine(node, "add", activate(node, x, "relu"), below)


def _hard_sigmoid(node: Node, x: Tensor, slope: float = 0.2) -> Tensor:
    line = combine(node, "multiply", x, node.setting("alpha", default=slope))
    return activate(
        node, combine(node, "add", line, node.setting("beta", default=0.5)), "clip", 0, 1
    )


def _swish(node: Node, x: Tensor) -> Tensor:
    scaled = combine(node, "multiply", x, node.setting("alpha", default=1.0))
    return combine(node, "multiply", x, activate(node, scaled, "sigmoid"))


def _mish(node: Node, x: Tensor) -> Tensor:
    return combine(node, "multiply", x, activate(node, activate(node, x, "softplus"), "tanh"))


def _softsign(node: Node, x: Tensor) -> Tensor:
    return combine(node, "divide", x, combine(node, "add", activate(node, x, "abs"), 1.0))


def _clip(node: Node) -> Tensor:
    x = node.inputs[0]
    low, high = (
        node.setting(name) if node.input(index) is None else node.input(index)
        for index, name in ((1, "min"), (2, "max"))
    )
    if isinstance(x, Rows) and not isinstance(low, Rows) and not isinstance(high, Rows):
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        return activate(node, x, "clip", np.asarray(low).item(), np.asarray(high).item())
    x = x if low is None else combine(node, "maximum", x, low)
    return x if high is None else combine(node, "minimum", x, high)


def _power(node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    if isinstance(base, np.ndarray):
        if isinstance(exponent, np.ndarray):
            require_small(np.broadcast_shapes(base.shape, exponent.shape))
            return np.asarray(np.power(base * 1.0, exponent)).astype(base.dtype)
        if (base > 0).all():
            return activate(node, combine(node, "multiply", exponent, np.log(base)), "exp")
    elif isinstance(exponent, np.ndarray) and exponent.size == 1:
        size = abs(exponent.item())
        if 0 < size <= _MAX_WHOLE_POWER and size % 0.5 == 0:
            factors: list[Tensor] = [base] * int(size)
            factors += [activate(node, base, "sqrt")] if size % 1 else []
            product = functools.reduce(functools.partial(combine, node, "multiply"), factors)
            return product if exponent.item() > 0 else activate(node, product, "reciprocal")
        if size % 1:  # of a negative base, this is NaN in any framework
            logarithm = combine(node, "multiply", activate(node, base, "log"), exponent)
            power = activate(node, logarithm, "exp")
            return combine(node, "mask", base, power) if exponent.item() > 0 else power
    raise Refusal(
        "a power must have a positive constant base, or one constant exponent (if whole, "
        f"1 to {_MAX_WHOLE_POWER} in size); write x**p as exp(p * log(x))"
    )


def greater(node: Node, left: Tensor | float, right: Tensor | float) -> Tensor:
    return activate(node, combine(node, "subtract", left, right), "positive")


def _not(node: Node, truth: Tensor) -> Tensor:
    return combine(node, "subtract", 1, truth)


def _equal(node: Node, left: Tensor, right: Tensor) -> Tensor:
    gap = activate(node, combine(node, "subtract", left, right), "abs")
    return _not(node, activate(node, gap, "positive"))


def _where(node: Node, truth: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    if not any(isinstance(tensor, Rows) for tensor in node.inputs):
        require_small(np.broadcast_shapes(*(tensor.shape for tensor in node.inputs)))
        return np.where(*node.inputs)  # type: ignore[no-any-return]
    parts = combine(node, "mask", truth, chosen), combine(node, "mask", _not(node, truth), other)
    return combine(node, "add", *parts)


def _logic(formula: Callable[..., Tensor]) -> Operator:
    def convert(node: Node) -> Tensor:
        truth = formula(node, *node.inputs)
        return replace(truth, is_float=False) if isinstance(truth, Rows) else truth != 0

    return convert


def _on_constants(function: Callable[..., Any]) -> Operator:
    def convert(node: Node) -> Array:
        if not all(isinstance(value, np.ndarray) for value in node.inputs):
            raise Refusal("it is not supported on rows; export the model without it")
        require_small(np.broadcast_shapes(*(value.shape for value in node.inputs)))
        return np.asarray((np.fmod if node.setting("fmod") else function)(*node.inputs))

    return convert


ARITHMETIC: dict[str, Operator] = {
    **{
        name: _function(name.lower())
        for name in "Relu Tanh Sigmoid Softplus Sin Cos Exp Log Erf Sqrt Abs Reciprocal".split()  # noqa: SIM905
    },
    "LeakyRelu": _function("leaky_relu", alpha=0.01),
    "Elu": _function("elu", alpha=1.0),
    "Gelu": _formula(_gelu),
    "Selu": _formula(_selu),
    "Celu": _formula(_celu),
    "PRelu": _formula(_prelu),
    "Swish": _formula(_swish),
    "Mish": _formula(_mish),
    "Softsign": _formula(_softsign),
    "HardSigmoid": _formula(_hard_sigmoid),
    "HardSwish": _formula(
        lambda node, x: combine(node, "multiply", x, _hard_sigmoid(node, x, 1 / 6))
    ),
    # Not in the standard, but tf2onnx leaves it in Keras's GELU.
    "Erfc": _formula(lambda node, x: combine(node, "subtract", 1, activate(node, x, "erf"))),
    "Neg": _formula(lambda node, x: combine(node, "multiply", x, -1)),
    "Sign": _formula(
        lambda node, x: combine(node, "subtract", greater(node, x, 0), greater(node, 0, x))
    ),
    "Clip": _clip,
    "Pow": _formula(_power),
    "Add": _chain("add"),
    "Sum": _chain("add"),
    "Mean": lambda node: combine(node, "divide", _chain("add")(node), len(node.inputs)),
    "Sub": _chain("subtract"),
    "Mul": _chain("multiply"),
    "Div": _chain("divide"),
    "Max": _chain("maximum"),
    "Min": _chain("minimum"),
    "Mod": _on_constants(np.mod),
    "Floor": _on_constants(np.floor),
    "Ceil": _on_constants(np.ceil),
}
LOGIC: dict[str, Operator] = {
    "Greater": _logic(greater),
    "Less": _logic(lambda node, x, y: greater(node, y, x)),
    "GreaterOrEqual": _logic(lambda node, x, y: _not(node, greater(node, y, x))),
    "LessOrEqual": _logic(lambda node, x, y: _not(node, greater(node, x, y))),
    "Equal": _logic(_equal),
    "Not": _logic(_not),
    "And": _logic(lambda node, x, y: combine(node, "multiply", x, y)),
    "Or": _logic(lambda node, x, y: combine(node, "maximum", x, y)),
    "Where": _formula(_where),
}
