"""Failures whose text is written for the user."""

from pathlib import Path

FAILED, BAD_INPUT = 1, 2  # exit statuses
LINE_BREAK = "\0"  # in a message, where a line end of the user's own would be escaped


class InputError(ValueError):
    """Bad usage or bad input. The message names the place and the remedy."""


class Refusal(Exception):
    """Why a model cannot be run, and a remedy. It is raised where the file's name is not known."""


class MissingRuntime(InputError):
    """The model needs ONNX Runtime, which is not installed."""


class DeviceError(RuntimeError):
    """A device is missing, failed, or gave wrong answers."""


class Mismatch(DeviceError):
    """A device gave two answers for one row, so none of its rank's results can be trusted."""

    ranges: list[tuple[int, int]]  # that rank's rows


class ModelError(Exception):
    """The user's own code raised. The text starts with its traceback."""

    def __init__(self, text: str, status: int) -> None:
        super().__init__(text)
        self.status = status


class ReadError(Exception):
    """Sound inputs could not be read just now."""


class OutputError(Exception):
    """Finished work could not be written."""


class JobStopped(Exception):
    """Another rank failed. Only the root is told the message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot read it ({error.strerror}); check the path")


def exit_status(error: BaseException) -> int:
    if isinstance(error, JobStopped | ModelError):
        return error.status
    return BAD_INPUT if isinstance(error, InputError) else FAILED


def describe(error: BaseException) -> str:
    """One line for any exception, also for those that were not written for the user."""
    if isinstance(
        error, InputError | DeviceError | ModelError | ReadError | OutputError | JobStopped
    ):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    text = " ".join(str(error).split())[:400]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
