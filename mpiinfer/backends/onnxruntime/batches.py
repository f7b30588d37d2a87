"""Batches on one device, with bad rows kept from spoiling the others.

The library's last bits depend on a batch's size and, in sums, on a row's place in it. So every
batch has one size, and row number n always takes place n modulo that size.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mpiinfer.backends.onnxruntime.channels import BLOCKS, with_whole_blocks
from mpiinfer.backends.onnxruntime.cuda import open_on_gpu
from mpiinfer.backends.onnxruntime.graph import Graph
from mpiinfer.backends.onnxruntime.lookups import Lookup
from mpiinfer.backends.onnxruntime.session import Failure, Session, Values, rows_of
from mpiinfer.backends.onnxruntime.trial import Answers
from mpiinfer.devices.discovery import Gpu
from mpiinfer.errors import DeviceError, InputError
from mpiinfer.rows.arrays import spans
from mpiinfer.rows.block import Mask, Rows
from mpiinfer.rows.typed import finite_rows
from mpiinfer.support.resources import native

# For the largest tensor: enough to hide the work around a batch, or to keep a GPU busy.
_CPU_BYTES, _CPU_ROWS = 2**23, 8192
_GPU_BYTES, _GPU_ROWS = 2**26, 32_768  # cuDNN's BatchNormalization fails from 65,536 rows on
_MANY_PARAMETERS, _HEAVY_CPU_BYTES = 2**20, 2**20  # more would make a batch take a second
_MIN_ROWS = 2  # at 1, a graph that squeezes its tensors loses the batch axis


def batch_size(graph: Graph, is_gpu: bool) -> int:
    room, most = (_GPU_BYTES, _GPU_ROWS) if is_gpu else (_CPU_BYTES, _CPU_ROWS)
    if graph.parameters > _MANY_PARAMETERS and not is_gpu:
        room = _HEAVY_CPU_BYTES
    rows = min(max(room // graph.row_bytes, _MIN_ROWS), most)
    return graph.fixed_batch or 2 ** (rows.bit_length() - 1)


class Batches:
    def __init__(self, graph: Graph, gpu: Gpu | None) -> None:
        self._graph, self._gpu = graph, gpu
        self.size = batch_size(graph, gpu is not None)
        source = graph.source
        if "Conv" in graph.operators and not gpu and (block := BLOCKS.get(native().variants()[0])):
            source = with_whole_blocks(source, block)
        self._on_cpu = self._session = Session(source, keeps_ties=graph.keeps_ties)
        self.left_to_cpu: list[str] = []
        self._lookups: list[Lookup] = []
        if gpu:
            self._session, self.left_to_cpu, self._lookups = open_on_gpu(graph, gpu)
        self._outputs = [*graph.scores, *filter(None, [graph.class_index])]

    def answer(self, rows: Rows) -> tuple[Answers, Mask, dict[int, str]]:
        """The outputs for adjoining rows, which of them are valid, and why some were rejected."""
        is_valid, first = finite_rows(self._graph.fields, rows), int(rows.numbers[0]) % self.size
        if not is_valid.any():
            return [], is_valid, {}
        try:
            return self.run(_with_invalid_replaced(rows.values, is_valid), first), is_valid, {}
        except Failure as error:
            failure = error
        found: dict[int, str] = {}
        valid = np.flatnonzero(is_valid)
        for start, stop in spans(0, len(valid), self.size):
            found |= self._rejected(rows.values, valid[start:stop])
        rejected = {int(rows.numbers[row]): reason for row, reason in found.items()}
        is_valid = is_valid.copy()
        is_valid[list(found)] = False
        if not is_valid.any():
            return [], is_valid, rejected
        try:
            return (
                self.run(_with_invalid_replaced(rows.values, is_valid), first),
                is_valid,
                rejected,
            )
        except Failure:
            raise DeviceError(
                f"ONNX Runtime failed on {self._gpu or 'the CPU'} near row {rows.numbers[0]:,}, "
                f"and no single row is the cause ({failure})"
            ) from None

    def run(self, values: Values, first: int = 0) -> Answers:
        """Raises `Failure` if the library rejects any row."""
        size, parts = self.size, []
        for start in range(0, len(values[0]), size):
            batch = [each[start : start + size] for each in values]
            parts.append(self._run(self._session, batch, size, first, self._lookups))
        return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts, strict=True)))

    def run_on_cpu(self, values: Values) -> Answers:
        size = self._graph.fixed_batch or max(len(values[0]), _MIN_ROWS)
        return self._run(self._on_cpu, values, size, 0, ())

    def _run(
        self, session: Session, values: Values, size: int, first: int, lookups: Sequence[Lookup]
    ) -> Answers:
        names = [output.name for output in self._outputs]
        names += [name for each in lookups for name in (each.indices, each.table_shape)]
        tensors = session.run(self._graph.fields, values, names, size, first)
        answers, count = [], len(values[0])
        for tensor, output in zip(tensors, self._outputs, strict=False):
            if (rows := rows_of(tensor, output, size)) is None:
                raise InputError(
                    f"the model's output {output.name[:60]!r} changes its size with the rows; "
                    "export a model that pads it, or pick other outputs with --outputs"
                )
            wrapped = rows[: max(0, first + count - size)]
            rows = rows[first : first + count]
            answers.append(np.concatenate([rows, wrapped]) if len(wrapped) else rows)
        shown = iter(tensors[len(answers) :])
        for lookup in lookups:
            if not lookup.is_in_range(next(shown), next(shown)):
                raise Failure("an index is out of range")
        return answers

    def _rejected(self, values: Values, rows: NDArray[np.intp]) -> dict[int, str]:
        """Halve the rows until the bad ones stand alone. The CPU judges, so a GPU's fault shows."""
        try:
            self.run_on_cpu([each[rows] for each in values])
        except Failure as failure:
            if len(rows) == 1:
                return {int(rows[0]): str(failure)}
            half = len(rows) // 2
            return self._rejected(values, rows[:half]) | self._rejected(values, rows[half:])
        return {}


def _with_invalid_replaced(values: Values, is_valid: Mask) -> Values:
    """The first valid row takes the place of each that is not."""
    if is_valid.all():
        return values
    rows = np.where(is_valid, np.arange(len(is_valid)), is_valid.argmax())
    return [each[rows] for each in values]
