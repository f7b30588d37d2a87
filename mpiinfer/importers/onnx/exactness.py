"""Where a graph's answer hangs on a last bit: large whole numbers, and ties in a comparison."""

from collections.abc import Sequence

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from mpiinfer.errors import Refusal
from mpiinfer.importers.onnx import plumbing
from mpiinfer.importers.onnx.nodes import attributes_of, title, with_inner_nodes

COMPARISONS = ("Greater", "Less", "GreaterOrEqual", "LessOrEqual", "Equal")
_THRESHOLDS = (*COMPARISONS, "Sign", "Binarizer")  # where a value's last bit can change the answer
_CURVES = ("Tanh", "Sigmoid", "Softmax", "LogSoftmax", "Gelu", "Softplus", "Erf", "Sin", "Cos")
_HOLD_ANY_NUMBER = (*plumbing.FLOAT_TYPES, TensorProto.BOOL)  # or round it as the kernels do
_PRODUCTS = ("Gemm", "MatMul", "Conv", "LinearClassifier", "LinearRegressor")


def require_exact_whole_numbers(graph: GraphProto) -> None:
    """The kernels hold whole numbers as floats, which round large ones and wrap none.

    So an input of whole numbers may only be moved about, and cast to a type that holds it.
    """
    held = {
        value.name: np.dtype(helper.tensor_dtype_to_np_dtype(kind))
        for value in graph.input
        if (kind := value.type.tensor_type.elem_type) in plumbing.WHOLE_TYPES
    }
    remedy = "cast the rows to floats first"
    for node in with_inner_nodes(graph.node):
        types = [held[name] for name in node.input if name in held]
        to = attributes_of(node).get("to") if node.op_type == "Cast" else None
        if not types or node.op_type in ("Shape", "Size") or to in _HOLD_ANY_NUMBER:
            continue
        kind = np.result_type(*types)
        if to in plumbing.WHOLE_TYPES:
            is_exact = np.can_cast(kind, helper.tensor_dtype_to_np_dtype(to))
        else:
            moves = node.op_type in (*plumbing.OPERATORS, "ArrayFeatureExtractor")
            is_exact = moves or (kind.itemsize <= 2 and node.op_type in COMPARISONS)
        if not is_exact:
            raise Refusal(f"{title(node)}: it needs exact whole numbers; {remedy}")
        if node.op_type not in COMPARISONS:
            held |= dict.fromkeys(node.output, kind)
    for output in graph.output:
        if output.name in held and held[output.name].itemsize > 2:
            raise Refusal(f"output {output.name[:60]!r} needs exact whole numbers; {remedy}")


def feeding_thresholds(nodes: Sequence[NodeProto]) -> set[str]:
    """The values that a comparison or a rounding rests on.

    Behind a curve or a rounding the last bits differ anyway, so there they end at a dense layer.
    """
    sums = {node.output[0] for node in nodes if node.op_type in _PRODUCTS}
    exact: set[str] = set()
    sharp: set[str] = set()  # those of them with no curve on the way
    for node in reversed(nodes):
        is_layer = node.op_type in _PRODUCTS or (node.op_type == "Add" and sums & {*node.input})
        to = attributes_of(node).get("to") if node.op_type == "Cast" else TensorProto.FLOAT
        is_rounding = to in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
        is_threshold = node.op_type in _THRESHOLDS or to not in plumbing.FLOAT_TYPES
        is_sharp = is_threshold or sharp.intersection(node.output)
        if is_sharp and node.op_type not in _CURVES:
            sharp.update(node.input)
        if is_layer and not is_sharp:
            exact.difference_update(node.output)
        elif is_sharp or is_rounding or exact.intersection(node.output):
            exact.update(node.input, node.output)
    return exact


def compares_a_product(graph: GraphProto) -> bool:
    exact = feeding_thresholds(graph.node)
    return any(node.op_type == "MatMul" and node.output[0] in exact for node in graph.node)
