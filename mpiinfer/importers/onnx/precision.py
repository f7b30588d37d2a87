"""Whether a graph is a float64 model, and which of its tensors are float32 all the same."""

from onnx import ModelProto, TensorProto

from mpiinfer.importers.onnx import plumbing
from mpiinfer.importers.onnx.nodes import (
    fed_by,
    names_read_by,
    needed_nodes,
    stored_tensors,
    with_inner_nodes,
)
from mpiinfer.importers.onnx.shapes import inferred_types, without_weights


def types_if_float64(model: ModelProto) -> dict[str, int]:
    """Each tensor's type, if rows are computed with or given out in float64. Otherwise nothing.

    A model that only casts its float64 input to float32 is a float32 model.
    """
    graph = model.graph
    mentioned = {value.type.tensor_type.elem_type for value in graph.input}
    mentioned |= {tensor.data_type for tensor in stored_tensors(graph)}
    mentioned |= {a.i for n in with_inner_nodes(graph.node) for a in n.attribute if a.name == "to"}
    if TensorProto.DOUBLE not in mentioned:
        return {}
    types = {name: each.elem_type for name, each in inferred_types(without_weights(model)).items()}
    used = {output.name for output in graph.output}
    for node in needed_nodes(graph):
        if node.op_type not in plumbing.OPERATORS:
            used.update(names_read_by([node]), node.output)
    rows = fed_by(graph, (value.name for value in graph.input), stop_at=("Shape", "Size"))
    return types if any(types.get(name) == TensorProto.DOUBLE for name in used & rows) else {}
