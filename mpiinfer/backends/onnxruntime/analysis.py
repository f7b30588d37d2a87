"""What a graph's nodes and shapes say about its rows, with nothing run."""

import math
from collections.abc import Iterable

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from mpiinfer.importers.limits import FinalRefusal
from mpiinfer.importers.onnx.inputs import GraphInput
from mpiinfer.importers.onnx.nodes import (
    attributes_of,
    constants_of,
    fed_by,
    listed,
    names_read_by,
    opset_of,
    stored_tensors,
    title,
    with_inner_nodes,
)
from mpiinfer.importers.onnx.shapes import Shapes, shapes_at

_SOME_BATCH, _OTHER_BATCH = 5, 7
_RANDOM = ("RandomNormal", "RandomUniform", "Multinomial", "Bernoulli")
_MAY_GIVE_ROW_NUMBERS = ("Shape", "Size", "NonZero")
_ALONG_AXES = ("Reduce", "Softmax", "LogSoftmax", "CumSum")
_BYTES_PER_TREE = 8  # a tree holds nothing, but takes time, which should keep a batch small too


class RowsAffectEachOther(FinalRefusal):
    def __init__(self, sign: str) -> None:
        super().__init__(
            f"its rows affect each other: {sign}; export a model whose answer for a row depends "
            "on that row alone, with the rows on its first axis, "
            "or pick other outputs with --outputs"
        )


class IsRandom(FinalRefusal):
    def __init__(self, sign: str) -> None:
        super().__init__(
            f"its answers are random: {sign}; call model.eval() before exporting, "
            "give any noise as an input, or pick other outputs with --outputs"
        )


def fed_by_rows(graph: GraphProto, stop_at: Iterable[str] = ("Shape", "Size")) -> set[str]:
    """The tensors whose values depend on those of the inputs."""
    return fed_by(graph, [value.name for value in graph.input], stop_at)


def require_repeatable(graph: GraphProto) -> None:
    constants = constants_of(graph)
    for node in with_inner_nodes(graph.node):
        ratio, mode = (constants.get(name) for name in [*node.input, "", "", ""][1:3])
        settings = (numpy_helper.to_array(each).any() for each in (ratio, mode) if each)
        drops = node.op_type == "Dropout" and mode and all(settings)
        if node.op_type.startswith(_RANDOM) or drops:
            raise IsRandom(f"it has {title(node)}")
        if node.op_type == "BatchNormalization" and attributes_of(node).get("training_mode"):
            raise FinalRefusal(
                f"its rows affect each other: {title(node)} takes statistics of the batch; "
                "keep running statistics, and call model.eval() before exporting"
            )


def dynamic_quantiser(graph: GraphProto) -> NodeProto | None:
    """Dynamic quantisation takes its scale from all the rows that it is given."""
    fed, nodes = fed_by_rows(graph), graph.node
    found = (n for n in nodes if n.op_type.startswith("DynamicQuantize") and n.input[0] in fed)
    return next(found, None)


def require_separate_rows(model: ModelProto, inputs: list[GraphInput]) -> None:
    """All that depends on the rows must grow in step with them. A mean over them does not."""
    graph = model.graph
    some, other = (shapes_at(model, inputs, batch) for batch in (_SOME_BATCH, _OTHER_BATCH))
    used = names_read_by(graph.node) | {output.name for output in graph.output}
    known = fed_by_rows(graph) & used & some.keys() & other.keys()
    counting = [
        out for node in graph.node if node.op_type in _MAY_GIVE_ROW_NUMBERS for out in node.output
    ]
    may_number_rows = fed_by(graph, counting)
    for node in graph.node:
        if node.op_type in ("Gather", "GatherND") and node.input[1] not in may_number_rows:
            table, settings = node.input[0], attributes_of(node)
            axis = settings.get("axis", settings.get("batch_dims", 0))
            if table in known and some[table][axis] != other[table][axis]:
                raise RowsAffectEachOther(f"{title(node)} picks among the rows of the batch")
        for name in known.intersection(node.output):
            if math.prod(some[name]) * _OTHER_BATCH != math.prod(other[name]) * _SOME_BATCH:
                raise RowsAffectEachOther(f"{title(node)} works across the batch")


def require_no_batch_statistics(dynamic: ModelProto, inputs: list[GraphInput]) -> None:
    """At a batch of 1, a mean over the rows alone runs, but cannot be what its author meant."""
    one, several = (shapes_at(dynamic, inputs, batch) for batch in (1, _SOME_BATCH))
    constants, known = constants_of(dynamic.graph), fed_by_rows(dynamic.graph) & {*one} & {*several}
    for node in dynamic.graph.node:
        if node.op_type.startswith(_ALONG_AXES) and node.input[0] in known:
            settings, given = attributes_of(node), constants.get(node.input[-1])
            if "Softmax" in node.op_type and opset_of(dynamic) < 13:  # it takes all later axes too
                continue
            axes = (
                numpy_helper.to_array(given)
                if given
                else settings.get("axes", settings.get("axis", []))
            )
            alone, among = (
                np.take(each[node.input[0]], np.array(axes, int)).prod() for each in (one, several)
            )
            if alone == 1 < among:
                raise RowsAffectEachOther(f"{title(node)} works across the batch")


def bytes_per_row(graph: GraphProto, shapes: Shapes, batch: int) -> int:
    """Of the largest tensor. That follows from the file alone, so every rank finds the same."""
    values = max((math.prod(shapes[name]) for name in fed_by_rows(graph) & {*shapes}), default=1)
    trees = sum(
        len(set(listed(node, "nodes_treeids") or listed(node, "tree_roots")))
        for node in graph.node
        if node.op_type.startswith("TreeEnsemble")
    )
    return max(4 * values // batch, _BYTES_PER_TREE * trees, 1)


def count_parameters(graph: GraphProto) -> int:
    """Trees and linear models keep theirs in attributes."""
    listed_floats = sum(len(each.floats) for node in graph.node for each in node.attribute)
    return listed_floats + sum(math.prod(tensor.dims) for tensor in stored_tensors(graph))


def _lookups_of(graph: GraphProto, shapes: Shapes) -> list[tuple[NodeProto, int]]:
    """Each Gather from a table by the rows' values, with the table's entries."""
    fed = fed_by_rows(graph)
    return [
        (node, shapes[node.input[0]][attributes_of(node).get("axis", 0)])
        for node in graph.node
        if node.op_type == "Gather" and node.input[1] in fed and node.input[0] in shapes
        if node.input[0] not in fed
    ]


def table_sizes(graph: GraphProto, shapes: Shapes) -> dict[str, int]:
    """For each input that indexes tables, the entries of the smallest."""
    lookups, sizes = _lookups_of(graph, shapes), {}
    for value in graph.input if lookups else ():
        fed = fed_by(graph, [value.name], ("Shape", "Size"))
        if own := [entries for node, entries in lookups if node.input[1] in fed]:
            sizes[value.name] = min(own)
    return sizes


def made_lenient(model: ModelProto, shapes: Shapes) -> ModelProto:
    """A copy for made-up rows: it takes any category, and any index as 0."""
    copy = ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    for node, _ in _lookups_of(graph, shapes):
        indices, node.input[1] = node.input[1], f"{node.output[0]}/lenient"
        zero = helper.make_node("Sub", [indices] * 2, [node.input[1]])
        graph.node.append(zero)  # the library puts nodes in order
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.name == "zeros":
            attribute.i = 1
    return copy
