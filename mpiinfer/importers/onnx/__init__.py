"""ONNX files: read and checked, and turned into a network where they are dense."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from mpiinfer.errors import Refusal
from mpiinfer.importers.onnx.expansion import require_bounded
from mpiinfer.importers.onnx.file import read_file
from mpiinfer.importers.onnx.inputs import GraphInput, fit_inputs, graph_inputs
from mpiinfer.model.base import RowShape


class OnnxFile(NamedTuple):
    model: ModelProto
    other_files: tuple[Path, ...]
    feature_names: tuple[str, ...]
    output_axes: dict[str, str]

    @property
    def inputs(self) -> list[GraphInput]:
        return graph_inputs(self.model.graph)

    def fitted(self, rows: RowShape) -> "OnnxFile":
        """A copy whose free axes have the sizes of these rows."""
        (model := ModelProto()).CopyFrom(self.model)
        fit_inputs(model.graph, rows)
        require_bounded(model)
        return self._replace(model=model)


def read_onnx(path: Path, outputs: Sequence[str] | None) -> OnnxFile:
    model, other_files = read_file(path, outputs)
    inputs = graph_inputs(model.graph)
    names = _feature_names(model, inputs)
    file = OnnxFile(model, other_files, names, _output_axes(model))
    return file.fitted(RowShape((len(names),))) if names and not inputs[0].size else file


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
