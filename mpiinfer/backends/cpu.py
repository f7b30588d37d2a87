"""The CPU backend: the fused SIMD kernel of kernels/cpu."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpiinfer.arrays import Results, as_kernel_rows
from mpiinfer.backends.base import Backend, Request, RunStats
from mpiinfer.backends.program import Program, buffer_offsets, lower
from mpiinfer.config import Emit
from mpiinfer.devices.discovery import Discovery
from mpiinfer.devices.host import processor_name
from mpiinfer.network import Floats, Network, deciding_buffer
from mpiinfer.resources import native

_BATCH_VALUES = 2**24  # bounds the memory that conversion takes
_KERNEL_TYPES = tuple(map(np.dtype, (np.float32, np.float64, np.float16, np.uint8)))


def create(request: Request) -> Backend | None:
    return None if request.gpu else CpuBackend(request.network, request.threads)


def preview(network: Network, found: Discovery) -> dict[str, str]:
    return {"Kernel": f"{CpuBackend(network, 1).kernel} on {processor_name()} ({found.problem})"}


class CpuBackend(Backend):
    def __init__(self, network: Network, threads: int, variant: str | None = None) -> None:
        variant = variant or native().variants()[0]
        super().__init__(network, f"fused {variant}", threads=threads)
        self._threads = threads
        program = cpu_program(network)
        self._runner = native().Runner(
            variant,
            network.inputs,
            deciding_buffer(network),
            is_input_read_once(network),
            program.steps.tobytes(),
            program.constants,
        )

    def predict(self, rows: NDArray[Any], emit: Emit, out: Results) -> RunStats:
        began, size, skipped = time.perf_counter(), _BATCH_VALUES // self.network.inputs, 0
        for start in range(0, len(rows), size):
            batch, results = _readable(rows[start : start + size]), out[start : start + size]
            skipped += self.run_resident(batch, 0, len(batch), emit, results).skipped
        return RunStats(compute=time.perf_counter() - began, skipped=skipped)

    def run_resident(
        self, resident: Floats, first: int, count: int, emit: Emit, out: Results | None
    ) -> RunStats:
        began, scores = time.perf_counter(), emit == "scores"
        checksum, skipped = self._runner.run(resident, first, count, scores, out, self._threads)
        return RunStats(compute=time.perf_counter() - began, skipped=skipped, checksum=checksum)


def _readable(rows: NDArray[Any]) -> NDArray[Any]:
    """The rows as they are if the kernel can convert them in its cache, and else a copy."""
    rows = rows.reshape(len(rows), -1)
    has_no_gaps = rows.itemsize in rows.strides and min(rows.strides) > 0
    if rows.dtype in _KERNEL_TYPES and rows.flags.aligned and has_no_gaps:
        return rows
    return as_kernel_rows(rows)


def is_input_read_once(network: Network) -> bool:
    """If so, the first step may take the rows as they are, and the tile need not hold them."""
    return not any(0 in step.sources for step in network.steps[1:])


def cpu_program(network: Network) -> Program:
    """Lower with plain weights: the runner packs them again, for its instruction set."""
    return lower(network, buffer_offsets(network), lambda step: np.append(step.bias, step.weight))
