"""An ONNX file in memory: checked, cut down to the wanted outputs, and with all its weights."""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from mpiinfer.errors import Refusal, describe
from mpiinfer.importers.limits import require_small_file, require_within
from mpiinfer.importers.onnx.classes import keep_class_names
from mpiinfer.importers.onnx.expansion import require_bounded
from mpiinfer.importers.onnx.nodes import (
    drop_unneeded,
    keep_only,
    names_read_by,
    stored_tensors,
    with_inner_nodes,
)
from mpiinfer.importers.onnx.shapes import inferred_types, without_weights
from mpiinfer.support.formatting import some_of

MAX_NODES = 20_000
MAX_INLINED_BYTES = 2**26  # beyond the file's own
MAX_DATA_BYTES = 2**30  # with the file's own, that stays under protobuf's limit


def read_file(path: Path, outputs: Sequence[str] | None) -> tuple[ModelProto, tuple[Path, ...]]:
    """The model, and the other files that held its weights."""
    model = _parse(path)
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}  # old files list weights as inputs
    keep_only(graph.input, [value.name not in stored for value in graph.input])
    model.ir_version = max(model.ir_version, 4)  # the first that lets weights go unlisted
    other_files = _data_files(graph, path.parent)
    if outputs is not None:
        _pick_outputs(graph, outputs)
    drop_unneeded(graph)
    _load_data(graph, path.parent)
    _spread_sequences(graph)
    require_bounded(model)
    _name_cast_types(model)
    return model, other_files


def _parse(path: Path) -> ModelProto:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
        _require_small_when_inlined(model)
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


def _require_small_when_inlined(model: ModelProto) -> None:
    """Without inlining: functions that call each other can double the size at each level."""
    bodies = {(function.domain, function.name): function.node for function in model.functions}
    passed = [0]  # the bytes of the attributes that calls pass, which any node may copy

    @functools.cache
    def body_size(domain: str, name: str) -> tuple[int, int]:
        return size(bodies[domain, name], is_copied=True)

    def size(nodes: Sequence[NodeProto], is_copied: bool) -> tuple[int, int]:
        """In nodes, and in bytes that are copied."""
        count, copied = 0, sum(node.ByteSize() for node in nodes) if is_copied else 0
        for node in with_inner_nodes(nodes):
            inner = (0, 0)
            if (node.domain, node.op_type) in bodies:
                if any(each.HasField("g") or each.graphs for each in node.attribute):
                    raise Refusal("it passes a graph to a function; export it with none")
                passed.extend(each.ByteSize() for each in node.attribute)
                inner = body_size(node.domain, node.op_type)
            count, copied = count + 1 + inner[0], copied + inner[1]
        return count, copied

    count, copied = size(model.graph.node, is_copied=False)
    require_within(count, MAX_NODES, "nodes")
    if bodies:
        passed.extend(each.ByteSize() for f in model.functions for each in f.attribute_proto)
        extra = copied + count * max(passed) - model.ByteSize()
        require_within(extra, MAX_INLINED_BYTES, "bytes of inlined functions")


def _spread_sequences(graph: GraphProto) -> None:
    """An output that lists tensors, as for a MultiOutputClassifier, becomes one for each."""
    lists = {node.output[0]: node for node in graph.node if node.op_type == "SequenceConstruct"}
    outputs = []
    for output in list(graph.output):
        if output.name not in lists:
            outputs.append(output)
            continue
        for place, part in enumerate(lists[output.name].input):
            outputs.append(ValueInfoProto(name=f"{output.name}_{place}"))
            graph.node.append(helper.make_node("Identity", [part], [outputs[-1].name]))
    if lists:
        del graph.output[:]
        graph.output.extend(outputs)
        drop_unneeded(graph)


def _texts(graph: GraphProto) -> Iterator[str]:
    """protobuf hands over a damaged one as bytes."""
    yield from (value.name for value in (*graph.input, *graph.output, *graph.initializer))
    yield from (d.dim_param for value in graph.input for d in value.type.tensor_type.shape.dim)
    for node in graph.node:
        yield from (node.op_type, node.domain, *node.input, *node.output)
    yield from (entry.value for tensor in stored_tensors(graph) for entry in tensor.external_data)


def _pick_outputs(graph: GraphProto, names: Sequence[str]) -> None:
    """Also drop the inputs that only the other outputs need."""
    known = {output.name: output for output in graph.output}
    for name in names or [""]:
        if name not in known or names.count(name) > 1:
            problem = "twice" if name in known else "which is none of its outputs"
            raise Refusal(
                f"--outputs names {name[:60]!r}, {problem}; choose among {some_of(list(known), 12)}"
            )
    read_before = names_read_by(graph.node) | known.keys()
    keep_class_names(graph, names)
    del graph.output[:]
    graph.output.extend(known[name] for name in names)
    drop_unneeded(graph)
    unread = read_before - names_read_by(graph.node) - set(names)
    keep_only(graph.input, [value.name not in unread for value in graph.input])


def _places(graph: GraphProto) -> Iterator[tuple[TensorProto, dict[str, str]]]:
    for tensor in stored_tensors(graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            yield tensor, {"location": ""} | {each.key: each.value for each in tensor.external_data}


def _data_files(graph: GraphProto, folder: Path) -> tuple[Path, ...]:
    """A file may be a link, as in a model cache. The way to it must stay within the folder."""
    names = sorted({place["location"] for _, place in _places(graph)})
    for name in names:
        if not os.path.isfile(folder / name):  # noqa: PTH113 (this never raises)
            raise Refusal(f"its weights are in {name[:200]!r}; put that file beside it")
        is_inside = (folder / name).parent.resolve().is_relative_to(folder.resolve())
        if Path(name).is_absolute() or not is_inside:
            raise Refusal(
                f"its weights cannot be read from {name[:200]!r}, which leaves the model's "
                "folder; save the model again, with its data beside it"
            )
        require_small_file(folder / name)
    return tuple(folder / name for name in names)


def _load_data(graph: GraphProto, folder: Path) -> None:
    """The onnx package would do this, but it refuses links."""
    total = 0
    for tensor, place in _places(graph):
        path = folder / place["location"]
        numbers = [place.get(key, "0") for key in ("offset", "length")]
        start, length = (int(text) if text.isdecimal() else math.inf for text in numbers)
        rest = path.stat().st_size - start
        if length > rest:
            raise Refusal(
                f"tensor {tensor.name[:60]!r} cannot be read ({path.name} is too short); "
                "export the model again, and keep any .data file beside it"
            )
        total += int(length or rest)
        require_within(total, MAX_DATA_BYTES, "bytes of weights")
        with path.open("rb") as file:
            file.seek(int(start))
            tensor.raw_data = file.read(int(length or rest))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _name_cast_types(model: ModelProto) -> None:
    """Turn each CastLike into the Cast that it is, so that no reader need follow types."""
    casts = [node for node in with_inner_nodes(model.graph.node) if node.op_type == "CastLike"]
    types = inferred_types(without_weights(model)) if casts else {}
    for node in casts:
        if len(node.input) == 2:
            like = types.get(node.input.pop())
            kind = like.elem_type if like and like.elem_type else TensorProto.FLOAT
            node.op_type = "Cast"
            node.attribute.append(helper.make_attribute("to", kind))
