"""A model for ONNX Runtime, as plain data. `Model` is either that or a network."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from mpiinfer.errors import InputError
from mpiinfer.fields import Field
from mpiinfer.network import Network, fingerprint


class Output(NamedTuple):
    name: str
    axis: int  # along which the rows lie
    width: int


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: int
    outputs: int
    labels: tuple[str, ...]
    reason: str  # why the fused kernels do not run it
    source: bytes = field(repr=False)  # the ONNX model that a session gets
    fields: tuple[Field, ...] = field(repr=False)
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
    precision: str = "fp32"  # or "fp64": of its scores. Within, it keeps its own types.
    is_float64: bool = field(default=False, repr=False)  # whether the model itself is
    why_not_fp64: str = field(default="", repr=False)  # if it had to be converted to load
    output_axes: dict[str, str] = field(default_factory=dict, repr=False)  # where one has a name
    feature_names: tuple[str, ...] = field(default=(), repr=False)  # of a lone input's values
    notes: tuple[str, ...] = field(default=(), repr=False)
    other_files: tuple[Path, ...] = field(default=(), repr=False)

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.fields[0].shape if len(self.fields) == 1 else ()

    @property
    def tensor_sizes(self) -> dict[str, int]:
        return {each.name: each.size for each in self.fields}

    @property
    def output_sizes(self) -> dict[str, int]:
        return {each.name: each.width for each in self.scores}


Model = Network | Graph


class RowShape(NamedTuple):
    """What the data says to a model whose width is free."""

    shape: tuple[int, ...]
    lists: Mapping[str, int] = {}  # the length of each named column of lists


def runtime_of(model: Model) -> str:
    return "onnxruntime" if isinstance(model, Graph) else "fused"


def model_fingerprint(model: Model) -> str:
    if isinstance(model, Graph):
        return hashlib.sha256(model.source).hexdigest()
    return fingerprint(model)


def require_classes(model: Model, name: str, remedy: str) -> None:
    if not model.is_classifier and model.outputs == 1:
        raise InputError(
            f"{name} has one output, so every row would get the same label; "
            f"{remedy}, and compare them with your threshold"
        )
