"""A dense graph as a network: its inputs, side by side, are a row, and so are its outputs."""

import math
from dataclasses import replace

import numpy as np
from onnx import ModelProto, TensorProto

from mpiinfer.errors import Refusal
from mpiinfer.importers.builder import Builder
from mpiinfer.importers.infinities import HiddenInfinity
from mpiinfer.importers.limits import MAX_WEIGHTS, require_within
from mpiinfer.importers.notes import precision_notes, side_by_side_notes
from mpiinfer.importers.onnx.classes import label_outputs
from mpiinfer.importers.onnx.columns import trace_columns
from mpiinfer.importers.onnx.exactness import require_exact_whole_numbers
from mpiinfer.importers.onnx.graph import Walk, require_supported
from mpiinfer.importers.onnx.inputs import graph_inputs
from mpiinfer.importers.onnx.outputs import network_giving
from mpiinfer.importers.onnx.plumbing import FLOAT_TYPES
from mpiinfer.importers.onnx.precision import types_if_float64
from mpiinfer.importers.onnx.values import Rows
from mpiinfer.model.network import MAX_WIDTH, Network

# Stand-ins for a batch of any size. They are prime, so that no width is mistaken for them.
_SOME_BATCH, _OTHER_BATCH = 1009, 1013


def to_network(model: ModelProto, are_outputs_picked: bool, is_for_export: bool) -> Network:
    require_supported(model.graph.node)
    require_exact_whole_numbers(model.graph)
    weights = sum(math.prod(tensor.dims) for tensor in model.graph.initializer)
    require_within(weights, MAX_WEIGHTS, "weights")
    network, may_count_rows, hidden = _convert(model, _SOME_BATCH, are_outputs_picked)
    if (
        may_count_rows
        and network.digest() != _convert(model, _OTHER_BATCH, are_outputs_picked)[0].digest()
    ):
        raise Refusal(
            "it mixes rows, by computing with their number (Shape); "
            "export a model whose answer for a row depends on that row alone"
        )
    # The C library has no other runtime. Past a dense layer, such a row's answer means little.
    if lost := [each for each in hidden if not (is_for_export and each.is_past_a_layer)]:
        raise Refusal(f"{lost[0]}; clamp the values that the {lost[0].maker} gets")
    notes = [f"a row gets no answer where its {each.maker} is not finite" for each in hidden[:1]]
    return replace(network, notes=(*network.notes, *notes))


def _convert(
    model: ModelProto, any_batch: int, are_outputs_picked: bool
) -> tuple[Network, bool, list[HiddenInfinity]]:
    graph = model.graph
    inputs = graph_inputs(graph)
    if text := next((each for each in inputs if each.elem_type == TensorProto.STRING), None):
        raise Refusal(f"input {text.name[:60]!r} is not numbers; export a model that takes floats")
    sizes = [each.size for each in inputs]
    tensor_types = types_if_float64(model)
    require_within(sum(sizes), MAX_WIDTH, "values in a row")
    try:
        fields, has_tests = trace_columns(model, inputs)
    except (ValueError, LookupError, TypeError):  # the walk will name the node that is malformed
        fields, has_tests = (), False
    builder = Builder(sum(sizes), bool(tensor_types), fields)
    singles = {name for name, kind in tensor_types.items() if kind == TensorProto.FLOAT}
    known = {}
    parts = np.split(builder.input, np.cumsum(sizes[:-1], dtype=int))
    for each, part in zip(inputs, parts, strict=True):
        part = builder.activate(part, "to_float32") if each.name in singles else part
        cells = part.reshape(each.shape)
        cells = cells if each.axis is None else np.expand_dims(cells, each.axis)
        known[each.name] = Rows(cells, each.axis, each.elem_type in FLOAT_TYPES)

    types = [each.elem_type for each in inputs]
    batch = inputs[0].batch or any_batch
    walk = Walk(builder, model, batch, singles)
    outputs = dict(zip((out.name for out in graph.output), walk.run(graph, known), strict=True))
    if has_tests:
        raise Refusal("it tests for NaN or infinity; replace such values in the rows first")
    labels_only = set() if are_outputs_picked else label_outputs(graph)
    network = network_giving(builder, outputs, batch, labels_only)
    stored_types = walk.float_types | {FLOAT_TYPES.get(t, "float32") for t in types}
    notes = [] if builder.is_float64 else precision_notes(stored_types)
    notes += [*side_by_side_notes(list(known)), *network.notes]
    row_shape = inputs[0].shape if len(inputs) == 1 else ()
    network = replace(
        network,
        row_shape=row_shape,
        tensor_sizes=dict(zip(known, sizes, strict=True)),
        fields=fields if any(each.dtype.kind in "biu" for each in fields) else (),
        notes=tuple(notes),
    )
    return network, walk.has_read_a_shape and not inputs[0].batch, builder.hidden_infinities
