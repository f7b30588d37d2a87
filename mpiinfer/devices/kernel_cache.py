"""Keep CuPy working where it cannot write to its cache of compiled kernels."""

import importlib
import os
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

_FOLDER, _IN_MEMORY = "CUPY_CACHE_DIR", "CUPY_CACHE_IN_MEMORY"

problem: str | None = None  # why this process does not use the folder


def import_cupy() -> ModuleType:
    try:
        os.makedirs(_folder(), exist_ok=True)  # noqa: PTH103  (as CuPy does: an empty name fails)
        with tempfile.TemporaryFile(dir=_folder(), buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        _bypass(error)
    else:
        return importlib.import_module("cupy")
    # The import creates the folder even if it is not to be used, so name one that exists.
    given, os.environ[_FOLDER] = os.environ.get(_FOLDER), os.sep
    try:
        return importlib.import_module("cupy")
    finally:
        if given is None:
            del os.environ[_FOLDER]
        else:
            os.environ[_FOLDER] = given


def compiling(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that may compile a kernel. Its entry may be another user's, or not fit."""
    try:
        return function(*arguments)
    except OSError as error:
        _bypass(error)
        return function(*arguments)


def _bypass(error: OSError) -> None:
    global problem
    if os.environ.get(_IN_MEMORY) != "1":
        os.environ[_IN_MEMORY] = "1"  # which CuPy reads each time that it compiles
        problem = (
            f"CuPy cannot use its kernel cache {_folder()} ({error.strerror}), so each run "
            f"compiles again; set {_FOLDER} to a writable folder of your own"
        )


def _folder() -> str:
    default = os.path.expanduser("~/.cupy/kernel_cache")  # noqa: PTH111  (there may be no home)
    return os.environ.get(_FOLDER, default)
