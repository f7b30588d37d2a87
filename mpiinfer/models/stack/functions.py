"""The activations that a user may name for a file that holds no graph."""

import math
import re
from dataclasses import dataclass
from functools import partial

from mpiinfer.activations import Array
from mpiinfer.models.builder import Builder
from mpiinfer.steps import Softmax

NAMES = (
    *("relu", "leaky_relu", "elu", "tanh", "sigmoid", "gelu", "gelu_tanh", "silu", "softplus"),
    *("sin", "exp", "softmax", "log_softmax", "identity"),
)
_BY_SPELLING = {name.replace("_", ""): name for name in NAMES} | {
    "logistic": "sigmoid",
    "swish": "silu",
    "sine": "sin",
    "linear": "identity",
    "none": "identity",
}
_DEFAULT_PARAMETERS = {"leaky_relu": 0.01, "elu": 1.0}  # PyTorch's


@dataclass(frozen=True)
class Function:
    name: str
    parameter: float | None

    def __str__(self) -> str:
        return self.name if self.parameter is None else f"{self.name}:{self.parameter:g}"

    def apply(self, builder: Builder, cells: Array) -> Array:
        if "softmax" in self.name:
            is_log = self.name == "log_softmax"
            return builder.along_last_axis(cells, partial(Softmax, is_log=is_log))
        if self.name == "identity":
            return cells
        return builder.activate(cells, self.name, self.parameter or 0.0)


def parse_function(text: str) -> Function | None:
    """Such as `ReLU`, or `leaky_relu:0.2`."""
    spelling, has_parameter, number = text.partition(":")
    name = _BY_SPELLING.get(re.sub(r"[-_\s]", "", spelling.lower()))
    if name is None or (has_parameter and name not in _DEFAULT_PARAMETERS):
        return None
    try:
        parameter = float(number) if has_parameter else _DEFAULT_PARAMETERS.get(name)
    except ValueError:
        return None
    return Function(name, parameter) if math.isfinite(parameter or 0) else None
