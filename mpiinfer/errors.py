"""Failures whose text is written for the user."""

from collections.abc import Callable
from pathlib import Path

FAILED, BAD_INPUT = 1, 2  # exit statuses
Say = Callable[[str], None]  # tells the user something, on standard error


class InputError(ValueError):
    """Bad usage or bad input. The message names the place and the remedy."""


class DeviceError(RuntimeError):
    """A device is missing, failed, or gave wrong answers."""


class ReadError(Exception):
    """Sound inputs could not be read just now."""


class OutputError(Exception):
    """Finished work could not be written."""


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot read it ({error.strerror}); check the path")


def describe(error: BaseException) -> str:
    """One line for any exception, also for those that were not written for the user."""
    if isinstance(error, InputError | DeviceError | ReadError | OutputError):
        return str(error)
    text = " ".join(str(error).split())[:400]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
