"""ONNX files: a network for the fused kernels where it is dense, and else a graph."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from mpiinfer.config import FOR_EXPORT
from mpiinfer.graph import Graph, Model, RowShape
from mpiinfer.models.limits import OR_USE_THE_RUNTIME, FinalRefusal, FreeWidth, NoRuntime, Refusal
from mpiinfer.models.onnx.expansion import require_bounded
from mpiinfer.models.onnx.file import read_file
from mpiinfer.models.onnx.fused import to_network
from mpiinfer.models.onnx.inputs import GraphInput, describe_input, fit_inputs, graph_inputs
from mpiinfer.models.onnx.values import MixesRows


def read_onnx_model(
    path: Path, runtime: str, outputs: Sequence[str] | None, rows: RowShape | None
) -> Model:
    """Raises `FreeWidth` if it needs to know the shape of the `rows`."""
    model, other_files = read_file(path, outputs)
    inputs = graph_inputs(model.graph)
    names = _feature_names(model, inputs)
    if not all(each.size for each in inputs):
        rows = RowShape((len(names),)) if names else rows
        if rows is None:
            raise FreeWidth(
                ", ".join(map(describe_input, inputs)), {each.name: each.size for each in inputs}
            )
        fit_inputs(model.graph, rows)
        require_bounded(model)
    axes = _output_axes(model)
    converted = _convert(model, runtime, outputs is not None)
    return replace(converted, other_files=other_files, feature_names=names, output_axes=axes)


def _output_axes(model: ModelProto) -> dict[str, str]:
    """For each output that gives a row several values on one axis, any name of that axis."""
    found = {}
    for output in model.graph.output:
        axes = [dim for dim in output.type.tensor_type.shape.dim[1:] if dim.dim_value != 1]
        if len(axes) == 1 and axes[0].dim_param:
            found[output.name] = axes[0].dim_param
    return found


def _feature_names(model: ModelProto, inputs: list[GraphInput]) -> tuple[str, ...]:
    texts = [entry.value for entry in model.metadata_props if entry.key == "feature_names"]
    if not texts:
        return ()
    names = None
    with suppress(ValueError, RecursionError):
        names = json.loads(texts[-1])
    if not (isinstance(names, list) and names and all(isinstance(n, str | int) for n in names)):
        problem = "is no JSON list of names"
    elif len(inputs) > 1:
        problem = "is for a model with one input, and this has several"
    elif inputs[0].size not in (0, len(names)):
        problem = f"has {len(names):,} names, but its input has {inputs[0].size:,} values"
    elif len(set(map(str, names))) < len(names):
        problem = "has a name twice"
    else:
        return tuple(map(str, names))
    raise Refusal(f"its feature_names {problem}; store json.dumps(list(table.columns)) there")


def _convert(model: ModelProto, runtime: str, are_outputs_picked: bool) -> Model:
    def to_graph(reason: str) -> Graph:
        from mpiinfer.models.runtime import to_graph

        return to_graph(model, reason, are_outputs_picked)

    if runtime == "onnxruntime":
        return to_graph("it was asked for")
    try:
        return to_network(model, are_outputs_picked, is_for_export=runtime == FOR_EXPORT)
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
