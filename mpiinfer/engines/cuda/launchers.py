"""The two ways to run a network on a card: one fused kernel, or cuBLAS layer by layer.

CuPy checks no kernel argument, so each scalar is given as the NumPy type that the kernel declares.
"""

from typing import Any, NamedTuple

import cupy
import numpy as np

from mpiinfer.devices.cards import Card
from mpiinfer.engines.cuda.plan import Plan, fused_source, pack_weights, resident_blocks
from mpiinfer.engines.cuda.source import THREADS, read_source
from mpiinfer.network import Network, dense_steps, ends_in_softmax, layer_widths

_BATCH_FLOATS = 2**26  # of all a layered batch's buffers together
_FEATURE_BLOCKS = 16


class Work(NamedTuple):
    """The arguments that end both `fused` and `finish`, in their order."""

    row_count: np.int64
    first: np.int64
    inferences: np.int64
    want_scores: np.int32
    store: np.int32
    results: Any
    checksums: Any


def _compile(source: str, name: str) -> Any:
    kernel = cupy.RawKernel(source, name)
    kernel.compile()
    return kernel


class FusedLauncher:
    def __init__(self, network: Network, card: Card, plan: Plan) -> None:
        self._plan = plan
        self._kernel = _compile(fused_source(network, plan), "fused")
        self._kernel.max_dynamic_shared_size_bytes = plan.shared_bytes
        self._blocks = resident_blocks(plan, card, self._kernel.num_regs)
        self._weights = cupy.asarray(pack_weights(network))
        self.name = "fused CUDA"
        self.full_load = self._blocks * plan.tile_rows

    def launch(self, rows: Any, work: Work) -> None:
        tiles = -(-int(work.inferences) // self._plan.tile_rows)
        self._kernel(
            (min(tiles, self._blocks),),
            (THREADS,),
            (self._weights, rows, *work),
            shared_mem=self._plan.shared_bytes,
        )


class LayeredLauncher:
    """cuBLAS picks its order of summing by shape, so one batch size serves every call."""

    def __init__(self, network: Network, card: Card) -> None:
        source = read_source("layered.cu")
        self._gather, self._activate, self._finish = (
            _compile(source, name) for name in ("gather", "activate", "finish")
        )
        self._network = network
        self._layers = [
            (step, cupy.asarray(step.weight), cupy.asarray(step.bias))
            for step in dense_steps(network)
        ]
        widths = layer_widths(network)
        blocks = min(card.multiprocessors, _BATCH_FLOATS // (sum(widths) * THREADS))
        self.name = "cuBLAS, layer by layer"
        self.full_load = max(blocks, 1) * THREADS
        self._buffers = [cupy.empty((width, self.full_load), np.float32) for width in widths]

    def launch(self, rows: Any, work: Work) -> None:
        batch, buffers = np.int64(self.full_load), self._buffers
        by_row, block = (self.full_load // THREADS,), (THREADS,)
        by_feature = (*by_row, _FEATURE_BLOCKS)
        inputs, outputs = np.int32(self._network.inputs), np.int32(self._network.outputs)
        softmax = np.int32(ends_in_softmax(self._network))
        for start in map(np.int64, range(0, work.inferences, self.full_load)):
            self._gather(
                by_feature,
                block,
                (rows, work.row_count, work.first + start, inputs, buffers[0], batch),
            )
            for (step, weight, bias), target in zip(self._layers, buffers[1:], strict=True):
                cupy.matmul(weight, buffers[step.source], out=target)
                relu = np.int32(step.activation == "relu")
                self._activate(
                    by_feature, block, (bias, np.int32(step.outputs), relu, target, batch)
                )
            self._finish(by_row, block, (buffers[-1], batch, outputs, softmax, start, *work))
