"""Operators that work along a row: products with weights, norms, softmax and reductions."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mpiinfer.errors import Refusal
from mpiinfer.importers.onnx.elementwise import activate, combine
from mpiinfer.importers.onnx.plumbing import taken
from mpiinfer.importers.onnx.values import (
    Classes,
    MixesRows,
    Node,
    Operator,
    Rows,
    Tensor,
    array_of,
    own_axes,
    rearranged,
    require_small,
    transposed,
    with_new_axes,
    without_axes,
)
from mpiinfer.model.steps import Normalise, Reduce, Softmax, Step

Reduction = Callable[[Node, Tensor, Sequence[int]], Tensor]  # it keeps the axes, at size 1


def product(node: Node, left: Tensor, right: Tensor) -> Tensor:
    if isinstance(right, Rows):
        if isinstance(left, Rows):
            raise Refusal(
                "it multiplies rows by rows, as attention does; "
                "export a network whose weights are constants"
            )
        sums = product(node, _swapped(right), _swapped(left))
        return _swapped(sums) if min(left.ndim, right.cells.ndim) > 1 else sums
    if not isinstance(left, Rows):
        require_small([*left.shape[:-1], *right.shape[:-2], right.shape[-1]])
        return np.asarray(left.astype(np.float64) @ right)
    if right.ndim > 2:
        if right.size != math.prod(right.shape[-2:]) or right.ndim > left.cells.ndim:
            raise Refusal(f"its weights have shape {right.shape}; export plain dense layers")
        right = right.reshape(right.shape[-2:])
    last = left.cells.ndim - 1
    if left.axis == last and node.batch == 1 and left.cells.shape[-1] > 1:
        left = replace(left, axis=None)  # the model flattens its one row to a vector
    own_axes(left, [last])
    if left.cells.shape[-1] != len(right):
        raise ValueError(f"it takes {len(right)} values, but gets {left.cells.shape[-1]}")
    sums = Rows(node.builder.dense(left.cells, right.reshape(len(right), -1).T), left.axis)
    return sums if right.ndim == 2 else without_axes(sums, [last])


def _swapped(tensor: Tensor) -> Tensor:
    """With its last two axes in each other's place."""
    order = list(range(array_of(tensor).ndim))
    return transposed(tensor, order[:-2] + order[-2:][::-1])


def _conv(node: Node) -> Tensor:
    """A kernel that covers its whole input is a dense layer, and is how MATLAB writes one."""
    x, weight, bias = node.inputs[0], node.inputs[1], node.input(2)
    is_padded = any(node.setting("pads", default=())) or (
        node.setting("auto_pad", default="").startswith("SAME")
        and math.prod(array_of(weight).shape[2:]) > 1
    )
    if not (
        isinstance(x, Rows)
        and isinstance(weight, np.ndarray)
        and x.cells.shape[1:] == weight.shape[1:]
        and not is_padded
    ):
        raise Refusal("it slides over its input, so it is no dense layer; export a dense network")
    own_axes(x, range(1, x.cells.ndim))
    flat = rearranged(x, x.cells.reshape(len(x.cells), -1))
    sums = product(node, flat, weight.reshape(len(weight), -1).T)
    sums = sums if bias is None else combine(node, "add", sums, bias)
    return with_new_axes(sums, range(2, weight.ndim))


def _gemm(node: Node) -> Tensor:
    left, right = (
        transposed(tensor) if node.setting(flag) else tensor
        for tensor, flag in zip(node.inputs, ("transA", "transB"), strict=False)
    )
    sums = combine(node, "multiply", product(node, left, right), node.setting("alpha", default=1))
    if node.input(2) is None:
        return sums
    bias = combine(node, "multiply", node.input(2), node.setting("beta", default=1))
    return combine(node, "add", sums, bias)


def across(
    node: Node, tensor: Tensor, axes: Sequence[int], make_step: Callable[[int, int], Step]
) -> Tensor:
    """Runs a step over `axes`, once for each place along the others."""
    axes = own_axes(tensor, axes)
    ends = range(-len(axes), 0)
    moved = np.moveaxis(array_of(tensor), axes, ends)
    outer, inner = moved.shape[: moved.ndim - len(axes)], moved.shape[moved.ndim - len(axes) :]
    lines = moved.reshape(-1, math.prod(inner))
    if isinstance(tensor, Rows):
        results = node.builder.along_last_axis(lines, make_step)
    else:
        results = make_step(0, lines.shape[1]).evaluate([lines * 1 if axes else lines])
    shape = moved.shape if results.shape == lines.shape else (*outer, *[1] * len(axes))
    return rearranged(tensor, np.moveaxis(results.reshape(shape), ends, axes))


def _axes_from(tensor: Tensor, axis: int) -> range:
    rank = array_of(tensor).ndim
    return range(range(rank)[axis], rank)


def softmax(node: Node, tensor: Tensor, axes: Sequence[int], is_log: bool = False) -> Tensor:
    return across(node, tensor, axes, functools.partial(Softmax, is_log=is_log))


def _softmax(node: Node, is_log: bool) -> Tensor:
    x = node.inputs[0]
    if node.opset >= 13:
        return softmax(node, x, [node.setting("axis", default=-1)], is_log)
    return softmax(node, x, _axes_from(x, node.setting("axis", default=1)), is_log)


def _with_gain(node: Node, x: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
    x = combine(node, "multiply", x, gain)
    return x if bias is None else combine(node, "add", x, bias)


def _normalised(node: Node, axes: Sequence[int]) -> Tensor:
    epsilon = node.setting("epsilon", default=1e-5)
    return across(node, node.inputs[0], axes, functools.partial(Normalise, epsilon=epsilon))


def _layer_norm(node: Node) -> tuple[Tensor, ...]:
    x = node.inputs[0]
    axes = _axes_from(x, node.setting("axis", default=-1))
    result = _with_gain(node, _normalised(node, axes), node.inputs[1], node.input(2))
    if node.output_count == 1:
        return (result,)
    mean = _mean(node, x, axes)
    variance = _mean(node, _square(node, combine(node, "subtract", x, mean)), axes)
    return result, mean, activate(node, _spread(node, variance), "reciprocal")


def _by_channel(node: Node) -> list[Tensor]:
    later = range(1, array_of(node.inputs[0]).ndim - 1)
    return [with_new_axes(values, later) for values in node.inputs[1:]]


def _instance_norm(node: Node) -> Tensor:
    return _with_gain(node, _normalised(node, _axes_from(node.inputs[0], 2)), *_by_channel(node))


def _spread(node: Node, variance: Tensor) -> Tensor:
    padded = combine(node, "add", variance, node.setting("epsilon", default=1e-5))
    return activate(node, padded, "sqrt")


def _batch_norm(node: Node) -> Tensor:
    if node.setting("training_mode") or node.output_count > 1:
        raise Refusal(
            "it mixes rows, by taking statistics of the batch; keep running statistics, "
            "and call model.eval() before exporting"
        )
    gain, bias, mean, variance = _by_channel(node)
    factor = combine(node, "divide", gain, _spread(node, variance))
    return _with_gain(node, combine(node, "subtract", node.inputs[0], mean), factor, bias)


def _rms_norm(node: Node) -> Tensor:
    x, gain = node.inputs
    squares = _mean(node, _square(node, x), _axes_from(x, node.setting("axis", default=-1)))
    return _with_gain(node, combine(node, "divide", x, _spread(node, squares)), gain, None)


def _square(node: Node, x: Tensor) -> Tensor:
    return combine(node, "multiply", x, x)


def _sum(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    return across(node, x, axes, lambda source, _: Reduce(source, "sum"))


def _largest(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    return across(node, x, axes, lambda source, _: Reduce(source, "largest"))


def _smallest(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    return combine(node, "multiply", _largest(node, combine(node, "multiply", x, -1), axes), -1)


def _mean(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    count = math.prod(array_of(x).shape[axis] for axis in axes)
    return combine(node, "divide", _sum(node, x, axes), count)


def _product_of(node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    if not isinstance(x, Rows):
        return np.asarray(x.prod(tuple(axes), keepdims=True))
    result: Tensor = x
    for axis in axes:
        factors = [taken(result, np.array([at]), axis) for at in range(x.cells.shape[axis])]
        result = functools.reduce(functools.partial(combine, node, "multiply"), factors)
    return result


NORMS: dict[str, Reduction] = {
    "L1": lambda node, x, axes: _sum(node, activate(node, x, "abs"), axes),
    "L2": lambda node, x, axes: activate(node, _sum(node, _square(node, x), axes), "sqrt"),
    "MAX": lambda node, x, axes: _largest(node, activate(node, x, "abs"), axes),
}


def to_unit_norm(node: Node, x: Tensor, norm: str, axis: int) -> Tensor:
    """A row of zeros stays one."""
    size = NORMS[norm](node, x, [axis])
    is_zero = combine(node, "subtract", 1, activate(node, size, "positive"))
    # The floor changes no value. It shows that nothing is divided by 0.
    tiny = float(np.finfo(float if node.builder.is_float64 else np.float32).tiny)
    divisor = combine(node, "maximum", combine(node, "add", size, is_zero), tiny)
    return combine(node, "divide", x, divisor)


def _lp_norm(node: Node) -> Tensor:
    norm = f"L{node.setting('p', default=2)}"
    return to_unit_norm(node, node.inputs[0], norm, node.setting("axis", default=-1))


def _reduce(reduction: Reduction) -> Operator:
    def convert(node: Node) -> Tensor:
        x, axes = node.inputs[0], node.setting("axes", 1)
        if axes in (None, []):
            axes = [] if node.setting("noop_with_empty_axes") else range(array_of(x).ndim)
        axes = own_axes(x, np.ravel(axes).astype(int).tolist())
        result = reduction(node, x, axes)
        return result if node.setting("keepdims", default=1) else without_axes(result, axes)

    return convert


def _arg_max(node: Node, sign: int) -> Classes:
    x = combine(node, "multiply", node.inputs[0], sign)
    if not isinstance(x, Rows):
        raise MixesRows
    (axis,) = own_axes(x, [node.setting("axis", default=0)])
    if x.cells.shape[axis] != x.cells.size or node.setting("select_last_index"):
        raise Refusal("it must give one class a row, the first of a tie; export the scores instead")
    return Classes(x.cells.ravel(), np.arange(x.cells.size))


OPERATORS: dict[str, Operator] = {
    "Gemm": _gemm,
    "Conv": _conv,
    "MatMul": lambda node: product(node, *node.inputs),
    "Softmax": lambda node: _softmax(node, is_log=False),
    "LogSoftmax": lambda node: _softmax(node, is_log=True),
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "RMSNormalization": _rms_norm,
    "LpNormalization": _lp_norm,
    "ReduceSum": _reduce(_sum),
    "ReduceMean": _reduce(_mean),
    "ReduceMax": _reduce(_largest),
    "ReduceMin": _reduce(_smallest),
    "ReduceProd": _reduce(_product_of),
    "ReduceL1": _reduce(NORMS["L1"]),
    "ReduceL2": _reduce(NORMS["L2"]),
    "ReduceSumSquare": _reduce(lambda node, x, axes: _sum(node, _square(node, x), axes)),
    "ArgMax": lambda node: _arg_max(node, 1),
    "ArgMin": lambda node: _arg_max(node, -1),
}
