"""Model files in, models out: the table of their formats. Each is imported only when needed."""

import os
import pkgutil
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mpiinfer.config import EXPORTED_SUFFIX, RUNTIMES, ModelFile, python_source
from mpiinfer.errors import InputError, Refusal
from mpiinfer.importers.limits import naming
from mpiinfer.model.base import Model


class ModelFormat(NamedTuple):
    importer: str  # a function from `ModelFile` to `Model`, as "module:function"
    options: tuple[str, ...] = ()  # the fields of `ModelFile` that it takes


_STACK = ModelFormat("mpiinfer.importers.stack:read_stack", ("activation", "layers", "layout"))
_TEXT = ModelFormat("mpiinfer.importers.text:read_text_model", ("activation",))  # any other suffix
_XGBOOST = ModelFormat("mpiinfer.importers.trees.xgboost:read_xgboost")
_LIGHTGBM = ModelFormat("mpiinfer.importers.trees.lightgbm:read_lightgbm")
# In place of text weights, for a file that starts so.
_BY_START = {rb"\{|binf": _XGBOOST, rb"tree\r?\nversion=": _LIGHTGBM}
MODEL_FORMATS = {
    ".onnx": ModelFormat(
        "mpiinfer.backends.onnxruntime.fallback:read_onnx_model", ("runtime", "outputs")
    ),
    ".safetensors": _STACK,
    ".npz": _STACK,
    ".json": _XGBOOST,
    ".ubj": _XGBOOST,
    ".py": ModelFormat("mpiinfer.importers.python:read_python_model"),
    EXPORTED_SUFFIX: ModelFormat("mpiinfer.importers.exported:read_exported"),
}

_FROM_TORCH = 'torch.onnx.export(model.eval(), (example_rows,), "model.onnx")'
_FROM_SKLEARN = 'onnx.save(skl2onnx.to_onnx(model, example_rows.astype("float32")), "model.onnx")'
_FROM_KERAS = 'model.export("model.onnx", format="onnx")'
_PICKLE = "a pickle can run code, so it is never opened; load it yourself, and export it with"
_OR_WRAP = "; or call it from a Python model, FILE.py:NAME"
_NEVER_OPENED = {
    ".pt2": f'{_PICKLE} torch.onnx.export(torch.export.load(path), f="model.onnx"){_OR_WRAP}',
    **dict.fromkeys((".pt", ".pth", ".ckpt"), f"{_PICKLE} {_FROM_TORCH}{_OR_WRAP}"),
    **dict.fromkeys(
        (".pkl", ".pickle", ".joblib"),
        f"{_PICKLE} {_FROM_SKLEARN}, or from PyTorch {_FROM_TORCH}, "
        f"or save boosted trees with save_model{_OR_WRAP}",
    ),
    **dict.fromkeys(
        (".keras", ".h5", ".hdf5"),
        f"Keras's own files cannot be read; load it, and export it with {_FROM_KERAS}",
    ),
}
_INPUTS = (".npy", ".parquet", ".jsonl", ".ndjson")


def is_text_model(path: Path) -> bool:
    return path.suffix.lower() not in (*MODEL_FORMATS, *_NEVER_OPENED, *_INPUTS, ".data")


def load(
    path: str | os.PathLike[str],
    *,
    activation: str | None = None,
    layers: Sequence[str] | None = None,
    layout: str | None = None,
    runtime: str = "auto",
    outputs: Sequence[str] | None = None,
) -> Model:
    """Read a model file. Raises `InputError` if it is not a valid model.

    The first three options are for safetensors and `.npz` files, which hold no graph: the function
    between layers, the layers' names in running order, and "out-in" or "in-out" for their weights.
    The others are for ONNX: "auto", "fused" or "onnxruntime", and the outputs to compute.
    """
    if runtime not in RUNTIMES:
        raise InputError(f"runtime is {runtime!r}; use 'auto', 'fused' or 'onnxruntime'")
    if isinstance(outputs, str):
        outputs = [name.strip() for name in outputs.split(",")]
    picked = None if outputs is None else tuple(map(str, outputs))
    return read_model(ModelFile(Path(path), activation, layers, layout, runtime, picked))


def read_model(file: ModelFile) -> Model:
    path, suffix = file.path, ".py" if python_source(file.path) else file.path.suffix.lower()
    if os.path.isdir(path) or suffix in _INPUTS:  # noqa: PTH112 (this never raises)
        raise InputError(f"{path}: this looks like inputs; give the weights file first, as MODEL")
    with naming(path):
        if suffix in _NEVER_OPENED:
            raise Refusal(_NEVER_OPENED[suffix])
        if path.name.lower().endswith(".onnx.data"):
            raise Refusal(f"this holds only weights; give {path.stem} as MODEL")
        kind = MODEL_FORMATS.get(suffix) or _format_by_start(path)
        given = {
            name: getattr(file, name) for name in ("activation", "layers", "layout", "outputs")
        }
        given["runtime"] = file.runtime if file.runtime == "onnxruntime" else None
        for name in (name for name, value in given.items() if value is not None):
            if name not in kind.options:
                takers = [key for key, each in MODEL_FORMATS.items() if name in each.options]
                option = f"--runtime {file.runtime}" if name == "runtime" else f"--{name}"
                raise Refusal(f"{option} is for {' and '.join(takers)} files; leave it out")
        model: Model = pkgutil.resolve_name(kind.importer)(file)
        return model


def _format_by_start(path: Path) -> ModelFormat:
    if not path.is_file():  # a pipe can be read only once
        return _TEXT
    with path.open("rb") as file:
        start = file.read(16)
    return next((kind for mark, kind in _BY_START.items() if re.match(mark, start)), _TEXT)
