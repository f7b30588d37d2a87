"""The types and shapes of a graph's tensors, as the onnx package infers them."""

import math
from collections.abc import Iterator

from onnx import GraphProto, ModelProto, TypeProto, helper, shape_inference

from mpiinfer.importers.onnx.inputs import GraphInput, set_shape

Shapes = dict[str, tuple[int, ...]]

_MAX_KEPT_VALUES = 256  # a larger tensor is no shape, axis or index


def without_weights(model: ModelProto) -> ModelProto:
    """A copy that is quick to infer with. It states no shapes but its inputs' and its weights'."""
    graph = model.graph
    light = ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    light.graph.node.extend(graph.node)
    light.graph.input.extend(graph.input)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= _MAX_KEPT_VALUES:
            light.graph.initializer.append(tensor)
        else:
            value = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            light.graph.input.append(value)
    return light


def inferred_types(light: ModelProto, follows_values: bool = True) -> dict[str, TypeProto.Tensor]:
    """Those that can be inferred. Whether the graph is sound is for a runtime to say."""
    try:
        graph = shape_inference.infer_shapes(light, data_prop=follows_values).graph
    except Exception:  # its own, and several of Python's
        graph = light.graph
    return dict(_types_in(graph))


def known_shapes(light: ModelProto) -> Shapes:
    """Only those that are known in full."""
    return {
        name: tuple(axis.dim_value for axis in kind.shape.dim)
        for name, kind in inferred_types(light).items()
        if kind.HasField("shape") and all(axis.dim_value > 0 for axis in kind.shape.dim)
    }


def shapes_at(model: ModelProto, inputs: list[GraphInput], batch: int) -> Shapes:
    light = without_weights(model)
    set_batch(light.graph, inputs, batch)
    return known_shapes(light)


def set_batch(graph: GraphProto, inputs: list[GraphInput], batch: int) -> None:
    for value, each in zip(graph.input, inputs, strict=False):  # weights may follow
        set_shape(value, each._replace(batch=batch))


def _types_in(graph: GraphProto) -> Iterator[tuple[str, TypeProto.Tensor]]:
    for value in (*graph.input, *graph.value_info):
        yield value.name, value.type.tensor_type
    for tensor in graph.initializer:
        yield tensor.name, helper.make_tensor_type_proto(tensor.data_type, tensor.dims).tensor_type
    for attribute in (each for node in graph.node for each in node.attribute):
        yield from _types_in(attribute.g)
