"""ONNX files: the graph's inputs, side by side, are a row, and so are its outputs."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto

from mpiinfer.errors import describe
from mpiinfer.models.builder import Builder
from mpiinfer.models.limits import MAX_WEIGHTS, Refusal, require_small_file, require_within
from mpiinfer.models.notes import precision_notes
from mpiinfer.models.onnx.graph import (
    MAX_NODES,
    Walk,
    count_inlined_nodes,
    needed_nodes,
    require_supported,
)
from mpiinfer.models.onnx.outputs import network_giving
from mpiinfer.models.onnx.plumbing import FLOAT_TYPES
from mpiinfer.models.onnx.values import Rows
from mpiinfer.network import Network, fingerprint

# Stand-ins for a batch of any size. They are prime, so that no width is mistaken for them.
_SOME_BATCH, _OTHER_BATCH = 1009, 1013
_MAX_AXES = 16


def read_onnx_model(path: Path) -> Network:
    model = _parse(path)
    require_supported(needed_nodes(model.graph))
    other_files = _check_stored_tensors(model.graph, path)
    network, may_count_rows = _convert(model, path, _SOME_BATCH)
    if may_count_rows and fingerprint(network) != fingerprint(
        _convert(model, path, _OTHER_BATCH)[0]
    ):
        raise Refusal(
            "it mixes rows, by computing with their number (Shape); "
            "export a model whose answer for a row depends on that row alone"
        )
    return replace(network, other_files=other_files)


def _parse(path: Path) -> ModelProto:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
        require_within(count_inlined_nodes(model), MAX_NODES, "nodes")
        if model.functions:
            from onnx.inliner import inline_local_functions

            model = inline_local_functions(model)
    except (OSError, Refusal):
        raise
    except Exception as error:  # protobuf's own, or the inliner's
        raise Refusal(f"not a whole ONNX file ({describe(error)}); export it again") from None
    if not (model.graph.output and model.opset_import):
        raise Refusal("not a whole ONNX file (it has no outputs or no opset); export it again")
    if not all(isinstance(text, str) for text in _texts(model.graph)):
        raise Refusal("not a whole ONNX file (a name in it is not UTF-8); export it again")
    return model


def _texts(graph: GraphProto) -> Iterator[str]:
    """protobuf hands over a damaged one as bytes."""
    yield from (value.name for value in (*graph.input, *graph.output))
    yield from (text for node in graph.node for text in (node.op_type, node.domain))
    yield from (entry.value for tensor in graph.initializer for entry in tensor.external_data)


def _check_stored_tensors(graph: GraphProto, path: Path) -> tuple[Path, ...]:
    """The other files that hold them."""
    require_within(sum(math.prod(t.dims) for t in graph.initializer), MAX_WEIGHTS, "weights")
    entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
    names = sorted({entry.value for entry in entries if entry.key == "location"})
    for name in names:
        if not os.path.isfile(path.parent / name):  # noqa: PTH113 (this never raises)
            raise Refusal(f"its weights are in {name[:200]!r}; put that file beside it")
        require_small_file(path.parent / name)
    return tuple(path.parent / name for name in names)


def _convert(model: ModelProto, path: Path, any_batch: int) -> tuple[Network, bool]:
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}  # old files list weights as inputs
    inputs = [value for value in graph.input if value.name not in stored]
    batches, shapes = zip(*map(_batch_and_shape, inputs), strict=True) if inputs else ((), ())
    if len(set(batches)) != 1:
        raise Refusal(
            f"its inputs are not one batch of rows: {[value.name[:60] for value in inputs[:6]]}; "
            "export constants as constants (from TensorFlow, use Rescaling for Normalization)"
        )
    sizes = [math.prod(shape) for shape in shapes]
    builder = Builder(sum(sizes))
    types = [value.type.tensor_type.elem_type for value in inputs]
    known = {}
    for value, shape, kind, cells in zip(
        inputs,
        shapes,
        types,
        np.split(builder.input, np.cumsum(sizes[:-1], dtype=int)),
        strict=True,
    ):
        has_batch = len(value.type.tensor_type.shape.dim) > len(shape)
        cells = cells.reshape((1, *shape) if has_batch else shape)
        known[value.name] = Rows(cells, 0 if has_batch else None, kind in FLOAT_TYPES)

    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1)
    batch = batches[0] or any_batch
    walk = Walk(builder, opset, batch, str(path.parent))
    outputs = dict(zip((out.name for out in graph.output), walk.run(graph, known), strict=True))
    network = network_giving(builder, outputs, batch)
    notes = precision_notes(walk.float_types | {FLOAT_TYPES.get(t, "float32") for t in types})
    if len(inputs) > 1:
        notes.append(f"a row holds the model's inputs side by side: {', '.join(known)}")
    row_shape = shapes[0] if len(inputs) == 1 else ()
    names = tuple(value.name for value in inputs) if len(inputs) == sum(sizes) > 1 else ()
    notes += network.notes
    network = replace(network, row_shape=row_shape, input_names=names, notes=tuple(notes))
    return network, walk.has_read_a_shape and not batches[0]


def _batch_and_shape(value: ValueInfoProto) -> tuple[int, tuple[int, ...]]:
    """The fixed batch size, or 0; and the shape of one row."""
    tensor = value.type.tensor_type
    sizes = [max(dimension.dim_value, 0) for dimension in tensor.shape.dim]
    if tensor.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING):
        raise Refusal(f"input {value.name[:60]!r} is not numbers; export a model that takes floats")
    if not tensor.HasField("shape") or 0 in sizes[1:]:
        raise Refusal(
            f"input {value.name[:60]!r} has no fixed width; export it with only its first axis free"
        )
    require_within(len(sizes), _MAX_AXES, "axes in an input")
    if len(sizes) < 2 and 0 not in sizes:  # traced on a single row
        return 1, tuple(sizes)
    return sizes[0], tuple(sizes[1:])
