"""The machine behind the stand-ins for CuPy and NVML, and the CPU shim that runs its kernels.

Its settings are JSON in STANDIN_MACHINE, so that ranks under mpirun get them too.
"""

import hashlib
import json
import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

DEFAULT_CARD = {
    "name": "Stand-in GPU",
    "multiprocessors": 1,  # a small grid gives each block several tiles
    "shared_per_block": 232_448,
    "memory": 2**30,
    "fault": None,  # "claim", "compile" or "answers"
}
_SHIM = Path(__file__).resolve().parents[1] / "shim.h"
_FLAGS = [
    *("-std=c++17", "-O1", "-w", "-fno-strict-aliasing", "-ffp-contract=off"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    # Fibers confuse the guards on the stack, and inline checks triple the compile time.
    *("--param=asan-stack=0", "--param=asan-instrumentation-with-call-threshold=0"),
]

thread = threading.local()  # CUDA's current device and stream are a thread's own
journal = []  # of launches and waits, each with its stream


def note(event):
    journal.append((event, getattr(thread, "stream", 0)))


def settings():
    defaults = {"cards": [{}], "order": "shuffled"}
    return defaults | json.loads(os.environ.get("STANDIN_MACHINE", "{}"))


def cards():
    return [
        DEFAULT_CARD | {"pci_id": f"0000:{index:02X}:00.0"} | card
        for index, card in enumerate(settings()["cards"])
    ]


def current_device():
    index = getattr(thread, "device", None)
    assert index is not None, "no device was chosen, so this would open a context on card 0"
    return index


def current_card():
    return cards()[current_device()]


def build(source):
    """An executable that launches any kernel of `source`."""
    names = re.findall(r"__global__ void (?:__launch_bounds__\(.*\)\s+)?(\w+)\(", source)
    choices = "".join(
        f'if (!std::strcmp(words[1], "{name}")) return shim::launch({name}, count - 2, words + 2);'
        for name in names
    )
    text = (
        f"{_SHIM.read_text()}\n{source}\nint main(int count, char** words) {{{choices} return 9;}}"
    )
    executable = Path(os.environ["STANDIN_BUILDS"]) / hashlib.sha256(text.encode()).hexdigest()
    if not executable.exists():
        partial = executable.with_suffix(f".{os.getpid()}")
        _run([os.environ.get("CXX", "c++"), *_FLAGS, "-x", "c++", "-", "-o", partial], text)
        partial.replace(executable)
    return executable


def launch(executable, name, grid, threads, shared_bytes, arguments):
    """`arguments` are NumPy scalars and arrays. The arrays are updated in place."""
    note("launch")
    with tempfile.TemporaryDirectory() as folder:
        words, files = [], []
        for index, argument in enumerate(arguments):
            if isinstance(argument, np.ndarray):
                path = Path(folder) / str(index)
                argument.tofile(path)
                files.append((argument, path))
                words += [f" {argument.dtype}[] ", path]
            else:
                words += [f" {argument.dtype} ", argument]
        _run([executable, name, *grid, threads, shared_bytes, settings()["order"], *words])
        for array, path in files:
            array[...] = np.fromfile(path, array.dtype).reshape(array.shape)


def _run(command, stdin=""):
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    done = subprocess.run(
        list(map(str, command)), input=stdin, capture_output=True, text=True, env=environment
    )
    if done.returncode:
        raise RuntimeError(re.sub(r".*swapcontext.*\n", "", done.stderr))
