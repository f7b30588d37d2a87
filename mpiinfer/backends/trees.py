"""Boosted trees on the CPU, through XGBoost or LightGBM."""

import importlib
import threading
import time
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.backends.base import Backend, Request, RunStats
from mpiinfer.devices.discovery import Discovery
from mpiinfer.devices.host import processor_name
from mpiinfer.errors import DeviceError
from mpiinfer.model.base import Model
from mpiinfer.model.trees import Trees
from mpiinfer.rows.arrays import Results, ResultSpec, labels_of
from mpiinfer.rows.block import Rows

_ON_THE_CPU = "boosted trees use no GPU"
_TREE_ROWS_A_CHUNK = 2**22  # about a tenth of a second for a thread
_UNKNOWN = -1.0


def create(request: Request) -> Backend | None:
    if not isinstance(request.model, Trees):
        return None
    if request.gpu:
        raise DeviceError(_ON_THE_CPU)
    return TreesBackend(request.model, request.threads)


def preview(model: Model, found: Discovery) -> dict[str, str]:
    return {"Kernel": f"{model.library} on {processor_name()}"} if isinstance(model, Trees) else {}


class TreesBackend(Backend):
    def __init__(self, model: Trees, threads: int) -> None:
        super().__init__(model, model.library, threads=threads)
        module = model.library.lower()
        self._trees, self._threads, self._lock = model, threads, threading.Lock()
        importer = importlib.import_module(f"mpiinfer.importers.trees.{module}")
        self._predict = importer.predictor(model, threads)
        self.versions = {model.library: importlib.import_module(module).__version__}
        self._codes = {
            at: {value: float(code) for code, value in enumerate(known)}
            for at, known in model.categories.items()
        }

    def predict(self, rows: Rows, wanted: ResultSpec, out: Results) -> RunStats:
        began = time.perf_counter()
        values, is_valid = self._coded(rows)
        with self._lock:
            scores = self._predict(values).reshape(len(rows), -1)
        if scores.shape[1] < self.model.outputs:
            scores = np.hstack([1 - scores, scores])
        out[:] = labels_of(scores) if wanted.is_label else scores
        out[~(is_valid & np.isfinite(scores).all(axis=1))] = wanted.missing
        return RunStats(compute=time.perf_counter() - began)

    def chunk_rows(self, wanted: ResultSpec) -> int:
        trees = max(1, self._trees.rounds * self.model.outputs)
        return min(super().chunk_rows(wanted), -(-_TREE_ROWS_A_CHUNK // trees) * self._threads)

    def _coded(self, rows: Rows) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """An unknown category is missing to LightGBM, and an error to XGBoost."""
        is_valid = rows.is_valid.copy()
        if not self._codes:
            return rows.array, is_valid
        columns = [column for part in rows.values for column in part.T]
        coded, numbers = np.empty((len(rows), len(columns))), rows.numbers
        for at, column in enumerate(columns):
            if at not in self._codes:
                coded[:, at] = column
                continue
            found = map(self._codes[at].get, column.tolist(), repeat(_UNKNOWN))
            codes = np.fromiter(found, float, len(rows))
            uncoded = np.flatnonzero(codes == _UNKNOWN)
            codes[uncoded] = np.nan
            coded[:, at] = codes
            for row in uncoded if self._trees.library == "XGBoost" else ():
                if (value := column[row]) is not None and value == value:
                    is_valid[row] = False
                    name = (self.model.feature_names or range(len(columns)))[at]
                    reason = f"{str(value)[:60]!r} is none of the categories of {name}"
                    self.reject(int(numbers[row]), reason)
        return coded, is_valid
