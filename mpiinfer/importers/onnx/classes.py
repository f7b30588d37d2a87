"""Finds a classifier's label, and makes the graph give it as an index and not as text or a map."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from mpiinfer.importers.onnx.nodes import (
    attributes_of,
    constants_of,
    drop_unneeded,
    fed_by,
    keep_only,
    listed,
)

_CLASSIFIERS = ("TreeEnsembleClassifier", "LinearClassifier", "SVMClassifier")
_KEEP_VALUES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast")
_PASS_A_CLASS = (*_KEEP_VALUES, "Concat", "Gather", "ArrayFeatureExtractor", "LabelEncoder")


class Choice(NamedTuple):
    """How the output `label` comes about."""

    label: str
    chosen: str  # the tensor of class indices
    among: str  # the values that decide it
    names: dict[Any, Any] | None  # by index; None if the index is the label


def unzip_maps(graph: GraphProto) -> dict[str, tuple[str, ...]]:
    """Give plain probabilities for each ZipMap. Returns those outputs' column names."""
    producers = _producers(graph)
    names = {}
    for output in graph.output:
        node = producers.get(_source(output.name, producers, ("Identity",)))
        if node and node.op_type == "ZipMap":
            names[output.name] = tuple(map(str, listed(node, "classlabels_")))
    for node in graph.node:
        if node.op_type == "ZipMap":
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
    return names


def keep_class_names(graph: GraphProto, picked: Sequence[str]) -> None:
    """If the label is not picked, put its classes' names on the scores that decide it."""
    producers = _producers(graph)
    constants, through = constants_of(graph), (*_KEEP_VALUES, "Normalizer", "Softmax")
    choices = (_trace(output.name, producers, constants) for output in graph.output)
    for choice in (each for each in choices if each and each.names and each.label not in picked):
        scores = _source(choice.among, producers, through)
        for name in picked:
            if name in producers and _source(name, producers, through) == scores:
                plain, names = f"{name}/unnamed", [str(n) for n in (choice.names or {}).values()]
                for node in graph.node:
                    for slots in (node.input, node.output):
                        slots[:] = [plain if each == name else each for each in slots]
                named = helper.make_node("ZipMap", [plain], [name], classlabels_strings=names)
                named.domain = "ai.onnx.ml"
                graph.node.append(named)
                return


def label_outputs(graph: GraphProto) -> set[str]:
    """The outputs that say which class a row has, and so are no scores."""
    labels = {"label", "output_label"}  # skl2onnx's names, however it computes them
    for node in graph.node:
        chooses = node.op_type in ("ArgMax", "ArgMin", *_CLASSIFIERS)
        if chooses or (node.op_type in _PASS_A_CLASS and labels.intersection(node.input)):
            labels.add(node.output[0])
    return labels


def final_softmax(graph: GraphProto, name: str) -> str | None:
    """The operator, if a softmax of some kind gives this output."""
    producers = _producers(graph)
    node = producers.get(_source(name, producers, _KEEP_VALUES))
    return node.op_type if node and node.op_type in ("Softmax", "LogSoftmax") else None


def expose_choice(graph: GraphProto) -> Choice | None:
    """If one output is a chosen class, add its index, and what decides it, to the outputs."""
    producers = _producers(graph)
    constants = constants_of(graph)
    found = [_trace(output.name, producers, constants) for output in graph.output]
    if len(choices := [each for each in found if each]) != 1:
        return None
    (choice,) = choices
    chooser = producers[choice.chosen]
    if chooser.op_type in _CLASSIFIERS:
        if not _leads_only_to(graph, choice.chosen, choice.label):
            return None
        _number_classes(chooser)
        keep_only(graph.output, [output.name != choice.label for output in graph.output])
    listed_already = {output.name for output in graph.output}
    for name in (choice.chosen, choice.among):
        if name not in listed_already:
            graph.output.add(name=name)
    drop_unneeded(graph)
    return choice


def _producers(graph: GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def _source(name: str, producers: dict[str, NodeProto], through: tuple[str, ...]) -> str:
    for _ in producers:  # a damaged graph may go round in a circle
        if name not in producers or producers[name].op_type not in through:
            break
        name = producers[name].input[0]
    return name


def _trace(
    label: str, producers: dict[str, NodeProto], constants: dict[str, TensorProto]
) -> Choice | None:
    name = label
    tables: list[dict[Any, Any]] = []
    for _ in producers:
        name = _source(name, producers, _KEEP_VALUES)
        if not (node := producers.get(name)):
            break
        if node.op_type in ("ArgMax", "ArgMin"):
            return Choice(label, name, node.input[0], _chained(tables))
        if node.op_type in _CLASSIFIERS and node.output[0] == name and all(node.output):
            tables.append(dict(enumerate(listed(node, "classlabels_"))))
            return Choice(label, name, node.output[1], _chained(tables))
        table = constants.get(node.input[0]) if node.input else None
        if node.op_type == "LabelEncoder" and listed(node, "keys_"):
            tables.append(dict(zip(listed(node, "keys_"), listed(node, "values_"), strict=False)))
            name = node.input[0]
        elif node.op_type in ("ArrayFeatureExtractor", "Gather") and table and len(table.dims) == 1:
            tables.append(dict(enumerate(numpy_helper.to_array(table).tolist())))
            name = node.input[1]
        else:
            break
    return None


def _chained(tables: list[dict[Any, Any]]) -> dict[Any, Any] | None:
    """The last table applies first."""
    names = tables[-1] if tables else None
    for table in reversed(tables[:-1]):
        names = {index: table.get(name, name) for index, name in (names or {}).items()}
    return names


def _leads_only_to(graph: GraphProto, name: str, label: str) -> bool:
    reached = fed_by(graph, [name])
    return [output.name for output in graph.output if output.name in reached] == [label]


def _number_classes(node: NodeProto) -> None:
    count = len(listed(node, "classlabels_"))
    keep_only(node.attribute, [not key.startswith("classlabels_") for key in attributes_of(node)])
    key = "classlabels_int64s" if node.op_type.startswith("Tree") else "classlabels_ints"
    node.attribute.append(helper.make_attribute(key, list(range(count))))
