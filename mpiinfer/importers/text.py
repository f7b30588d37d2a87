"""The text format: `name.weight:` and `name.bias:` lines, each followed by its values."""

import itertools
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mpiinfer.config import ModelFile
from mpiinfer.errors import InputError, Refusal
from mpiinfer.importers.labels import default_labels
from mpiinfer.model.network import MAX_LAYERS, MAX_WIDTH, Floats, Network, classifier
from mpiinfer.support.textfiles import PADDING, is_title, parse_values, read_lines, split_values

MAX_FILE_MIB = 256

_HEADER = re.compile(r"([^,;:]{1,200})\.(weight|bias)\s*(?::(.*))?", re.IGNORECASE)
_CUT_SHORT = "the file may be cut short: export it again"


@dataclass
class _Section:
    title: str
    place: str
    pieces: list[Floats] = field(default_factory=list)

    def values(self) -> Floats:
        if not any(piece.size for piece in self.pieces):
            raise InputError(f"{self.place}: {self.title} has no values; {_CUT_SHORT}")
        return np.concatenate(self.pieces)


_Layers = dict[str, dict[str, _Section]]  # by layer name, then by "weight" or "bias"


def read_text_model(file: ModelFile) -> Network:
    path = file.path
    if file.activation is not None and file.activation.lower() != "relu":
        raise Refusal(f"text weights use relu, not {file.activation!r}; leave activation out")
    sections = _read_sections(path)
    layers: list[tuple[Floats, Floats]] = []
    for name in _running_order(sections):
        inputs = layers[-1][1].size if layers else None
        layers.append(_shape_layer(name, sections[name], inputs))
    if layers[-1][1].size == 1:
        raise InputError(
            f"{path}: its last layer has one output, and text weights end in a softmax, which "
            "would make that 1 for every row; save the model as .npz, safetensors or ONNX"
        )
    return classifier(layers, default_labels(layers[-1][1].size))


def _read_sections(path: Path) -> _Layers:
    layers: _Layers = {}
    section = None
    for number, line in read_lines(path, MAX_FILE_MIB):
        place = f"{path}, line {number}"
        if line.startswith("#"):
            continue
        if header := _HEADER.fullmatch(line.strip(PADDING)):
            section = _open_section(layers, header[1].lower(), header[2].lower(), place)
            line = header[3] or ""
        if section is None:
            if is_title(line):
                continue
            raise InputError(
                f"{place}: values come before any 'name.weight:' line; "
                "add that line, or check that MODEL comes before INPUTS"
            )
        values = parse_values(path, number, line)
        if not (finite := np.isfinite(values)).all():
            index = int(finite.argmin())
            raise InputError(
                f"{place}, value {index + 1}: {split_values(line)[index].strip()[:40]} in "
                f"{section.title} is not a finite float32; export a model with finite weights"
            )
        section.pieces.append(values)
    if not layers:
        raise InputError(
            f"{path}: holds no 'name.weight:' line; a model has 'name.weight:' and "
            "'name.bias:' lines, each followed by comma-separated values"
        )
    return layers


def _open_section(layers: _Layers, name: str, kind: str, place: str) -> _Section:
    layer = layers.setdefault(name, {})
    if kind in layer:
        raise InputError(f"{place}: {name}.{kind} appears twice; give each layer its own name")
    if len(layers) > MAX_LAYERS:
        raise InputError(f"{place}: past the limit of {MAX_LAYERS} layers; use a shallower model")
    layer[kind] = _Section(f"{name}.{kind}", place)
    return layer[kind]


def _running_order(layers: _Layers) -> list[str]:
    """File order, which the numbers in the names must not contradict.

    The exception is plainly sorted keys of one family, which put fc10 before fc2.
    """

    def family(name: str) -> str:
        return re.sub(r"[0-9]+", "#", name)

    def numbers(name: str) -> list[int]:
        return [int(digits) for digits in re.findall(r"[0-9]+", name)]

    names = list(layers)
    if names == sorted(names) and len(set(map(family, names))) == 1:
        return sorted(names, key=numbers)
    for earlier, later in itertools.combinations(names, 2):
        if family(earlier) == family(later) and numbers(earlier) > numbers(later):
            raise InputError(
                f"{next(iter(layers[later].values())).place}: {later} stands after {earlier}, so "
                "the order is unclear; list the layers in running order, and number them upward"
            )
    return names


def _shape_layer(
    name: str, sections: dict[str, _Section], inputs: int | None
) -> tuple[Floats, Floats]:
    """`inputs` is the width of the layer before; the first layer's follows from its counts."""
    for kind, other in (("weight", "bias"), ("bias", "weight")):
        if kind not in sections:
            raise InputError(
                f"{sections[other].place}: {name}.{other} has no {name}.{kind}; {_CUT_SHORT}"
            )
    weight, bias = sections["weight"].values(), sections["bias"].values()
    place = sections["weight"].place
    counts = f"{name}.weight has {weight.size} values and {name}.bias has {bias.size}"
    if weight.size % bias.size:
        raise InputError(f"{place}: {counts}, which does not give whole rows; {_CUT_SHORT}")
    width = weight.size // bias.size
    if inputs is not None and width != inputs:
        raise InputError(
            f"{place}: {counts}, so the layer takes {width} inputs, but the one before it "
            f"gives {inputs}; the layers are out of order, or {_CUT_SHORT}"
        )
    if (widest := max(width, bias.size)) > MAX_WIDTH:
        raise InputError(
            f"{place}: {name} is {widest:,} wide, past the limit of {MAX_WIDTH:,}; "
            "use a narrower model"
        )
    return weight.reshape(bias.size, width), bias
