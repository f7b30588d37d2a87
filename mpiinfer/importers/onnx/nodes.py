"""Helpers for walking and pruning a graph, shared by both runtimes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")


def needed_nodes(graph: GraphProto) -> list[NodeProto]:
    needed, nodes = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(filter(None, node.output)):
            needed.update(names_read_by([node]))
            nodes.append(node)
    return nodes[::-1]


def drop_unneeded(graph: GraphProto) -> None:
    """Remove the nodes and weights that no output needs."""
    given = {name for node in needed_nodes(graph) for name in node.output if name}
    keep_only(graph.node, [not given.isdisjoint(node.output) for node in graph.node])
    read = names_read_by(graph.node) | {output.name for output in graph.output}
    keep_only(graph.initializer, [tensor.name in read for tensor in graph.initializer])


def keep_only(items: Any, is_kept: Sequence[bool]) -> None:
    """In place, since protobuf would copy all that is put in a new list."""
    for index in reversed(range(len(items))):
        if not is_kept[index]:
            del items[index]


def with_inner_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from with_inner_nodes(attribute.g.node)


def names_read_by(nodes: Iterable[NodeProto]) -> set[str]:
    names: set[str] = set()
    for node in with_inner_nodes(nodes):
        names.update(node.input, (out.name for each in node.attribute for out in each.g.output))
    return names - {""}


def fed_by(graph: GraphProto, sources: Iterable[str], stop_at: Iterable[str] = ()) -> set[str]:
    """The sources, and all tensors computed from them other than through those operators."""
    fed = set(sources)
    for node in graph.node:
        if node.op_type not in stop_at and not fed.isdisjoint(names_read_by([node])):
            fed.update(filter(None, node.output))
    return fed


def stored_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for attribute in (each for node in with_inner_nodes(graph.node) for each in node.attribute):
        yield from attribute.g.initializer
        if attribute.HasField("t"):
            yield attribute.t


def constants_of(graph: GraphProto) -> dict[str, TensorProto]:
    """The tensors that the file states outright, by name."""
    found = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute:
            value = helper.get_attribute_value(node.attribute[0])
            if node.attribute[0].name in ("value_int", "value_ints"):
                dims, values = ([len(value)], value) if isinstance(value, list) else ([], [value])
                value = helper.make_tensor("", TensorProto.INT64, dims, values)
            if isinstance(value, TensorProto):
                found[node.output[0]] = value
        elif node.op_type == "Identity" and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
    return found


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def listed(node: NodeProto, prefix: str) -> list[Any]:
    """The values of the attribute that starts so, whose ending only tells their type."""
    lists = (helper.get_attribute_value(a) for a in node.attribute if a.name.startswith(prefix))
    values = next((each for each in lists if isinstance(each, list) and each), [])
    return [each.decode() if isinstance(each, bytes) else each for each in values]


def opset_of(model: ModelProto) -> int:
    versions = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    return max(versions, default=1)


def title(node: NodeProto) -> str:
    operator = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
    return f"{operator[:80]} (node {(node.name or node.output[0])[-60:]!r})"
