"""The ways to run a network on a GPU: fused in fp32, fused on tensor cores, or through cuBLAS.

CuPy checks no kernel argument, so each scalar is given as the NumPy type that the kernel declares.
"""

import math
import weakref
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import cupy
import numpy as np

from mpiinfer.backends.cuda import FUSED, LAYERED, TENSOR, Unsupported
from mpiinfer.backends.cuda import plan as fp32
from mpiinfer.backends.cuda import tensor_plan as tensor
from mpiinfer.backends.cuda.plan import Shape
from mpiinfer.backends.cuda.source import NVRTC_OPTIONS, THREADS, read_source
from mpiinfer.backends.cuda.tensor_plan import tensor_kernel
from mpiinfer.backends.program import buffer_offsets, lower, tile_features
from mpiinfer.devices.discovery import Gpu
from mpiinfer.devices.kernel_cache import compiling
from mpiinfer.network import Network, deciding_buffer, dense_steps
from mpiinfer.steps import Dense

_BATCH_FLOATS = 2**26  # of all a layered batch's buffers together
_NOT_TRANSPOSED = 0  # CUBLAS_OP_N
_FEATURE_BLOCKS = 16


class Resident(NamedTuple):
    rows: Any
    rounded: Any = None  # the same rows in 16 bits


class Work(NamedTuple):
    """The arguments that end `fused`, `tensor` and `finish`, in their order."""

    row_count: np.int64
    first: np.int64
    inferences: np.int64
    want_scores: np.int32
    store: np.int32
    results: Any
    checksums: Any


class Launcher(ABC):
    name: str
    full_load: int
    least_load = 1  # fewer inferences than this take just as long

    def make_resident(self, rows: Any) -> Resident:
        """Prepare rows that stay on the GPU."""
        return Resident(rows)

    @abstractmethod
    def launch(self, resident: Resident, work: Work) -> None: ...


def make_launcher(
    network: Network, gpu: Gpu, precision: str, shape: Shape | None, may_fuse: bool
) -> Launcher:
    if precision != "fp32":
        shapes = (shape,) if shape else tensor.SHAPES
        return TensorLauncher(
            network, gpu, tensor.make_tensor_plan(network, precision, gpu, shapes)
        )
    if may_fuse and (plan := fp32.make_plan(network, gpu, (shape,) if shape else fp32.SHAPES)):
        return FusedLauncher(network, gpu, plan)
    if shape:
        raise Unsupported(f"the network does not fit {shape}")
    return LayeredLauncher(network, gpu)


def _compile(source: str, name: str) -> Any:
    kernel = cupy.RawKernel(source, name, NVRTC_OPTIONS)
    compiling(kernel.compile)
    return kernel


class _PersistentKernel:
    def __init__(self, source: str, name: str, shape: Shape, shared_bytes: int, gpu: Gpu) -> None:
        self._kernel = _compile(source, name)
        self._kernel.max_dynamic_shared_size_bytes = shared_bytes
        self._shape, self._shared_bytes = shape, shared_bytes
        self._blocks = shape.resident_blocks(shared_bytes, self._kernel.num_regs, gpu)
        self.full_load = self._blocks * shape.tile_rows

    def __call__(self, arguments: tuple[Any, ...], work: Work) -> None:
        tiles = -(-int(work.inferences) // self._shape.tile_rows)
        grid, block = (min(tiles, self._blocks),), (self._shape.threads,)
        self._kernel(grid, block, (*arguments, *work), shared_mem=self._shared_bytes)


class FusedLauncher(Launcher):
    name = FUSED

    def __init__(self, network: Network, gpu: Gpu, plan: fp32.Plan) -> None:
        source, constants = fp32.fused_kernel(network, plan)
        self._kernel = _PersistentKernel(source, "fused", plan.shape, plan.shared_bytes, gpu)
        self._constants = cupy.asarray(constants)
        self.full_load = self._kernel.full_load

    def launch(self, resident: Resident, work: Work) -> None:
        self._kernel((self._constants, resident.rows), work)


class TensorLauncher(Launcher):
    name = TENSOR

    def __init__(self, network: Network, gpu: Gpu, plan: tensor.TensorPlan) -> None:
        source, *constants = tensor_kernel(network, plan)
        self._plan = plan
        self._kernel = _PersistentKernel(source, "tensor", plan.shape, plan.shared_bytes, gpu)
        self._round_rows = _compile(source, "round_rows") if plan.rounded_words else None
        self._constants = [cupy.asarray(each) for each in constants]
        self._nothing_rounded = cupy.empty(1, np.uint32)
        self._alignment = math.gcd(4 * network.inputs, 16)  # of the kernel's widest loads
        self.full_load = self._kernel.full_load

    def make_resident(self, rows: Any) -> Resident:
        if self._round_rows is None:
            return Resident(rows)
        try:
            rounded = cupy.empty((len(rows), self._plan.rounded_words), np.uint32)
        except MemoryError:  # the kernel then rounds them each time, to the same bits
            return Resident(rows)
        shape = self._plan.shape
        grid = (-(-len(rows) // shape.tile_rows),)
        self._round_rows(grid, (shape.threads,), (rows, np.int64(len(rows)), rounded))
        return Resident(rows, rounded)

    def launch(self, resident: Resident, work: Work) -> None:
        rows = (
            compiling(resident.rows.copy)
            if resident.rows.data.ptr % self._alignment
            else resident.rows
        )
        is_rounded = resident.rounded is not None
        rounded = resident.rounded if is_rounded else self._nothing_rounded
        self._kernel((*self._constants, rows, rounded, np.int32(is_rounded)), work)


class _Cublas:
    """fp32 matrix products through one cuBLAS handle.

    cupy.matmul would obey CUPY_TF32, and make a handle in each of the feed's threads.
    """

    def __init__(self) -> None:
        from cupy.cuda import cublas  # which loads the library

        self._sgemm, self._handle = cublas.sgemm, cublas.create()
        self._one, self._zero = np.ones(1, np.float32), np.zeros(1, np.float32)
        weakref.finalize(self, cublas.destroy, self._handle).atexit = False

    def multiply(self, weight: Any, source: Any, target: Any) -> None:
        """target = weight @ source, on the current stream. All are C-contiguous."""
        (outputs, inputs), batch = weight.shape, source.shape[1]
        # cuBLAS stores by columns, so it sees target.T = source.T @ weight.T.
        self._sgemm(
            *(self._handle, _NOT_TRANSPOSED, _NOT_TRANSPOSED, batch, outputs, inputs),
            *(self._one.ctypes.data, source.data.ptr, batch, weight.data.ptr, inputs),
            *(self._zero.ctypes.data, target.data.ptr, batch),
        )


class LayeredLauncher(Launcher):
    """Runs every call at one batch size, since cuBLAS picks its order of summing by shape."""

    name = LAYERED

    def __init__(self, network: Network, gpu: Gpu) -> None:
        self._multiply = _Cublas().multiply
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
        blocks = min(gpu.multiprocessors, _BATCH_FLOATS // (features * THREADS))
        self.full_load = self.least_load = max(blocks, 1) * THREADS
        self._features = cupy.empty((features, self.full_load), np.float32)
        self._features_free = cupy.cuda.Event(disable_timing=True)

    def launch(self, resident: Resident, work: Work) -> None:
        network, features, offsets = self._network, self._features, self._offsets
        by_row, block = (self.full_load // THREADS,), (THREADS,)
        by_feature = (*by_row, _FEATURE_BLOCKS)
        steps = network.steps if work.want_scores else network.steps[: deciding_buffer(network)]
        result = np.int32(offsets[len(steps)]), np.int32(steps[-1].outputs)
        cupy.cuda.get_current_stream().wait_event(self._features_free)  # callers' streams differ
        for start in map(np.int64, range(0, work.inferences, self.full_load)):
            place = work.row_count, work.first + start, np.int32(network.inputs)
            self._gather(by_feature, block, (resident.rows, *place, features))
            for index, (step, target) in enumerate(zip(steps, offsets[1:], strict=False)):
                if isinstance(step, Dense):
                    source = offsets[step.source]
                    self._multiply(
                        self._weights[step],
                        features[source : source + step.inputs],
                        features[target : target + step.outputs],
                    )
                arguments = (self._constants, self._steps, np.int32(index), features)
                self._run_step(by_feature, block, arguments)
            self._finish(by_row, block, (features, *result, start, *work))
        self._features_free.record()
