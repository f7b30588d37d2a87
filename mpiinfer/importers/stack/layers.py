"""Sorts named arrays into dense and BatchNorm layers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mpiinfer.errors import Refusal
from mpiinfer.importers.limits import require_within
from mpiinfer.model.activations import Array
from mpiinfer.model.network import MAX_LAYERS

Layout = Literal["out-in", "in-out"]

_ROLE = re.compile(
    r"(?<![a-z])(?:(?P<counter>num_batches_tracked)"
    r"|(?P<mean>(?:running|moving)_mean)|(?P<variance>(?:running|moving)_var(?:iance)?)"
    r"|(?P<weight>weights?|kernels?|coefs?|gamma|w)|(?P<bias>bias(?:es)?|intercepts?|beta|b)"
    r")(?![a-z])",
    re.IGNORECASE,
)
_OTHER_KINDS = {
    "an LSTM, GRU or RNN": re.compile("weight_(ih|hh)|recurrent_kernel"),
    "an Attention layer": re.compile("in_proj_weight|attention", re.IGNORECASE),
    "an Embedding": re.compile(r"embeddings?(\.weight|:0)?$", re.IGNORECASE),
}
EXPORT_A_GRAPH = "export the model to ONNX, which keeps its graph"


@dataclass(frozen=True, eq=False)
class Linear:
    name: str
    key: str  # the weight's, in the file
    weight: Array
    bias: Array | None

    def as_out_in(self, layout: Layout) -> Array:
        return self.weight if layout == "out-in" else self.weight.T


@dataclass(frozen=True, eq=False)
class BatchNorm:
    name: str
    key: str
    mean: Array
    variance: Array
    gain: Array
    bias: Array
    is_from_keras: bool

    @property
    def epsilon(self) -> float:
        """The framework's default: the file does not hold it."""
        return 1e-3 if self.is_from_keras else 1e-5


Layer = Linear | BatchNorm


def listed(names: Iterable[str], most: int = 6) -> str:
    names = [name[:60] for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def find_layers(arrays: dict[str, Array]) -> list[Layer]:
    _require_dense(arrays)
    is_unnamed = all(re.fullmatch(r"arr_\d+", key) for key in arrays)
    groups, leftovers = _group_by_place(arrays) if is_unnamed else _group_by_name(arrays)
    layers = []
    for name, keys in groups.items():
        keys.pop("counter", None)
        if layer := _layer(name, keys, arrays):
            layers.append(layer)
        else:
            leftovers += keys.values()
    if leftovers:
        raise Refusal(
            f"{listed(leftovers)}: left over, as part of no dense or BatchNorm layer; "
            f"{EXPORT_A_GRAPH}, or drop them if the model does not use them"
        )
    count = sum(isinstance(layer, Linear) for layer in layers)
    if not count:
        raise Refusal("it holds no dense layer; save the model's weights and biases")
    require_within(count, MAX_LAYERS, "dense layers")
    return layers


def _require_dense(arrays: dict[str, Array]) -> None:
    for key, array in arrays.items():
        kinds = [kind for kind, pattern in _OTHER_KINDS.items() if pattern.search(key)]
        if array.ndim > 2 and _ROLE.search(key):
            kinds.append("a convolution (Conv)")
        if kinds:
            raise Refusal(
                f"{key[:60]} belongs to {kinds[0]}, which is not supported; mpiinfer runs dense "
                "networks, so run this one in its own framework"
            )


def _group_by_name(arrays: dict[str, Array]) -> tuple[dict[str, dict[str, str]], list[str]]:
    """For each layer the key that has each role; and the keys that have none."""
    groups: dict[str, dict[str, str]] = {}
    leftovers = []
    for key in arrays:
        bare = key.removesuffix(":0")
        roles = list(_ROLE.finditer(bare))
        if not roles:
            leftovers.append(key)
            continue
        role = roles[-1]
        name = (bare[: role.start()].rstrip("._/") + bare[role.end() :]).strip("._/")
        if groups.setdefault(name, {}).setdefault(str(role.lastgroup), key) != key:
            leftovers.append(key)
    return groups, leftovers


def _group_by_place(arrays: dict[str, Array]) -> tuple[dict[str, dict[str, str]], list[str]]:
    """From np.savez(*arrays): each weight before its bias, or all weights before all biases."""
    keys = sorted(arrays, key=lambda key: int(key[4:]))
    weights = [key for key in keys if arrays[key].ndim == 2]
    groups = {key: {"weight": key} for key in weights}
    is_in_halves = keys[: len(weights)] == weights and len(keys) == 2 * len(weights)
    leftovers = []
    for index, key in enumerate(keys):
        if key not in groups:
            before = index - (len(weights) if is_in_halves else 1)
            if before >= 0 and keys[before] in groups:
                groups[keys[before]]["bias"] = key
            else:
                leftovers.append(key)
    return groups, leftovers


def _layer(name: str, keys: dict[str, str], arrays: dict[str, Array]) -> Layer | None:
    values = {role: _floats(key, arrays[key]) for role, key in keys.items()}
    if "mean" in values and "variance" in values:
        mean = values["mean"]
        if mean.ndim != 1 or any(array.shape != mean.shape for array in values.values()):
            return None
        gain, bias = values.get("weight", np.ones_like(mean)), values.get("bias", 0 * mean)
        is_from_keras = "moving" in keys["mean"].lower()
        return BatchNorm(name, keys["mean"], mean, values["variance"], gain, bias, is_from_keras)
    if "weight" not in values or values["weight"].ndim != 2 or set(values) - {"weight", "bias"}:
        return None
    offsets = values.get("bias")
    if offsets is not None and offsets.squeeze().ndim > 1:
        return None
    key = keys["weight"]
    return Linear(name or key, key, values["weight"], None if offsets is None else offsets.ravel())


def _floats(key: str, array: Array) -> Array:
    if "float" not in array.dtype.name or "float8" in array.dtype.name or not array.size:
        raise Refusal(
            f"{key[:60]} holds {array.size:,} values of type {array.dtype.name}; "
            "save weights as float32, float64, float16 or bfloat16"
        )
    array = array.astype(np.float64)
    if not np.isfinite(array).all():
        raise Refusal(f"{key[:60]} holds NaN or infinity; save a model with finite weights")
    return array
