"""Walks a graph, node by node, and names the node that cannot be run."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    numpy_helper,
)

from mpiinfer.errors import Refusal, describe
from mpiinfer.importers.builder import Builder
from mpiinfer.importers.limits import MAX_WEIGHTS, FinalRefusal, require_within
from mpiinfer.importers.onnx import elementwise, layers, plumbing, sklearn
from mpiinfer.importers.onnx.exactness import feeding_thresholds
from mpiinfer.importers.onnx.expansion import most_values, require_no_larger
from mpiinfer.importers.onnx.nodes import (
    STANDARD_DOMAINS,
    needed_nodes,
    opset_of,
    title,
)
from mpiinfer.importers.onnx.values import Classes, Node, Rows, require_small
from mpiinfer.model.activations import Array

_MAX_HELD = 2 * MAX_WEIGHTS  # an exporter may transpose or cast each weight
_FIRST_OPSET = 7  # before it, broadcasting followed other rules
_ON_FLOATS = elementwise.ARITHMETIC | layers.OPERATORS
_OPERATORS = _ON_FLOATS | elementwise.LOGIC | plumbing.OPERATORS | sklearn.OPERATORS
_KEEP_A_CLASS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_TAKE_A_CLASS = ("Cast", "Gather", "ArrayFeatureExtractor", "LabelEncoder")
_OTHER_MODELS = re.compile("Conv|LSTM|GRU|RNN|Attention|Loop|Scan|Tree|SVM")
_REMEDIES = {
    _OTHER_MODELS.pattern: "export a dense network",
    "Imputer": "apply the imputer or PowerTransformer to the rows first, and export the rest",
    "OneHotEncoder": "apply the encoder to the rows first, and export the rest",
    "(?i:quantize)": "export the model before it is quantised",
    "Scatter": "join columns with torch.cat or stack, and assign to none",
    "Einsum": "write it as a product with weights, or as a sum along the row",
    "": "write the model without it",
}


def require_supported(nodes: Sequence[NodeProto]) -> None:
    """Before any is converted, so that an LSTM is named and not the plumbing before it."""
    if unknown := [node for node in nodes if not _is_supported(node)]:
        # Only a Conv's shapes say whether it is dense. Beside such operators it hardly is.
        suspects = [*unknown, *(node for node in nodes if node.op_type == "Conv")]
        node = next((each for each in suspects if _OTHER_MODELS.search(each.op_type)), unknown[0])
        remedy = next(text for kind, text in _REMEDIES.items() if re.search(kind, node.op_type))
        raise Refusal(f"{title(node)} is not supported by the fused kernels; {remedy}")


def _is_supported(node: NodeProto) -> bool:
    return node.domain in STANDARD_DOMAINS and (node.op_type in _OPERATORS or node.op_type == "If")


class Walk:
    def __init__(self, builder: Builder, model: ModelProto, batch: int, singles: set[str]) -> None:
        """`singles` are the tensors of a float64 model that are float32."""
        self._singles = singles
        self._builder, self._opset, self._batch = builder, opset_of(model), batch
        self.float_types: set[str] = set()
        self._most_values = most_values(model.graph)
        self._held = 0
        self.has_read_a_shape = False

    def run(self, graph: GraphProto, known: dict[str, Any]) -> list[Any]:
        """The value of each of the graph's outputs."""
        stored = {tensor.name: tensor for tensor in graph.initializer}
        values: dict[str, Any] = {**known, **stored, "": None}

        def value_of(name: str) -> Any:
            if name not in values:
                raise Refusal(
                    f"nothing gives {name[:60]!r}, so the file is damaged; export it again"
                )
            if isinstance(values[name], TensorProto):
                values[name] = self._array(values[name])
            return values[name]

        nodes = needed_nodes(graph)
        require_supported(nodes)
        exact = feeding_thresholds(nodes)
        for node in nodes:
            self._builder.is_exact = is_exact = not exact.isdisjoint(node.output)
            try:
                inputs = [value_of(name) for name in node.input]
                with np.errstate(all="ignore"):  # the builder refuses what is not finite
                    results = self._convert(node, inputs, values)
            except Refusal as refusal:
                refusal.args = (f"{title(node)}: {refusal}",)
                raise
            except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
                raise Refusal(
                    f"{title(node)} is malformed ({describe(error)}); export the model again"
                ) from None
            results = results if isinstance(results, tuple) else (results,)
            if self._builder.is_float64:
                if node.output[0] in self._singles and (is_exact or node.op_type == "Cast"):
                    results = tuple(map(self._in_float32, results))
            elif is_exact and "float64" not in self.float_types:
                results = tuple(map(_as_in_float32, results))
            arrays = [each.cells if isinstance(each, Rows) else each for each in results]
            for array in arrays:  # a size may follow from values, which shapes do not show
                require_no_larger(getattr(array, "size", 0), self._most_values, title(node))
            self._held += sum(
                a.size for a in arrays if isinstance(a, np.ndarray) and all(a.strides)
            )
            require_within(self._held, _MAX_HELD, "values in its folded constants")
            values.update(pair for pair in zip(node.output, results, strict=False) if pair[0])
        self._builder.is_exact = False
        return [value_of(output.name) for output in graph.output]

    def _convert(self, proto: NodeProto, inputs: list[Any], known: dict[str, Any]) -> Any:
        name = proto.op_type
        attributes = {each.name: self._attribute(each) for each in proto.attribute}
        # Optional outputs that nothing needs have no names.
        count = len(proto.output) if name == "Split" else 1 + sum(map(bool, proto.output[1:]))
        node = Node(inputs, attributes, count, self._opset, self._batch, self._builder)
        if self._opset < _FIRST_OPSET and name != "Identity" and name not in sklearn.OPERATORS:
            raise Refusal(f"opset {self._opset} is too old; export with opset 9 or later")
        if name == "If":
            branch = "then_branch" if np.all(node.setting("condition", 0)) else "else_branch"
            return tuple(self.run(attributes[branch], known))
        if any(isinstance(value, Classes) for value in inputs):
            if name in _KEEP_A_CLASS:
                return inputs[0]
            if name not in _TAKE_A_CLASS:
                raise Refusal(
                    "it computes with a class that ArgMax chose; export the scores instead"
                )
        rows = [value for value in inputs if isinstance(value, Rows)]
        if name in _ON_FLOATS and not all(value.is_float for value in rows):
            raise Refusal("it computes with whole numbers; cast the rows to float first")
        if name == "Equal" and rows and proto.input[0] == proto.input[1]:
            raise Refusal("it tests for NaN, which makes a row invalid here; impute the rows first")
        self.has_read_a_shape |= name in ("Shape", "Size")
        return _OPERATORS[name](node)

    def _in_float32(self, value: Any) -> Any:
        if not isinstance(value, Rows):
            return _as_in_float32(value)
        return replace(value, cells=self._builder.activate(value.cells, "to_float32"))

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.TENSOR:
            return self._array(value)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if attribute.type == AttributeProto.STRING else value

    def _array(self, tensor: TensorProto) -> Array:
        require_small(tensor.dims)
        try:
            array = numpy_helper.to_array(tensor)
        except Exception as error:  # the checker's own, among others
            raise Refusal(
                f"tensor {tensor.name[:60]!r} cannot be read ({describe(error)}); "
                "export the model again, and keep any .data file beside it"
            ) from None
        if tensor.data_type not in plumbing.FLOAT_TYPES:
            return array
        if tensor.dims:  # exporters keep some single numbers in a wider type
            self.float_types.add(plumbing.FLOAT_TYPES[tensor.data_type])
        is_weight = array.ndim == 2 and array.size > 1
        if not np.isfinite(array).all() and (is_weight or np.isnan(array).any()):
            raise (FinalRefusal if is_weight and np.isnan(array).any() else Refusal)(
                f"tensor {tensor.name[:60]!r} holds NaN or infinity; export finite weights"
            )
        return array.astype(np.float64)


def _as_in_float32(value: Any) -> Any:
    is_float = isinstance(value, np.ndarray) and value.dtype == np.float64
    with np.errstate(over="ignore"):
        return value.astype(np.float32).astype(np.float64) if is_float else value
