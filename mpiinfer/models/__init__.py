"""Model files in, models out."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mpiinfer.config import EXPORTED_SUFFIX, RUNTIMES, ModelFile
from mpiinfer.errors import InputError, MissingRuntime, unreadable
from mpiinfer.graph import Model, RowShape
from mpiinfer.models.limits import FreeWidth, NoRuntime, Refusal, require_small_file
from mpiinfer.models.text import read_text_model
from mpiinfer.network import Network

_FROM_TORCH = 'torch.onnx.export(model.eval(), (example_rows,), "model.onnx")'
_FROM_SKLEARN = 'onnx.save(skl2onnx.to_onnx(model, example_rows.astype("float32")), "model.onnx")'
_FROM_KERAS = 'model.export("model.onnx", format="onnx")'
_PICKLE = "a pickle can run code, so it is never opened; load it yourself, and export it with"
_NEVER_OPENED = {
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".pt2"), f"{_PICKLE} {_FROM_TORCH}"),
    **dict.fromkeys(
        (".pkl", ".pickle", ".joblib"),
        f"{_PICKLE} {_FROM_SKLEARN}, or from PyTorch {_FROM_TORCH}",
    ),
    **dict.fromkeys(
        (".keras", ".h5", ".hdf5"),
        f"Keras's own files cannot be read; load it, and export it with {_FROM_KERAS}",
    ),
}
_BINARY = (
    *(".onnx", ".safetensors", ".npz", ".npy", ".parquet", ".data"),
    EXPORTED_SUFFIX,
    *_NEVER_OPENED,
)


def is_text_model(path: Path) -> bool:
    return path.suffix.lower() not in _BINARY


@dataclass(frozen=True)
class AnyWidth:
    """A model that takes rows of any width. Until it has seen some, its sizes are unknown."""

    file: ModelFile
    takes: str  # its inputs, in words
    tensor_sizes: dict[str, int]  # 0 for one that is free
    inputs = outputs = 0
    labels = output_names = notes = ()

    def fitted(self, rows: RowShape) -> Model:
        model = read_model(self.file, rows)
        assert not isinstance(model, AnyWidth)
        return model


def load(
    path: str | os.PathLike[str],
    *,
    activation: str | None = None,
    layers: Sequence[str] | None = None,
    layout: str | None = None,
    runtime: str = "auto",
    outputs: Sequence[str] | None = None,
) -> Model | AnyWidth:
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
    model = read_model(ModelFile(Path(path), activation, layers, layout, runtime, picked))
    if isinstance(model, AnyWidth):  # it is read again later, perhaps from another folder
        return replace(model, file=replace(model.file, path=model.file.path.absolute()))
    return model


def read_model(file: ModelFile, rows: RowShape | None = None) -> Model | AnyWidth:
    path, activation, layers, layout = file.path, file.activation, file.layers, file.layout
    suffix = path.suffix.lower()
    if os.path.isdir(path) or suffix in (".npy", ".parquet"):  # noqa: PTH112 (this never raises)
        raise InputError(f"{path}: this looks like inputs; give the weights file first, as MODEL")
    try:
        if suffix in _NEVER_OPENED:
            raise Refusal(_NEVER_OPENED[suffix])
        if path.name.lower().endswith(".onnx.data"):
            raise Refusal(f"this holds only weights; give {path.stem} as MODEL")
        if suffix != ".onnx" and (file.runtime == "onnxruntime" or file.outputs is not None):
            option = "--runtime onnxruntime" if file.outputs is None else "--outputs"
            raise Refusal(f"{option} is for .onnx files; leave it out")
        if suffix in (".safetensors", ".npz"):
            return _read_stack(path, activation, layers, layout)
        if layers is not None or layout is not None:
            raise Refusal("--layers and --layout are for safetensors and .npz; leave them out")
        if suffix == ".onnx":
            return _read_onnx(file, rows)
        if suffix == EXPORTED_SUFFIX:
            return _read_exported(file)
        if activation is not None and activation.lower() != "relu":
            raise Refusal(f"text weights use relu, not {activation!r}; leave activation out")
        return read_text_model(path)
    except FreeWidth as free:
        return AnyWidth(file, *free.args)
    except Refusal as refusal:
        kind = MissingRuntime if isinstance(refusal, NoRuntime) else InputError
        raise kind(f"{path}: {refusal}") from None
    except OSError as error:
        raise unreadable(path, error) from None


def _read_onnx(file: ModelFile, rows: RowShape | None) -> Model:
    if file.activation is not None:
        raise Refusal("an ONNX file names its own activations; leave --activation out")
    require_small_file(file.path)
    from mpiinfer.models.onnx import read_onnx_model

    return read_onnx_model(file.path, file.runtime or "auto", file.outputs, rows)


def _read_exported(file: ModelFile) -> Network:
    if file.activation is not None:
        raise Refusal("an exported network has its own activations; leave --activation out")
    require_small_file(file.path)
    from mpiinfer.models.exported import read_exported

    return read_exported(file.path)


def _read_stack(
    path: Path, activation: str | None, layers: Sequence[str] | None, layout: str | None
) -> Network:
    from mpiinfer.models.stack import build_stack
    from mpiinfer.models.stack.files import read_npz, read_safetensors

    if layout not in (None, "out-in", "in-out"):
        raise Refusal(f"--layout is {layout!r}; give out-in or in-out")
    if isinstance(layers, str):
        layers = [name.strip() for name in layers.split(",") if name.strip()]
    require_small_file(path)
    arrays = read_npz(path) if path.suffix.lower() == ".npz" else read_safetensors(path)
    return build_stack(arrays, activation, layers, layout)  # type: ignore[arg-type]
