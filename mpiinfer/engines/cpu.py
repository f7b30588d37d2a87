"""The fused SIMD kernel."""

import time
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mpiinfer.engines.backend import Emit, Pass, Results, as_kernel_rows
from mpiinfer.engines.program import Program, buffer_offsets, lower
from mpiinfer.errors import DeviceError
from mpiinfer.network import Floats, Network, deciding_buffer

_BATCH_VALUES = 2**24  # bounds the memory that conversion takes


class CpuBackend:
    kind: Literal["cpu", "cuda"] = "cpu"
    precision = "fp32"

    def __init__(self, network: Network, threads: int, variant: str | None = None) -> None:
        try:
            import _mpiinfer_cpu
        except ImportError as error:
            raise DeviceError(
                f"the CPU kernel is not built for this Python ({error}); "
                "run `pip install .` in the checkout, or use `make run`"
            ) from None
        variant = variant or _mpiinfer_cpu.variants()[0]
        self.network = network
        self.device = f"CPU, {threads} thread{'s' * (threads != 1)}"
        self.kernel = f"fused {variant}"
        self.full_load = 64 * threads
        self._threads = threads
        program = cpu_program(network)
        self._runner = _mpiinfer_cpu.Runner(
            variant,
            network.inputs,
            deciding_buffer(network),
            program.steps.tobytes(),
            program.constants,
        )

    def hold(self, rows: Floats) -> Floats:
        return rows

    def compute(self, rows: NDArray[Any], emit: Emit, out: Results) -> None:
        size = _BATCH_VALUES // self.network.inputs
        for start in range(0, len(rows), size):
            batch = as_kernel_rows(rows[start : start + size])
            self.run(batch, 0, len(batch), emit, out[start : start + size])

    def run(self, held: Floats, first: int, count: int, emit: Emit, out: Results | None) -> Pass:
        start = time.perf_counter()
        checksum = self._runner.run(held, first, count, emit == "scores", out, self._threads)
        return Pass(checksum, time.perf_counter() - start)


def cpu_program(network: Network) -> Program:
    """The runner packs each dense step again, for its instruction set."""
    return lower(network, buffer_offsets(network), lambda step: np.append(step.bias, step.weight))
