"""Gets ONNX Runtime to load a model, or says why it cannot."""

from contextlib import suppress

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper, shape_inference

from mpiinfer.backends.onnxruntime.session import Failure, Session, TrialSession
from mpiinfer.errors import Refusal, describe
from mpiinfer.importers.notes import precision_notes
from mpiinfer.importers.onnx.nodes import (
    STANDARD_DOMAINS,
    attributes_of,
    keep_only,
    opset_of,
    stored_tensors,
    title,
    with_inner_nodes,
)
from mpiinfer.importers.onnx.plumbing import FLOAT_TYPES
from mpiinfer.importers.onnx.shapes import without_weights

# The library refuses a newer file for its numbers alone, whatever it holds.
_NEWEST_IR, _OPSETS = 10, range(9, 22)
_POORLY_SUPPORTED = (TensorProto.DOUBLE, TensorProto.BFLOAT16)  # Conv, among others, lacks these


def without_declared_shapes(model: ModelProto) -> ModelProto:
    """A copy without the shapes and output types that a change of batch would make untrue."""
    copy = ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = min(copy.ir_version, _NEWEST_IR)
    del copy.graph.value_info[:]
    for output in copy.graph.output:
        output.ClearField("type")
    domains = {"", "ai.onnx", *(node.domain for node in with_inner_nodes(copy.graph.node))}
    keep_only(copy.opset_import, [each.domain in domains for each in copy.opset_import])
    return copy


def require_loadable(model: ModelProto) -> None:
    """As far as that shows without the library, so that nobody installs it in vain."""
    for node in with_inner_nodes(model.graph.node):
        is_standard = node.domain in STANDARD_DOMAINS and onnx.defs.has(
            node.op_type, "" if node.domain == "ai.onnx" else node.domain
        )
        if not is_standard and node.domain != "com.microsoft":
            raise Refusal(f"{title(node)} is not part of ONNX; write the model without it")
    try:
        shape_inference.infer_shapes(without_weights(model), check_type=True, strict_mode=True)
    except Exception as error:  # its own, and several of Python's
        raise Refusal(f"it is not valid ONNX ({describe(error)}); export it again") from None


def load(model: ModelProto) -> tuple[Session, list[str], str]:
    """The model changes if it takes another opset, or float32, to load.

    Returns a session, notes, and in the latter case why it did not load as it was.
    """
    takes_bfloat16 = any(
        value.type.tensor_type.elem_type == TensorProto.BFLOAT16 for value in model.graph.input
    )
    notes = _to_float32(model) if takes_bfloat16 else []  # NumPy cannot pass it one
    reason = "it takes bfloat16" if takes_bfloat16 else ""
    for node in with_inner_nodes(model.graph.node):
        if node.op_type == "StringNormalizer" and "locale" not in attributes_of(node):
            # Its default is en_US, which few containers have. This one changes case alike.
            node.attribute.append(helper.make_attribute("locale", "C.UTF-8"))
    try:
        return TrialSession(model), notes, reason
    except Failure as error:
        failure = error
    with suppress(Exception):  # the converter has errors of many kinds, and the first matters most
        if (opset := opset_of(model)) not in _OPSETS:
            _convert_opset(model, _OPSETS[0 if opset < _OPSETS[0] else -1])
            with suppress(Failure):
                return TrialSession(model), notes, reason
        if notes := _to_float32(model):
            return TrialSession(model), notes, str(failure)
    raise Refusal(f"ONNX Runtime cannot load it ({failure}); export it again")


def _convert_opset(model: ModelProto, opset: int) -> None:
    from onnx.version_converter import convert_version

    model.CopyFrom(without_declared_shapes(convert_version(model, opset)))


def _to_float32(model: ModelProto) -> list[str]:
    found = set()
    for tensor in stored_tensors(model.graph):
        if tensor.data_type in _POORLY_SUPPORTED:
            found.add(FLOAT_TYPES[tensor.data_type])
            with np.errstate(over="ignore"):
                values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for value in model.graph.input:
        if value.type.tensor_type.elem_type in _POORLY_SUPPORTED:
            found.add(FLOAT_TYPES[value.type.tensor_type.elem_type])
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (a for node in with_inner_nodes(model.graph.node) for a in node.attribute):
        if attribute.name == "to" and attribute.i in _POORLY_SUPPORTED:
            found.add(FLOAT_TYPES[attribute.i])
            attribute.i = TensorProto.FLOAT
    return precision_notes(found)
