"""The stand-in card at work: its streams, and the CPU shim that runs its kernels."""

import hashlib
import os
import re
import subprocess
import tempfile
import threading
import weakref
from collections import deque
from pathlib import Path

import numpy as np
from hardware import cards, settings

_SHIM = Path(__file__).resolve().parents[1]
_FLAGS = ["-std=c++17", "-w", "-fno-strict-aliasing", "-ffp-contract=off", "-I", _SHIM]
_KERNEL_FLAGS = [
    *("-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    # Fibers confuse the guards on the stack, and inline checks triple the compile time.
    *("--param=asan-stack=0", "--param=asan-instrumentation-with-call-threshold=0"),
]

thread = threading.local()  # CUDA's current device and stream are a thread's own
journal = []  # of launches, unpinned copies, waits and the like, each with its stream
pinned = weakref.WeakValueDictionary()  # arrays, by address
_card_is_working = threading.RLock()


class Queue:
    """A stream's work. It is done as late as CUDA allows, so that a missing wait shows."""

    def __init__(self):
        self._jobs, self.given = deque(), 0

    def add(self, job):
        with _card_is_working:
            self._jobs.append(job)
            self.given += 1

    def work_off(self, until=None):
        with _card_is_working:
            while self._jobs and (until is None or self.given - len(self._jobs) < until):
                self._jobs.popleft()()


def current_queue():
    """Only non-blocking streams have one. The others are never behind."""
    return thread.stream._queue if hasattr(thread, "stream") else None


def submit(job):
    queue = current_queue()
    queue.add(job) if queue else job()


def is_pinned(address):
    return any(0 <= address - start < array.nbytes for start, array in list(pinned.items()))


def note(event):
    journal.append((event, thread.stream._handle if hasattr(thread, "stream") else 0))


def current_device():
    index = getattr(thread, "device", None)
    assert index is not None, "no device was chosen, so this would open a context on card 0"
    return index


def current_card():
    return cards()[current_device()]


def has_fault(kind, kernel):
    return current_card()["fault"] in (kind, f"{kernel} {kind}")


def use_kernel_cache(kernel):
    """As CuPy does for any kernel that it compiles, its own too. Only a test names a folder."""
    folder = os.environ.get("CUPY_CACHE_DIR")
    if folder and os.environ.get("CUPY_CACHE_IN_MEMORY") != "1":
        Path(folder, f"{kernel}.cubin").write_bytes(b"")


def multiply(left, right, product, operand_type):
    assert not any(np.shares_memory(product, operand) for operand in (left, right))
    assert left.dtype == right.dtype
    wide = np.longdouble if product.dtype == np.float64 else float  # the former needs no BLAS

    def job():  # in a wider type, so that the host's BLAS gives equal rows equal results
        with np.errstate(all="ignore"):
            np.matmul(*(x.astype(operand_type).astype(wide) for x in (left, right)), out=product)

    submit(job)


def build(source, _options):
    """An executable that launches any kernel of `source`."""
    names = re.findall(r"__global__ void (?:__launch_bounds__\(.*\)\s+)?(\w+)\(", source)
    choices = "".join(
        f'if (!__builtin_strcmp(words[1], "{name}")) '
        f"return shim::launch({name}, count - 2, words + 2);"
        for name in names
    )
    text = f'#include "shim.h"\n{source}\nint main(int count, char** words) {{{choices} return 9;}}'
    runtime = _compiled('#include "shim.cpp"', "-O2", "-c")
    return _compiled(text, *_KERNEL_FLAGS, runtime)


def _compiled(text, *flags):
    output = Path(os.environ["STANDIN_BUILDS"]) / hashlib.sha256(text.encode()).hexdigest()
    if not output.exists():
        partial = output.with_suffix(f".{os.getpid()}")
        compiler = os.environ.get("CXX", "c++")
        _run([compiler, *_FLAGS, *flags, "-x", "c++", "-", "-o", partial], text)
        partial.replace(output)
    return output


def launch(executable, name, grid, threads, shared_bytes, arguments):
    """`arguments` are NumPy scalars and arrays. The arrays are updated in place."""
    with tempfile.TemporaryDirectory() as folder:
        words, files = [], []
        for index, argument in enumerate(arguments):
            if isinstance(argument, np.ndarray):
                path = Path(folder) / str(index)
                argument.tofile(path)
                files.append((argument, path))
                words += [f" {argument.dtype}[] ", f"{argument.ctypes.data % 16}:{path}"]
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
        raise RuntimeError(done.stderr)
