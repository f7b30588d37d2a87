"""One of each thing that can be added to mpiinfer. `register` adds their lines to the tables."""

import json
import sys
import time
from dataclasses import dataclass

import numpy as np

from mpiinfer import backends, loading, readers, results
from mpiinfer.backends.base import Backend, RunStats
from mpiinfer.errors import InputError
from mpiinfer.importers.onnx import elementwise, graph
from mpiinfer.importers.onnx.elementwise import activate, combine
from mpiinfer.model.base import Description, Model
from mpiinfer.readers.base import Shard
from mpiinfer.results.base import Writer
from mpiinfer.rows.arrays import spans
from mpiinfer.rows.block import Rows

# A kind of model, and its backend


@dataclass(frozen=True, eq=False)
class Centroids(Model):
    """A row's scores are its distances from some points, negated."""

    points: np.ndarray
    runtime, is_classifier = "numpy", True
    inputs = property(lambda self: self.points.shape[1])
    outputs = property(lambda self: len(self.points))
    labels = output_names = property(lambda self: tuple(map(str, range(self.outputs))))

    def digest(self):
        return self.points.tobytes().hex()

    def describe(self):
        return Description([("Size", f"{self.outputs} points")], {})


def read_centroids(file):
    return Centroids(np.loadtxt(file.path, ndmin=2))


class CentroidBackend(Backend):
    def predict(self, rows, wanted, out):
        began = time.perf_counter()
        scores = -np.linalg.norm(rows.array[:, None] - self.model.points, axis=2)
        out[:] = scores.argmax(axis=1) if wanted.is_label else scores
        out[~np.isfinite(scores).all(axis=1)] = wanted.missing
        return RunStats(compute=time.perf_counter() - began)


def create(request):
    return CentroidBackend(request.model, "NumPy") if isinstance(request.model, Centroids) else None


def preview(model, found):
    return {"Kernel": "NumPy"} if isinstance(model, Centroids) else {}


# An input format: bare float32 values


class RawShard(Shard):
    def __init__(self, path, spec):
        super().__init__(path, spec)
        self._width = spec.width or 1  # 0 asks for true labels, which are one value a row
        self.count, rest = divmod(self.size, 4 * self._width)
        if rest:
            raise InputError(f"{path}: its last row is cut short; save {self._width} values a row")

    def read(self, start, stop, limits):
        for first, end in spans(start, stop, limits.rows):
            count, offset = (end - first) * self._width, 4 * first * self._width
            values = np.fromfile(self.path, "<f4", count, offset=offset)
            yield Rows.of(values.reshape(-1, self._width))


# An output format: a line of JSON for each row


class JsonLinesWriter(Writer):
    def __init__(self, columns):
        self._columns = columns

    def encode(self, batch):
        values = batch.results.tolist()
        if self._columns.result.is_label:  # class indices, with -1 for an invalid row
            values = [self._columns.labels[index] if index >= 0 else None for index in values]
        return "".join(json.dumps(value) + "\n" for value in values).encode()

    def join(self, file, pieces):
        file.writelines(pieces)


# An operator, from two steps that exist


def tangent(node, x):
    return combine(node, "divide", activate(node, x, "sin"), activate(node, x, "cos"))


def register():
    loading.MODEL_FORMATS[".centroids"] = loading.ModelFormat(f"{__name__}:read_centroids")
    backends.BACKENDS.append(sys.modules[__name__])
    readers.INPUT_FORMATS += (readers.InputFormat(f"{__name__}:RawShard", (".f32",)),)
    writer = results.OutputFormat(f"{__name__}:JsonLinesWriter", can_keep_columns=False)
    results.OUTPUT_FORMATS[".jsonl"] = writer
    graph._OPERATORS["Tan"] = elementwise._formula(tangent)
