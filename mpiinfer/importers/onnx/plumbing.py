"""Operators that move values and compute none. On rows, they cost no step."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from mpiinfer.errors import Refusal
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
from mpiinfer.model.activations import Array

FLOAT_TYPES: dict[int, str] = {
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
}
WHOLE_TYPES: set[int] = {
    getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)
}
_NO_END = 2**31 - 1


def _constant(node: Node) -> Array:
    (value,) = node.attributes.values()
    return np.asarray(value)


def _shape(node: Node) -> Array:
    part = slice(node.setting("start"), node.setting("end"))
    return np.array(node.shape(node.inputs[0])[part], np.int64)


def _constant_of_shape(node: Node) -> Array:
    require_small(shape := node.setting("shape", 0))
    return np.broadcast_to(node.setting("value", default=np.zeros(1)).reshape(()), shape)


def _range(node: Node) -> Array:
    start, stop, step = (node.setting("bounds", index) for index in range(3))
    require_small([math.ceil((stop - start) / step)])
    return np.asarray(np.arange(start, stop, step))


def _cast(node: Node) -> Tensor | Classes:
    value, to = node.inputs[0], node.attributes["to"]
    if isinstance(value, Classes):
        return replace(value, names=value.names != 0) if to == TensorProto.BOOL else value
    if to not in (*FLOAT_TYPES, *WHOLE_TYPES, TensorProto.BOOL, TensorProto.STRING):
        raise Refusal(f"it rounds to {TensorProto.DataType.Name(to)}; export a float model")
    if isinstance(value, np.ndarray):
        return _cast_constant(value, to)
    if to == TensorProto.BOOL:
        sizes = node.builder.activate(value.cells, "abs")
        return Rows(node.builder.activate(sizes, "positive"), value.axis, is_float=False)
    if value.is_float and not value.is_whole and to not in FLOAT_TYPES:
        raise Refusal(f"it rounds rows to {TensorProto.DataType.Name(to)}; export a float model")
    if to in (TensorProto.FLOAT16, TensorProto.BFLOAT16):
        return Rows(node.builder.activate(value.cells, f"to_{FLOAT_TYPES[to]}"), value.axis)
    return Rows(value.cells, value.axis, to in FLOAT_TYPES)


def _cast_constant(value: Array, to: int) -> Array:
    """Round or wrap as that type does. Constants are held as float64 and int64 all the same."""
    if to == TensorProto.STRING:
        return value.astype(str)
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if to in WHOLE_TYPES:
        return value.astype(np.int64).astype(dtype).astype(np.int64)
    return value.astype(dtype).astype(np.float64 if to in FLOAT_TYPES else bool)


def _dropout(node: Node) -> Any:
    if node.setting("training_mode", 2):
        raise Refusal("it drops values at random; call model.eval() before exporting")
    x = node.inputs[0]
    return x, np.broadcast_to(True, node.shape(x))  # nothing is dropped, so its mask is all true


def reshaped(node: Node, tensor: Tensor, shape: list[int]) -> Tensor:
    if not isinstance(tensor, Rows) or tensor.axis is None:
        return rearranged(tensor, array_of(tensor).reshape(shape))
    old = node.shape(tensor)
    if -1 in shape:
        shape[shape.index(-1)] = math.prod(old) // -math.prod(shape)
    # The rows stay whole if some new axis starts where theirs did, and is a multiple of them.
    for axis, size in enumerate(shape):
        if math.prod(shape[:axis]) == math.prod(old[: tensor.axis]) and size % node.batch == 0:
            shape[axis] //= node.batch
            return Rows(tensor.cells.reshape(shape), axis, tensor.is_float)
    if node.batch > 1:
        raise MixesRows
    return Rows(tensor.cells.reshape(shape), None, tensor.is_float)


def _reshape(node: Node) -> Tensor:
    tensor = node.inputs[0]
    old, sizes = node.shape(tensor), enumerate(node.setting("shape", 1))
    return reshaped(node, tensor, [size or old[axis] for axis, size in sizes])


def _flatten(node: Node) -> Tensor:
    before = node.shape(node.inputs[0])[: node.setting("axis", default=1)]
    return reshaped(node, node.inputs[0], [math.prod(before), -1])


def _squeeze(node: Node) -> Tensor:
    tensor = node.inputs[0]
    shape = node.shape(tensor)
    axes = node.setting("axes", 1) or [axis for axis, size in enumerate(shape) if size == 1]
    axes = [axis % len(shape) for axis in np.ravel(axes).astype(int).tolist()]
    if isinstance(tensor, Rows) and node.batch == 1 and tensor.axis in axes:
        tensor = replace(tensor, axis=None)
    return without_axes(tensor, own_axes(tensor, axes))


def _unsqueeze(node: Node) -> Tensor:
    return with_new_axes(node.inputs[0], np.ravel(node.setting("axes", 1)).tolist())


def taken(tensor: Tensor, indices: Array, axis: int) -> Tensor:
    (axis,) = own_axes(tensor, [axis])
    array = array_of(tensor)
    require_small([array.size // max(array.shape[axis], 1), indices.size])
    return rearranged(
        tensor, array.take(indices, axis), lambda old: old + (indices.ndim - 1) * (old > axis)
    )


def _gather(node: Node) -> Tensor | Classes:
    table, indices = node.inputs
    if isinstance(indices, Classes) and isinstance(table, np.ndarray) and table.ndim == 1:
        return Classes(indices.cells, table[indices.names])
    return taken(table, np.array(node.setting("indices", 1)), node.setting("axis", default=0))


def _gather_nd(node: Node) -> Tensor:
    tensor, indices = node.inputs[0], np.array(node.setting("indices", 1))
    if node.setting("batch_dims"):
        raise Refusal("batch_dims is not supported; pick columns with a slice or a list")
    depth = len(own_axes(tensor, range(indices.shape[-1])))
    require_small([indices.size, *array_of(tensor).shape[depth:]])
    picked = array_of(tensor)[tuple(np.moveaxis(indices, -1, 0))]
    return rearranged(tensor, picked, lambda old: old - depth + indices.ndim - 1)


def _slice(node: Node) -> Tensor:
    tensor, starts, ends = node.inputs[0], node.setting("starts", 1), node.setting("ends", 2)
    axes = node.setting("axes", 3, range(len(starts)))
    steps = node.setting("steps", 4, [1] * len(starts))
    shape = node.shape(tensor)
    parts = [slice(None)] * len(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if (start, step) != (0, 1) or not (end == shape[axis] or end >= _NO_END):
            if step < 0:  # ONNX moves the start onto the axis, where Python would give nothing
                start, end = max(start, -shape[axis]), None if end >= _NO_END else end
            parts[own_axes(tensor, [axis])[0]] = slice(start, end, step)
    return rearranged(tensor, array_of(tensor)[tuple(parts)])


def _split_at(node: Node, sizes: list[int]) -> list[Tensor]:
    tensor = node.inputs[0]
    (axis,) = own_axes(tensor, [node.setting("axis", default=0)])
    parts = np.split(array_of(tensor), np.cumsum(sizes[:-1], dtype=int), axis)
    return [rearranged(tensor, part) for part in parts]


def _length(node: Node) -> int:
    return node.shape(node.inputs[0])[node.setting("axis", default=0)]  # type: ignore[no-any-return]


def _split(node: Node) -> tuple[Tensor, ...]:
    even = [math.ceil(_length(node) / node.output_count)] * node.output_count
    return tuple(_split_at(node, node.setting("split", 1, even)))


def _split_to_sequence(node: Node) -> list[Tensor]:
    sizes = node.setting("split", 1, 1)
    if isinstance(sizes, int):
        sizes = [sizes] * math.ceil(_length(node) / sizes)
    parts = _split_at(node, sizes)
    if node.input(1) is not None or node.setting("keepdims", default=1):
        return parts
    axis = node.setting("axis", default=0)
    return [without_axes(part, own_axes(part, [axis])) for part in parts]


def joined(node: Node, tensors: list[Tensor], axis: int) -> Tensor:
    require_small([sum(array_of(tensor).size for tensor in tensors)])
    rows = [tensor for tensor in tensors if isinstance(tensor, Rows)]
    if not rows:
        return np.concatenate([array_of(tensor) for tensor in tensors], axis)
    parts, batch_axis = node.aligned([tensor for tensor in tensors if array_of(tensor).size])
    for part in rows:
        own_axes(part, [axis])
    cells = np.concatenate([node.cells(part) for part in parts], axis)
    return Rows(cells, batch_axis, rows[0].is_float)


def _expand(node: Node) -> Tensor:
    tensor = node.inputs[0]
    shape = list(np.broadcast_shapes(node.shape(tensor), tuple(node.setting("shape", 1))))
    tensor = with_new_axes(tensor, range(len(shape) - array_of(tensor).ndim))
    if isinstance(tensor, Rows) and tensor.axis is not None:
        shape[tensor.axis] //= node.batch
    require_small(shape)
    return rearranged(tensor, np.broadcast_to(array_of(tensor), shape))


def _tile(node: Node) -> Tensor:
    tensor, repeats = node.inputs[0], node.setting("repeats", 1)
    own_axes(tensor, [axis for axis, count in enumerate(repeats) if count != 1])
    require_small([array_of(tensor).size, *repeats])
    return rearranged(tensor, np.tile(array_of(tensor), repeats))


OPERATORS: dict[str, Operator] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Shape": _shape,
    "Size": lambda node: np.array(math.prod(node.shape(node.inputs[0]))),
    "Identity": lambda node: node.inputs[0],
    "Dropout": _dropout,
    "Cast": _cast,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda node: transposed(node.inputs[0], node.setting("perm")),
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Slice": _slice,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "SequenceAt": lambda node: node.inputs[0][node.setting("position", 1)],
    "Concat": lambda node: joined(node, node.inputs, node.attributes["axis"]),
    "Expand": _expand,
    "Tile": _tile,
}
