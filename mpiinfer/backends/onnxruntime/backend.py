"""A graph on one device: its threads, its checks, and its results in our form."""

import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mpiinfer.backends.base import Backend, RunStats, batch_rows_to_verify
from mpiinfer.backends.checksum import MODULUS, checksum_of
from mpiinfer.backends.onnxruntime.batches import Batches
from mpiinfer.backends.onnxruntime.cuda import explain_failure
from mpiinfer.backends.onnxruntime.graph import Graph
from mpiinfer.backends.onnxruntime.session import Failure, Values, library
from mpiinfer.backends.onnxruntime.trial import are_close, require_no_leak
from mpiinfer.devices.discovery import Gpu
from mpiinfer.errors import DeviceError, InputError, Refusal
from mpiinfer.rows.arrays import Results, ResultSpec, spans
from mpiinfer.rows.block import Rows, joined_rows
from mpiinfer.support.threads import ThreadPool, abandon

_CHUNK_SECONDS = 0.1
_GROUP_VALUES = 2**19
_GPU_THREADS = 2  # one prepares a batch while the other's is on the GPU
_COMPARED_ROWS = 16  # between a GPU and the CPU
_FEW_BATCHES = 8  # with fewer rows than fill these, padding would take much of a benchmark's time


class _Resident(NamedTuple):
    rows: Rows
    repeated: Rows | None  # several rounds of them, if that gives the same bits


class RuntimeBackend(Backend):
    def __init__(self, graph: Graph, gpu: Gpu | None, threads: int) -> None:
        self._graph, self._batches = graph, Batches(graph, gpu)
        size, on_cpu = self._batches.size, self._batches.left_to_cpu
        kernel = f"ONNX Runtime{' with CUDA' if gpu else ''}, batches of {size:,}"
        kernel += f" ({', '.join(on_cpu[:4])} left to the CPU)" if on_cpu else ""
        super().__init__(graph, kernel, gpu, threads)
        self.versions = {"ONNX Runtime": library().__version__}
        self._threads = _GPU_THREADS if gpu else threads
        self.full_load = size * self._threads
        self._pool = ThreadPool(self._threads)
        weakref.finalize(self, self._pool.dismiss)
        self._batch_seconds = _CHUNK_SECONDS
        # How many real rows `_check_on` has seen together. From 2 on it has nothing to add.
        self._checked_rows = 2 if size == 1 and not gpu else 0
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        """Run the made-up rows, for a digest that other devices of this kind must match."""
        values = [each[: self._batches.size] for each in self._graph.trial_rows]
        try:
            began = time.perf_counter()
            answers = self._batches.run(values)
            self._batch_seconds = time.perf_counter() - began
        except Failure as failure:
            with suppress(Failure):  # a graph may take real rows only
                self._batches.run_on_cpu(values)
                cause = f"({failure}){explain_failure(self.gpu) if self.gpu else ''}"
                raise DeviceError(f"{self.device} failed in ONNX Runtime {cause}") from None
            return
        self._compare_with_cpu(values, answers)
        self.startup_digest = zlib.crc32(b"".join(each.tobytes() for each in answers))

    def predict(self, rows: Rows, wanted: ResultSpec, out: Results) -> RunStats:
        if min(len(rows), 2) > self._checked_rows:  # one row alone says nothing about neighbours
            self._check_on(rows)
        began, batches = time.perf_counter(), list(self._spans(rows))
        remaining, share = iter(batches), min(self._threads, len(batches))

        def work() -> None:
            for start, stop in remaining:
                self._fill(rows[start:stop], wanted, out[start:stop])

        helpers = [self._pool.submit(work) for _ in range(share - 1)]
        try:
            work()
        finally:
            batches.clear()  # so that after a failure the others stop too
            abandon(helpers)
        for helper in helpers:
            if not helper.cancelled():
                helper.result()
        seconds = time.perf_counter() - began
        self._batch_seconds = seconds / max(len(rows) / self.full_load, 1)
        return RunStats(compute=seconds)

    def chunk_rows(self, wanted: ResultSpec) -> int:
        graph = self._graph
        by_size = self.chunk_bytes // (self.dtype.itemsize * max(graph.inputs, graph.outputs))
        loads = min(int(_CHUNK_SECONDS / self._batch_seconds), by_size // self.full_load)
        return max(1, loads) * self.full_load

    def rows_to_verify(self, seen: int, count: int) -> int:
        """Whole batches, since part of one costs as much."""
        return batch_rows_to_verify(self._batches.size, seen, count)

    def upload(self, rows: Rows) -> _Resident:
        rounds = _FEW_BATCHES * self.full_load // len(rows)
        if rounds < 2 or not rows.is_valid.any():
            return _Resident(rows, None)
        once = self.scores.empty(len(rows))
        self.predict(rows, self.scores, once)
        # A row with no answer would be rejected anew in each round, and named by another number.
        rows = Rows(rows.values, (), ~np.isnan(once[:, 0]), rows.first)
        repeated = joined_rows([rows] * rounds).numbered_from(0)
        again = self.scores.empty(len(repeated))
        self.predict(repeated, self.scores, again)
        is_same = again.tobytes() == np.tile(once, (rounds, 1)).tobytes()
        return _Resident(rows, repeated if is_same else None)

    def run_resident(
        self, resident: _Resident, first: int, count: int, wanted: ResultSpec, out: Results | None
    ) -> RunStats:
        rows, repeated = resident
        if repeated is None or out is not None:
            return super().run_resident(rows, first, count, wanted, out)
        stats = RunStats()
        while count:
            part = repeated[first : first + count]
            results = wanted.empty(len(part))
            stats += self.predict(part, wanted, results)
            stats += RunStats(checksum=checksum_of(results, first, len(rows)) % MODULUS)
            first, count = 0, count - len(part)
        return stats

    def _spans(self, rows: Rows) -> Iterator[tuple[int, int]]:
        """Groups of batches that stay in the cache, and that are enough for all the threads."""
        size = self._batches.size
        fitting = _GROUP_VALUES // (size * max(self._graph.inputs, self._graph.outputs))
        step = size * max(1, min(fitting, len(rows) // (self.full_load * self._threads)))
        jumps = []  # a benchmark's share may go past the last row, and on from the first
        if rows.numbers[-1] - rows.numbers[0] != len(rows) - 1:
            jumps = (np.flatnonzero(np.diff(rows.numbers) != 1) + 1).tolist()
        for start, stop in pairwise([0, *jumps, len(rows)]):
            yield from spans(start, stop, step)

    def _fill(self, rows: Rows, wanted: ResultSpec, out: Results) -> None:
        answers, is_valid, rejected = self._batches.answer(rows)
        for row, reason in rejected.items():
            with self._lock:
                self.reject(row, reason)
        if answers:
            scores = self._scores(answers[: len(self._graph.scores)])
            if not np.isfinite(scores).all():
                is_valid = is_valid & np.isfinite(scores).all(axis=1)
            if wanted.is_label:
                out[:] = answers[-1][:, 0] if self._graph.class_index else scores.argmax(axis=1)
            else:
                out[:] = scores
        if not is_valid.all():
            out[~is_valid] = wanted.missing

    def _scores(self, parts: list[Results]) -> Results:
        if len(parts) == 1 and parts[0].dtype == self.dtype:
            return parts[0]
        largest_exact = 2 ** (np.finfo(self.dtype).nmant + 1)
        for part, output in zip(parts, self._graph.scores, strict=True):
            if part.dtype.kind in "iu" and max(int(part.max()), -int(part.min())) > largest_exact:
                raise InputError(
                    f"the model's output {output.name[:60]!r} holds whole numbers that results "
                    f"in {self.dtype} would round; pick other outputs with --outputs"
                )
        with np.errstate(over="ignore"):  # such a value makes its row invalid
            return np.concatenate(parts, axis=1, dtype=self.dtype, casting="unsafe")

    def _check_on(self, rows: Rows) -> None:
        """Check once more, on the first real rows: made-up ones may hide a fault."""
        batch = rows[: self._batches.size]
        _, is_valid, _ = self._batches.answer(batch)
        values = batch[is_valid].values
        if count := len(values[0]):
            answers = self._batches.run(values)
            self._compare_with_cpu(values, answers)
            neighbours = [np.roll(each, 1, axis=0) for each in values]
            try:
                with suppress(Failure):
                    require_no_leak(self._batches.run, values, neighbours, answers)
            except Refusal as refusal:
                raise InputError(f"the model is refused, as {refusal}") from None
        self._checked_rows = 2 if count == self._batches.size else max(self._checked_rows, count)

    def _compare_with_cpu(self, values: Values, answers: list[Results]) -> None:
        if not self.gpu:
            return
        expected = self._batches.run_on_cpu([each[:_COMPARED_ROWS] for each in values])
        if not are_close(
            [each[:_COMPARED_ROWS] for each in answers], expected, self._graph.tolerance
        ):
            raise DeviceError(
                f"{self.device} failed the start-up check ({self.kernel}): "
                "its answers differ from those of ONNX Runtime on the CPU"
            )
