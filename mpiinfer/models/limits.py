"""How large a model may be. network.py holds the limits of width and depth."""

from pathlib import Path

from mpiinfer.errors import InputError

MAX_FILE_MIB = 512
MAX_WEIGHTS = 2**26
MAX_STEPS = 4096  # before fusing
MAX_VALUES = 2**22  # a row's, over all steps; the start-up check keeps them all
EXACT_IN_FLOAT32 = 2**24  # it rounds larger whole numbers
OR_USE_THE_RUNTIME = ", or leave out --runtime fused to use ONNX Runtime"


class Refusal(Exception):
    """A reason and a remedy, raised where the file's name is not known."""


class FinalRefusal(Refusal):
    """No other runtime would do better."""


class NoRuntime(Refusal):
    """The model needs ONNX Runtime, which is not installed."""


class FreeWidth(Exception):
    """The model takes rows of any width, so it needs the data's. Its arguments are `AnyWidth`'s."""


def require_within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Refusal(f"{count:,} {what} is past the limit of {limit:,}; use a smaller model")


def require_small_file(path: Path) -> None:
    if not path.is_file():
        path.stat()
        raise InputError(f"{path}: not an ordinary file; save the model to one")
    if path.stat().st_size > MAX_FILE_MIB * 2**20:
        raise InputError(
            f"{path}: larger than the limit of {MAX_FILE_MIB} MiB; use a smaller model"
        )
