"""The two ways to run a network on a card: one fused kernel, or cuBLAS layer by layer.

CuPy checks no kernel argument, so each scalar is given as the NumPy type that the kernel declares.
"""

from typing import Any, NamedTuple

import cupy
import numpy as np

from mpiinfer.devices.cards import Card
from mpiinfer.engines.cuda.plan import Plan, fused_kernel, resident_blocks
from mpiinfer.engines.cuda.source import FUSED, LAYERED, THREADS, read_source
from mpiinfer.engines.program import buffer_offsets, lower, tile_features
from mpiinfer.network import Network, deciding_buffer, dense_steps
from mpiinfer.steps import Dense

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
        source, constants = fused_kernel(network, plan)
        self._kernel = _compile(source, "fused")
        self._kernel.max_dynamic_shared_size_bytes = plan.shared_bytes
        self._blocks = resident_blocks(plan, card, self._kernel.num_regs)
        self._constants = cupy.asarray(constants)
        self.name = FUSED
        self.full_load = self._blocks * plan.shape.tile_rows

    def launch(self, rows: Any, work: Work) -> None:
        tiles = -(-int(work.inferences) // self._plan.shape.tile_rows)
        self._kernel(
            (min(tiles, self._blocks),),
            (self._plan.shape.threads,),
            (self._constants, rows, *work),
            shared_mem=self._plan.shared_bytes,
        )


class LayeredLauncher:
    """cuBLAS picks its order of summing by shape, so one batch size serves every call."""

    def __init__(self, network: Network, card: Card) -> None:
        source = read_source("layered.cu")
        self._gather, self._run_step, self._finish = (
            _compile(source, name) for name in ("gather", "run_step", "finish")
        )
        self._network = network
        self._offsets = buffer_offsets(network)
        program = lower(network, self._offsets, lambda layer: layer.bias)
        self._steps = cupy.asarray(program.steps.view(np.int32))
        self._constants = cupy.asarray(program.constants)
        self._weights = {step: cupy.asarray(step.weight) for step in dense_steps(network)}
        features = tile_features(network, self._offsets)
        blocks = min(card.multiprocessors, _BATCH_FLOATS // (features * THREADS))
        self.name = LAYERED
        self.full_load = max(blocks, 1) * THREADS
        self._features = cupy.empty((features, self.full_load), np.float32)
        self._features_free = cupy.cuda.Event(disable_timing=True)

    def launch(self, rows: Any, work: Work) -> None:
        network, features, offsets = self._network, self._features, self._offsets
        by_row, block = (self.full_load // THREADS,), (THREADS,)
        by_feature = (*by_row, _FEATURE_BLOCKS)
        steps = network.steps if work.want_scores else network.steps[: deciding_buffer(network)]
        result = np.int32(offsets[len(steps)]), np.int32(steps[-1].outputs)
        cupy.cuda.get_current_stream().wait_event(self._features_free)  # callers' streams differ
        for start in map(np.int64, range(0, work.inferences, self.full_load)):
            place = work.row_count, work.first + start, np.int32(network.inputs)
            self._gather(by_feature, block, (rows, *place, features))
            for index, (step, target) in enumerate(zip(steps, offsets[1:], strict=False)):
                if isinstance(step, Dense):
                    source = offsets[step.source]
                    cupy.matmul(
                        self._weights[step],
                        features[source : source + step.inputs],
                        out=features[target : target + step.outputs],
                    )
                arguments = (self._constants, self._steps, np.int32(index), features)
                self._run_step(by_feature, block, arguments)
            self._finish(by_row, block, (features, *result, start, *work))
        self._features_free.record()
