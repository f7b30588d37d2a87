"""An ONNX file as a model: a network for the fused kernels where it is dense, and else a graph."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from onnx import ModelProto

from mpiinfer.config import FOR_EXPORT, ModelFile
from mpiinfer.errors import Refusal
from mpiinfer.importers.limits import (
    OR_USE_THE_RUNTIME,
    FinalRefusal,
    NoRuntime,
    naming,
    require_small_file,
)
from mpiinfer.importers.onnx import OnnxFile, read_onnx
from mpiinfer.importers.onnx.fused import to_network
from mpiinfer.importers.onnx.inputs import describe_input
from mpiinfer.importers.onnx.values import MixesRows
from mpiinfer.model.any_width import AnyWidth
from mpiinfer.model.base import Model, RowShape


def read_onnx_model(file: ModelFile) -> Model:
    require_small_file(file.path)
    found = read_onnx(file.path, file.outputs)
    sizes = {each.name: each.size for each in found.inputs}
    if all(sizes.values()):
        return _as_model(file, found)
    takes = ", ".join(map(describe_input, found.inputs))
    return AnyWidth(takes, partial(_at_width, file, found), tensor_sizes=sizes)


def _at_width(file: ModelFile, found: OnnxFile, rows: RowShape) -> Model:
    with naming(file.path):
        return _as_model(file, found.fitted(rows))


def _as_model(file: ModelFile, found: OnnxFile) -> Model:
    return replace(
        _convert(found.model, file.runtime or "auto", file.outputs is not None),
        other_files=found.other_files,
        feature_names=found.feature_names,
        output_axes=found.output_axes,
    )


def _convert(model: ModelProto, runtime: str, are_outputs_picked: bool) -> Model:
    def to_graph(reason: str) -> Model:
        from mpiinfer.backends.onnxruntime.convert import to_graph

        return to_graph(model, reason, are_outputs_picked)

    if runtime == "onnxruntime":
        return to_graph("it was asked for")
    try:
        network = to_network(model, are_outputs_picked, is_for_export=runtime == FOR_EXPORT)
        return replace(network, runtime_reason="the model is dense")
    except FinalRefusal:
        raise
    except Refusal as error:
        refusal = error
    reason = str(refusal).rsplit("; ", 1)[0]
    reason = reason if "fused" in reason else f"it cannot be fused ({reason})"
    if runtime in ("fused", FOR_EXPORT):  # advise ONNX Runtime only if it would take the model
        with suppress(Refusal):
            with suppress(NoRuntime):
                to_graph(reason)
            refusal = Refusal(f"{refusal}{OR_USE_THE_RUNTIME}")
        raise refusal
    try:
        return to_graph(reason)
    except FinalRefusal:
        raise
    except Refusal as error:
        if isinstance(refusal, MixesRows):
            raise refusal from None
        error.args = (f"{reason}, and {error}",)
        raise
