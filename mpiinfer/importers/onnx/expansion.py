"""How far a graph may expand. A file of 1 kB can ask for more memory than any machine has."""

import math

from onnx import GraphProto, ModelProto

from mpiinfer.importers.limits import FinalRefusal
from mpiinfer.importers.onnx.nodes import fed_by, stored_tensors
from mpiinfer.importers.onnx.shapes import inferred_types, without_weights

ANY_MODELS_VALUES = 2**24
_FOR_EACH_INPUT, _FOR_EACH_WEIGHT = 256, 16
_VECTOR_COST = 16  # shape inference keeps a record of each value of a tensor with one axis


def most_values(graph: GraphProto) -> int:
    """In one tensor. An axis of any size counts as 1."""
    shapes = (value.type.tensor_type.shape.dim for value in graph.input)
    inputs = sum(math.prod(max(axis.dim_value, 1) for axis in shape) for shape in shapes)
    # By its bytes too, since a damaged tensor may claim any size.
    weights = sum(min(math.prod(each.dims), 2 * each.ByteSize()) for each in stored_tensors(graph))
    return ANY_MODELS_VALUES + _FOR_EACH_INPUT * inputs + _FOR_EACH_WEIGHT * weights


def require_no_larger(count: int, most: int, what: str) -> None:
    if count > most:
        raise FinalRefusal(
            f"it expands too far: {what} would take {count:,} values, past the limit of {most:,} "
            "for a model of its size; check the model, and export it again"
        )


def require_bounded(model: ModelProto) -> None:
    """As far as shapes show, with nothing computed. A trial run has limits of its own."""
    graph, lasting = model.graph, 0
    most, rows = most_values(graph), fed_by(graph, (value.name for value in graph.input))
    weights = {tensor.name for tensor in graph.initializer}
    for name, kind in inferred_types(without_weights(model), follows_values=False).items():
        if name in weights:
            continue
        count = math.prod(max(axis.dim_value, 1) for axis in kind.shape.dim)
        require_no_larger(count, most, f"tensor {name[:60]!r}")
        is_vector = len(kind.shape.dim) == 1
        lasting += count * (_VECTOR_COST if is_vector else name not in rows)
    require_no_larger(lasting, 4 * most, "its constants and vectors")
