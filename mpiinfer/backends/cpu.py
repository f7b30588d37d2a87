"""The CPU backend: the fused SIMD kernel of kernels/cpu."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.backends.base import (
    Backend,
    NetworkBackend,
    Request,
    RunStats,
    Unsupported,
    describe_precision_failure,
    require_a_dense_step,
)
from mpiinfer.backends.program import Program, buffer_offsets, lower, only_readers
from mpiinfer.backends.startup_check import ensure_checked
from mpiinfer.devices.discovery import Discovery
from mpiinfer.devices.host import processor_name
from mpiinfer.errors import DeviceError
from mpiinfer.model.base import Model
from mpiinfer.model.network import Network, deciding_buffer
from mpiinfer.rows.arrays import Results, ResultSpec, as_kernel_rows
from mpiinfer.rows.block import Rows
from mpiinfer.support.resources import native

BF16_VARIANTS = ("amx", "avx512bf16")
_BATCH_VALUES = 2**24  # bounds the memory that conversion takes, and the wait for an interrupt


def create(request: Request) -> Backend | None:
    network, precision, reason = request.model, request.precision, None
    if request.gpu or not isinstance(network, Network):
        return None
    if precision != network.precision:
        try:
            backend = CpuBackend(network, request.threads, _variant_for(network, precision))
            return ensure_checked(backend, request.clock)
        except (Unsupported, DeviceError) as error:
            reason = describe_precision_failure(precision, error)
    backend = CpuBackend(network, request.threads)
    backend.precision_reason = reason
    return ensure_checked(backend, request.clock)


def preview(network: Model, found: Discovery) -> dict[str, str]:
    if not isinstance(network, Network):
        return {}
    try:
        in_bf16 = f"fused {_variant_for(network, 'bf16')}"
    except Unsupported as reason:
        in_bf16 = f"would compute in fp32: {reason}"
    kernel = f"fused {native().variants()[0]} on {processor_name()} ({found.problem})"
    return {"Kernel": kernel, "In bf16": in_bf16}


def _variant_for(network: Network, precision: str) -> str:
    if precision != "bf16":
        raise Unsupported(f"{precision} needs a GPU's tensor cores")
    require_a_dense_step(network, precision)
    variant, reason = native().bf16_choice()
    if not variant:
        raise Unsupported(reason)
    return str(variant)


class CpuBackend(NetworkBackend):
    def __init__(self, network: Network, threads: int, variant: str | None = None) -> None:
        """The default is the fastest variant in the network's precision."""
        variant = variant or native().variants()[0]
        super().__init__(network, f"fused {variant}", threads=threads)
        self.precision = "bf16" if variant in BF16_VARIANTS else network.precision
        self._threads = threads
        program = cpu_program(network)
        self._runner = native().Runner(
            variant,
            network.inputs,
            deciding_buffer(network),
            only_readers(network),
            program.steps.tobytes(),
            program.constants,
            network.jacobian.scores_buffer if network.jacobian else 0,
        )

    def predict(self, rows: Rows, wanted: ResultSpec, out: Results) -> RunStats:
        began, size = time.perf_counter(), _BATCH_VALUES // self.network.inputs
        skipped = sum(
            self._predict_batch(rows.array[start : start + size], wanted, out[start : start + size])
            for start in range(0, len(rows), size)
        )
        return RunStats(compute=time.perf_counter() - began, skipped=skipped)

    def _predict_batch(self, rows: NDArray[Any], wanted: ResultSpec, out: Results) -> int:
        """The kernel converts the usual types in its cache, and NumPy any other."""
        rest = not wanted.is_label, out, self._threads
        skipped: int = self._runner.predict(rows.reshape(len(rows), -1), *rest)
        if skipped < 0:
            skipped = self._runner.predict(as_kernel_rows(rows, self.dtype), *rest)
        if skipped < 0:
            raise ValueError("the array for the results does not suit the rows")
        return skipped

    def predict_directly(self, rows: NDArray[Any], wanted: ResultSpec, out: Results | None) -> Any:
        if rows.ndim != 2 or rows.size > _BATCH_VALUES or rows.shape[1] != self.network.inputs:
            return None
        if out is None:  # as `wanted.empty`, whose call would show in a call of one row
            out = np.empty((len(rows),) + wanted.shape, wanted.dtype)  # noqa: RUF005
        skipped = self._runner.predict(rows, not wanted.is_label, out, self._threads)
        return out if skipped >= 0 else None

    def run_resident(
        self, resident: Rows, first: int, count: int, wanted: ResultSpec, out: Results | None
    ) -> RunStats:
        began, scores = time.perf_counter(), not wanted.is_label
        checksum, skipped = self._runner.run(
            resident.array, first, count, scores, out, self._threads
        )
        return RunStats(compute=time.perf_counter() - began, skipped=skipped, checksum=checksum)


def cpu_program(network: Network) -> Program:
    """Lower with plain weights: the runner packs them again, for its instruction set."""
    return lower(network, buffer_offsets(network), lambda step: np.append(step.bias, step.weight))
