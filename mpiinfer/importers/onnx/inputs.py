"""A graph's inputs as rows: which axis is the batch, and what size each free axis has."""

import math
from typing import NamedTuple

from onnx import GraphProto, TensorProto, TypeProto, ValueInfoProto

from mpiinfer.errors import Refusal
from mpiinfer.importers.limits import require_within
from mpiinfer.model.base import RowShape

RECURRENT = ("LSTM", "GRU", "RNN")  # their first axis is time, and their second the batch
_MAX_AXES = 16


class GraphInput(NamedTuple):
    name: str
    elem_type: int
    axis: int | None  # of the batch; one that was traced on a single row has none
    batch: int  # 0 if it is free
    shape: tuple[int, ...]  # of one row, with 0 where it is free

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def graph_inputs(graph: GraphProto) -> list[GraphInput]:
    """They must make one batch of rows."""
    inputs: list[GraphInput] = []
    batch_name = ""
    shapes = (value.type.tensor_type.shape.dim for value in graph.input)
    first_sizes = {axes[0].dim_value for axes in shapes if len(axes) > 1}
    sequences = {node.input[0] for node in graph.node if node.op_type in RECURRENT and node.input}
    for value in graph.input:
        tensor = value.type.tensor_type
        if tensor.elem_type == TensorProto.UNDEFINED:
            raise Refusal(f"input {value.name[:60]!r} is no tensor; export a model of tensors")
        sizes = [max(axis.dim_value, 0) for axis in tensor.shape.dim]
        require_within(len(sizes), _MAX_AXES, "axes in an input")
        if not tensor.HasField("shape"):
            inputs.append(GraphInput(value.name, tensor.elem_type, 0, 0, (0,)))
        elif len(sizes) < 2 and 0 not in sizes and first_sizes.isdisjoint(sizes):
            inputs.append(GraphInput(value.name, tensor.elem_type, None, 1, tuple(sizes)))
        else:
            is_one_sequence = value.name in sequences and sizes[0] > 1 and sizes[1:2] == [1]
            axis = 1 if is_one_sequence else _batch_axis(tensor, batch_name)
            batch_name = batch_name or tensor.shape.dim[axis].dim_param
            batch = sizes.pop(axis)
            inputs.append(GraphInput(value.name, tensor.elem_type, axis, batch, tuple(sizes)))
    if len({each.batch for each in inputs}) != 1:
        raise Refusal(
            f"its inputs are not one batch of rows: {[each.name[:60] for each in inputs[:6]]}; "
            "export constants as constants (from TensorFlow, use Rescaling for Normalization)"
        )
    return inputs


def _batch_axis(tensor: TypeProto.Tensor, batch_name: str) -> int:
    """The first, unless another is named so or is the only one that could be."""
    axes = tensor.shape.dim
    for index, name in enumerate(axis.dim_param for axis in axes):
        if name and (name == batch_name or "batch" in name.lower()):
            return index
    free = [index for index, axis in enumerate(axes) if axis.dim_value <= 0]
    return free[0] if len(free) == 1 and axes[0].dim_value > 1 else 0


def describe_input(each: GraphInput) -> str:
    return f"{each.name[:60]} ({', '.join(str(size or 'any') for size in each.shape) or 1})"


def fit_inputs(graph: GraphProto, found: RowShape) -> None:
    """Give each free axis within a row the size that it has in the data."""
    inputs = graph_inputs(graph)
    for value, each, shape in zip(graph.input, inputs, _fitted(graph, inputs, found), strict=True):
        set_shape(value, each._replace(shape=shape))


def set_shape(value: ValueInfoProto, given: GraphInput) -> None:
    """Declare that batch size and row shape. An input with no batch axis stays as it is."""
    if given.axis is None:
        return
    axes = value.type.tensor_type.shape.dim
    del axes[:]
    for size in (*given.shape[: given.axis], given.batch, *given.shape[given.axis :]):
        axes.add(dim_value=size) if size else axes.add(dim_param="batch")


def _fitted(graph: GraphProto, inputs: list[GraphInput], found: RowShape) -> list[tuple[int, ...]]:
    first, shape = inputs[0], found.shape
    if found.texts and not any(
        e.type.tensor_type.elem_type == TensorProto.STRING for e in graph.input
    ):
        raise Refusal(
            f"it takes numbers ({', '.join(map(describe_input, inputs[:6]))}), but the column "
            f"{found.texts[0][:60]!r} holds text; tokenise that in a Python model, FILE.py:NAME, "
            "as examples/embed.py does, or name it with --keep if it is no input"
        )
    has_rank = graph.input[0].type.tensor_type.HasField("shape")
    is_alike = len(shape) == len(first.shape) and all(
        wanted in (0, size) for wanted, size in zip(first.shape, shape, strict=True)
    )
    if len(inputs) == 1 and (is_alike or not has_rank) and all(shape):
        return [shape]

    free = [each for each in inputs if not each.size]
    steps = [math.prod(filter(None, each.shape)) for each in free]  # values for each unit of it
    rest = math.prod(shape) - sum(each.size for each in inputs)
    sizes = [rest / sum(steps)] * len(free)
    if all(each.name in found.lists for each in free):
        sizes = [found.lists[each.name] / step for each, step in zip(free, steps, strict=True)]
    elif len(free) > 1 and not _share_an_axis(graph, inputs):
        raise Refusal(
            f"several inputs have a free width ({', '.join(map(describe_input, free[:6]))}); "
            "give each as a Parquet column of lists, under its name"
        )
    if any(size < 1 or size % 1 for size in sizes) or any(e.shape.count(0) > 1 for e in free):
        raise Refusal(
            f"it takes {', '.join(map(describe_input, inputs[:6]))}, but a row has shape {shape}; "
            "save the rows in the model's shape"
        )
    chosen = {each.name: int(size) for each, size in zip(free, sizes, strict=True)}
    return [tuple(size or chosen[each.name] for size in each.shape) for each in inputs]


def _share_an_axis(graph: GraphProto, inputs: list[GraphInput]) -> bool:
    names = {
        axis.dim_param
        for value, each in zip(graph.input, inputs, strict=True)
        for index, axis in enumerate(value.type.tensor_type.shape.dim)
        if axis.dim_value <= 0 and index != each.axis
    }
    return len(names) == 1 and "" not in names
