"""The activations that a user may name for a file that holds no graph."""

import math
import re
from dataclasses import dataclass
from functools import partial

from mpiinfer.importers.builder import Builder
from mpiinfer.model.activations import ACTIVATIONS, Array
from mpiinfer.model.steps import Softmax

_SPELLINGS = {name: each.names for name, each in ACTIVATIONS.items() if each.names} | {
    "softmax": ("softmax",),
    "log_softmax": ("log_softmax",),
    "identity": ("identity", "linear", "none"),
}
NAMES = tuple(_SPELLINGS)
_BY_SPELLING = {word.replace("_", ""): name for name in NAMES for word in _SPELLINGS[name]}


@dataclass(frozen=True)
class Function:
    name: str
    parameter: float | None

    def __str__(self) -> str:
        return self.name if self.parameter is None else f"{self.name}:{self.parameter:.15g}"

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
    default = ACTIVATIONS[name].default if name in ACTIVATIONS else None
    if name is None or (has_parameter and default is None):
        return None
    try:
        parameter = float(number) if has_parameter else default
    except ValueError:
        return None
    return Function(name, parameter) if math.isfinite(parameter or 0) else None
