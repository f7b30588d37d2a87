"""A model for ONNX Runtime, as plain data."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.model.base import Description, Model
from mpiinfer.model.fields import Field
from mpiinfer.support.formatting import counted, first_few

_MAX_OPERATORS = 60


class Output(NamedTuple):
    name: str
    axis: int  # along which the rows lie
    width: int


@dataclass(frozen=True, eq=False)
class Graph(Model):
    """Within, it keeps its own types, whatever its `precision`."""

    runtime, keeps_types = "onnxruntime", True

    inputs: int
    outputs: int
    labels: tuple[str, ...]
    source: bytes = field(repr=False)  # the ONNX model that a session gets
    scores: tuple[Output, ...] = field(repr=False)
    class_index: Output | None = field(repr=False)  # if the graph itself picks a class
    is_classifier: bool = field(repr=False)
    scores_rank_classes: bool = field(repr=False)
    fixed_batch: int = field(repr=False)  # the only batch size that it may get, or 0
    row_bytes: int = field(repr=False)  # of its largest tensor, which sets the batch size
    tolerance: float = field(repr=False)  # for rounding, as a share of an output's largest value
    keeps_ties: bool = field(repr=False)  # whether no factor may be folded into a product
    trial_rows: tuple[NDArray[Any], ...] = field(repr=False)  # made-up ones, by field
    operators: Mapping[str, int] = field(repr=False)
    parameters: int = field(repr=False)
    output_names: tuple[str, ...] = field(repr=False)

    def digest(self) -> str:
        return hashlib.sha256(self.source).hexdigest()

    def describe(self) -> Description:
        operators = [f"{count:,} {name}" for name, count in self.operators.items()]
        remarks = [
            ("Size", counted(self.parameters, "parameter")),
            ("Operators", first_few(operators, _MAX_OPERATORS)),
            ("Runtime", f"ONNX Runtime: {self.runtime_reason}"),
        ]
        return Description(
            remarks,
            {
                "Input": [each.name for each in self.fields],
                "Type": [each.type_name for each in self.fields],
                "Values": [each.size for each in self.fields],
                "A missing value": list(map(_describe_missing, self.fields)),
            },
        )

    def held_for(self, precision: str | None, name: str = "the model") -> "Graph":
        is_wide = (precision or self.own_precision) == "fp64"
        if is_wide and self.why_not_fp64:
            raise InputError(
                f"{name}: it is a float64 model, which ONNX Runtime cannot run as one "
                f"({self.why_not_fp64}); to run it in float32, give --precision fp32"
            )
        return replace(self, precision="fp64" if is_wide and self.is_float64 else "fp32")

    def ranks_classes(self) -> bool:
        return self.scores_rank_classes


def _describe_missing(field: Field) -> str:
    if 0 < len(field.placeholders) < field.size:
        return f"goes to the model in {counted(len(field.placeholders), 'column')}"
    return "goes to the model" if field.placeholders else "makes the row invalid"
