"""The operators of the `ai.onnx.ml` domain that skl2onnx writes for linear models and MLPs."""

from dataclasses import replace
from typing import Any

import numpy as np

from mpiinfer.errors import Refusal
from mpiinfer.importers.onnx.elementwise import activate, combine, greater
from mpiinfer.importers.onnx.layers import product, softmax, to_unit_norm
from mpiinfer.importers.onnx.plumbing import taken
from mpiinfer.importers.onnx.values import Classes, Node, Operator, Rows, Tensor, array_of
from mpiinfer.model.activations import Array


def _listed(node: Node, prefix: str) -> Array:
    """The one attribute that starts so: its ending only tells the type."""
    (values,) = (value for name, value in node.attributes.items() if name.startswith(prefix))
    return np.asarray(values)


def _scaler(node: Node) -> Tensor:
    centred = combine(node, "subtract", node.inputs[0], node.setting("offset", default=0.0))
    return combine(node, "multiply", centred, node.setting("scale", default=1.0))


def _binarizer(node: Node) -> Tensor:
    truth = greater(node, node.inputs[0], node.setting("threshold", default=0.0))
    return replace(truth, is_whole=True) if isinstance(truth, Rows) else truth


def _linear(node: Node) -> Tensor:
    x = node.inputs[0]
    weight = np.reshape(node.attributes["coefficients"], (-1, array_of(x).shape[-1]))
    return combine(node, "add", product(node, x, weight.T), node.setting("intercepts", default=0.0))


def _transformed(node: Node, scores: Tensor) -> Tensor:
    transform = node.setting("post_transform", default="NONE")
    if transform == "SOFTMAX":
        return softmax(node, scores, [-1])
    if transform == "LOGISTIC":
        return activate(node, scores, "sigmoid")
    if transform != "NONE":
        raise Refusal(f"post_transform {transform} is not supported; export the raw scores")
    return scores


def _linear_classifier(node: Node) -> tuple[Classes, Tensor]:
    scores, names = _linear(node), _listed(node, "classlabels_")
    if array_of(scores).size != len(names):
        raise Refusal("it needs a row of coefficients for each class; export it with skl2onnx")
    return Classes(node.cells(scores).ravel(), names), _transformed(node, scores)


def _extract(node: Node) -> Tensor | Classes:
    table, indices = node.inputs
    if isinstance(indices, Classes):
        return Classes(indices.cells, table.ravel()[indices.names])
    return taken(table, np.ravel(node.setting("indices", 1)), -1)


def _zip_map(node: Node) -> Rows:
    rows: Rows = node.inputs[0]
    names = tuple(map(str, _listed(node, "classlabels_").tolist()))
    return replace(rows, names=names) if len(names) == rows.cells.size else rows


def _label_encoder(node: Node) -> Any:
    value = node.inputs[0]
    if isinstance(value, Rows):
        raise Refusal("it encodes categories; encode them first, and export the rest")
    keys, values = (_listed(node, prefix).tolist() for prefix in ("keys_", "values_"))
    encode = np.vectorize(dict(zip(keys, values, strict=True)).__getitem__, otypes=[object])
    return (
        replace(value, names=encode(value.names)) if isinstance(value, Classes) else encode(value)
    )


OPERATORS: dict[str, Operator] = {
    "Scaler": _scaler,
    "Normalizer": lambda node: to_unit_norm(
        node, node.inputs[0], node.setting("norm", default="MAX"), -1
    ),
    "Binarizer": _binarizer,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": lambda node: _transformed(node, _linear(node)),
    "ArrayFeatureExtractor": _extract,
    "ZipMap": _zip_map,
    "LabelEncoder": _label_encoder,
}
