"""Run the user's file, and tell them in their own terms when it raises."""

import hashlib
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from mpiinfer.devices.discovery import Gpu, claim
from mpiinfer.errors import BAD_INPUT, LINE_BREAK, InputError, ModelError
from mpiinfer.model.python import PythonModel
from mpiinfer.support.formatting import printable, shortened, some_of

_MAX_LINES, _MAX_LINE_LENGTH = 80, 1000
_OUR_FOLDER = str(Path(__file__).parent)


def start(model: PythonModel, gpu: Gpu | None) -> Callable[[dict[str, Any]], Any]:
    """Call it on the thread that will call its result: a GPU is current for one thread."""
    if gpu:
        claim(gpu)
    try:
        found = _defined(model, _run_file(model))
        if gpu and (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            torch.cuda.set_device(gpu.index)
        options = {"device": f"cuda:{gpu.index}" if gpu else "cpu"} if _takes_device(found) else {}
        call = found(**options) if inspect.isclass(found) else partial(found, **options)
    except _Unusable as error:
        raise InputError(f"{model}: {error}") from None
    except BaseException as error:  # sys.exit too
        raise failure(error, f"{model} raised this as it started; correct it", BAD_INPUT) from None
    if not callable(call):
        raise InputError(f"{model}: the class cannot be called; give it __call__(self, batch)")
    return call


def failure(error: BaseException, text: str, status: int) -> ModelError:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER):
        trace = trace.tb_next
    lines = "".join(traceback.format_exception(type(error), error, trace)).splitlines()
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES // 2 : -_MAX_LINES // 2] = ["  ..."]
    shown = (printable(shortened(line, _MAX_LINE_LENGTH)) for line in lines)
    return ModelError(LINE_BREAK.join([*shown, text]), status)


def imported_neighbours(model: PythonModel) -> dict[Path, bytes]:
    """The modules beside its file that it has loaded, or names in any import. Each has a digest."""
    folder, found = model.path.resolve().parent, {}
    finder = ModuleFinder([str(folder)], excludes=["mpiinfer"])
    with suppress(SyntaxError, ImportError, AttributeError):  # the last for a namespace package
        finder.run_script(str(model.path))
    for name, module in sorted((sys.modules.copy() | finder.modules).items()):
        top, file = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        path = Path(file if isinstance(file, str) else "")
        is_beside = path == folder / f"{top}.py" or path.is_relative_to(folder / top)
        if is_beside and top != "mpiinfer" and path.is_file():
            found[path] = hashlib.sha256(path.read_bytes()).digest()
    return found


class _Unusable(Exception):
    pass


def _run_file(model: PythonModel) -> ModuleType:
    """As an import would, but from the very bytes that the ranks compared."""
    path = model.path.resolve()
    is_free = path.stem not in (*sys.modules, *sys.stdlib_module_names)
    module = ModuleType(path.stem if is_free else f"_mpiinfer_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.insert(0, str(path.parent))
    exec(compile(model.source, path, "exec", dont_inherit=True), vars(module))
    return module


def _defined(model: PythonModel, module: ModuleType) -> Any:
    if callable(found := getattr(module, model.name, None)):
        return found
    values = vars(module).items()
    own = [n for n, v in values if callable(v) and getattr(v, "__module__", "") == module.__name__]
    remedy = f"choose among {some_of(own, 8)}" if own else "define one at its top level"
    raise _Unusable(f"the file has no such function or class; {remedy}")


def _takes_device(function: Any) -> bool:
    try:
        return "device" in inspect.signature(function).parameters
    except ValueError:  # compiled code may show no signature
        return False
