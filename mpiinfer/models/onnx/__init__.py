"""ONNX files: a network for the fused kernels where it is dense, and else a graph."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from mpiinfer.graph import Graph, Model, RowShape
from mpiinfer.models.limits import OR_USE_THE_RUNTIME, FinalRefusal, FreeWidth, NoRuntime, Refusal
from mpiinfer.models.onnx.file import read_file
from mpiinfer.models.onnx.fused import to_network
from mpiinfer.models.onnx.inputs import describe_input, fit_inputs, graph_inputs
from mpiinfer.models.onnx.values import MixesRows


def read_onnx_model(
    path: Path, runtime: str, outputs: Sequence[str] | None, rows: RowShape | None
) -> Model:
    """Raises `FreeWidth` if it needs to know the shape of the `rows`."""
    model, other_files = read_file(path, outputs)
    inputs = graph_inputs(model.graph)
    if not all(each.size for each in inputs):
        if rows is None:
            raise FreeWidth(
                ", ".join(map(describe_input, inputs)), {each.name: each.size for each in inputs}
            )
        fit_inputs(model.graph, rows)
    return replace(_convert(model, runtime, outputs is not None), other_files=other_files)


def _convert(model: ModelProto, runtime: str, are_outputs_picked: bool) -> Model:
    def to_graph(reason: str) -> Graph:
        from mpiinfer.models.runtime import to_graph

        return to_graph(model, reason, are_outputs_picked)

    if runtime == "onnxruntime":
        return to_graph("it was asked for")
    try:
        return to_network(model, are_outputs_picked)
    except FinalRefusal:
        raise
    except Refusal as error:
        refusal = error
    reason = str(refusal).rsplit("; ", 1)[0]
    reason = reason if "fused" in reason else f"it cannot be fused ({reason})"
    if runtime == "fused":  # advise ONNX Runtime only if it would take the model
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
