"""The CPU kernel's bf16 variants on any processor, with their instructions emulated."""

import ctypes
import fcntl
import os
import subprocess
import weakref
from functools import partial
from pathlib import Path
from unittest.mock import patch

import _mpiinfer_cpu
import numpy as np

from mpiinfer.backends.cpu import BF16_VARIANTS
from tests.support.samples import ROOT

CXX = os.environ.get("CXX", "c++")
KERNEL, EMULATED = ROOT / "kernels" / "cpu", ROOT / "tests" / "backends" / "emulated"
KERNEL_TYPES = ["f4", "f8", "f2", "u1"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FLAGS = ["-std=c++17", "-ffp-contract=off", "-pthread", "-Wno-psabi", f"-I{KERNEL}"]


def emulating_library():
    """Built once for all the workers of a run."""
    library = Path(os.environ["STANDIN_BUILDS"], "bf16.so")
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            compiler = [CXX, *FLAGS, "-O1", "-fPIC", f"-I{EMULATED}", "-DBUILDS_BF16"]
            compiler += ["-mavx2", "-mfma"] if "avx2" in _mpiinfer_cpu.variants() else []
            objects = [library.with_name(f"{name}.o") for name in BF16_VARIANTS]
            for each in objects:
                defines = f"-DVARIANT={each.stem}", f"-DVARIANT_{each.stem}"
                words = [*compiler, *defines, "-c", KERNEL / "tile.cpp", "-o", each]
                subprocess.run(words, check=True)
            sources = [KERNEL / f"{name}.cpp" for name in ("packing", "runner", "variants")]
            sources += [EMULATED / "library.cpp", *objects]
            subprocess.run([*compiler, "-shared", *sources, "-o", library], check=True)
    return str(library)


class EmulatedRunner:
    def __init__(self, path, variant, inputs, label_steps, only_readers, steps, constants, _):
        self._library = ctypes.CDLL(path)
        self._library.make.restype = ctypes.c_void_p
        program = bytes(only_readers), steps, len(only_readers), constants.ctypes, len(constants)
        made = self._library.make(variant.encode(), inputs, label_steps, *program)
        self._runner = ctypes.c_void_p(made)
        weakref.finalize(self, self._library.destroy, self._runner)

    def run(self, rows, first, count, want_scores, results, threads):
        fields = *_matrix(rows), first, count, want_scores, *_matrix(results), threads
        numbers, tally = np.int64(fields), np.zeros(2, np.uint64)
        self._library.run(self._runner, numbers.ctypes, tally.ctypes)
        return tuple(tally.tolist())

    def predict(self, rows, want_scores, results, threads):
        shape = (len(rows), results.shape[-1]) if want_scores else (len(rows),)
        is_usual = rows.dtype in KERNEL_TYPES and rows.flags.aligned and results.shape == shape
        return self.run(rows, 0, len(rows), want_scores, results, threads)[1] if is_usual else -1


def _matrix(array):
    if array is None:
        return (0,) * 6
    array = array.reshape(len(array), -1)
    kind = [*KERNEL_TYPES, "i4"].index(array.dtype)
    return array.ctypes.data, kind, *array.shape, *np.floor_divide(array.strides, array.itemsize)


def emulating(path, variant):
    """A patch under which the processor seems to have that variant."""
    real = _mpiinfer_cpu.Runner

    def runner(name, *program):
        return (partial(EmulatedRunner, path) if name in BF16_VARIANTS else real)(name, *program)

    return patch.multiple(_mpiinfer_cpu, Runner=runner, bf16_choice=lambda: (variant, ""))
