"""The fused SIMD kernel."""

import time
from typing import Literal

from mpiinfer.engines.backend import Emit, Pass, Results
from mpiinfer.errors import DeviceError
from mpiinfer.network import Dense, Floats, Network


class CpuBackend:
    kind: Literal["cpu", "cuda"] = "cpu"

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
        self._runner = _mpiinfer_cpu.Runner(variant)
        offsets = buffer_offsets(network)
        for step, target in zip(network.steps, offsets[1:], strict=True):
            source = offsets[step.source]
            if isinstance(step, Dense):
                relu = step.activation == "relu"
                self._runner.add_dense(source, target, step.weight, step.bias, relu)
            else:
                self._runner.add_softmax(step.outputs, source, target)

    def hold(self, rows: Floats) -> Floats:
        return rows

    def run(self, held: Floats, first: int, count: int, emit: Emit, out: Results | None) -> Pass:
        start = time.perf_counter()
        checksum = self._runner.run(held, first, count, emit == "scores", out, self._threads)
        return Pass(checksum, time.perf_counter() - start)


def buffer_offsets(network: Network) -> list[int]:
    """Place each buffer in the lowest gap that no live buffer uses, to keep a tile in cache."""
    widths = [network.inputs, *(step.outputs for step in network.steps)]
    last_reader = {step.source: index for index, step in enumerate(network.steps)}
    offsets = [0]
    for index, step in enumerate(network.steps):
        live = [buffer for buffer in range(index + 1) if last_reader.get(buffer, -1) >= index]
        offset = 0
        for buffer in sorted(live, key=offsets.__getitem__):
            if offset + step.outputs <= offsets[buffer]:
                break
            offset = offsets[buffer] + widths[buffer]
        offsets.append(offset)
    return offsets
