"""How large a model may be. model/network.py holds the limits of width and depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mpiinfer.errors import InputError, MissingRuntime, Refusal, unreadable

MAX_FILE_MIB = 512
MAX_WEIGHTS = 2**26
MAX_STEPS = 4096  # before fusing
MAX_VALUES = 2**22  # a row's, over all steps; the start-up check keeps them all
EXACT_IN_FLOAT32 = 2**24  # it rounds larger whole numbers
OR_USE_THE_RUNTIME = ", or leave out --runtime fused to use ONNX Runtime"


class FinalRefusal(Refusal):
    """No other runtime would do better."""


class NoRuntime(Refusal):
    """The model needs ONNX Runtime, which is not installed."""


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn a refusal, or the system's error, into a message about this file."""
    try:
        yield
    except Refusal as refusal:
        kind = MissingRuntime if isinstance(refusal, NoRuntime) else InputError
        raise kind(f"{path}: {refusal}") from None
    except OSError as error:
        raise unreadable(path, error) from None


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
