"""libmpiinfer through ctypes, and programs that are built against it."""

import ctypes
import shlex
import shutil
import struct
import subprocess
import zlib
from ctypes import c_char_p, c_int, c_int64, c_void_p

import numpy as np
import pytest

from mpiinfer.backends.startup_check import choose_probes
from mpiinfer.cli.build_flags import build_flags
from mpiinfer.importers.exported import encode_exported
from mpiinfer.support.resources import library_prefix
from tests.support.samples import ROOT

SOURCES = ROOT / "tests" / "library"
LIBRARY = library_prefix() / "lib" / "libmpiinfer.so"
BY_ROW, BY_COLUMN = 1, 2
C_FLAGS = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
FORTRAN_FLAGS = ["-std=f2008", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]

lib = ctypes.CDLL(LIBRARY)
for _name in ("last_error", "precision", "label"):
    getattr(lib, f"mpiinfer_{_name}").restype = c_char_p


class Failure(Exception):
    pass


def call(name, *arguments):
    """Whole numbers go as int64_t, which serves for an int too."""

    def converted(value):
        if isinstance(value, np.ndarray):
            return c_void_p(value.ctypes.data)
        return c_int64(value) if isinstance(value, int) else value

    if getattr(lib, f"mpiinfer_{name}")(*map(converted, arguments)):
        raise Failure(lib.mpiinfer_last_error().decode())


class Model(c_void_p):
    @classmethod
    def load(cls, path, precision="fp32", threads=1):
        model = cls()
        call("load_with", bytes(path), precision.encode(), c_int(threads), ctypes.byref(model))
        return model

    def __del__(self):
        lib.mpiinfer_free(self)

    def scores(self, rows):
        scores = np.empty((len(rows), lib.mpiinfer_outputs(self)), np.float32)
        call("scores", self, np.ascontiguousarray(rows, np.float32), len(rows), scores)
        return scores

    def doubles(self, rows):
        scores = np.empty((len(rows), lib.mpiinfer_outputs(self)))
        call("scores_double", self, BY_ROW, rows, rows.shape[1], len(rows), scores, scores.shape[1])
        return scores

    def classify(self, rows):
        classes = np.empty(len(rows), np.int32)
        call("classify", self, np.ascontiguousarray(rows, np.float32), len(rows), classes)
        return classes


def exported(network, folder, name="model.mpiinfer"):
    (folder / name).write_bytes(encode_exported(network, choose_probes(network)))
    return folder / name


def resealed(content):
    """With the size and checksum that make it pass for undamaged."""
    body = struct.pack("<Q", len(content)) + content[24:]
    return bytes(content[:12] + struct.pack("<I", zlib.crc32(body)) + body)


def program_named(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def config(*wanted):
    return shlex.split(build_flags(wanted))
