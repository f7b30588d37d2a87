"""Launch the fused kernels, in fp32 and on tensor cores. layered.py has the launchers for cuBLAS.

CuPy checks no kernel argument, so each scalar is given as the NumPy type that the kernel declares.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import cupy
import numpy as np

from mpiinfer.backends.cuda import FUSED, TENSOR
from mpiinfer.backends.cuda import plan as fp32
from mpiinfer.backends.cuda import tensor_plan as tensor
from mpiinfer.backends.cuda.plan import Shape
from mpiinfer.backends.cuda.source import NVRTC_OPTIONS
from mpiinfer.backends.cuda.tensor_plan import tensor_kernel
from mpiinfer.devices.discovery import Gpu
from mpiinfer.devices.kernel_cache import compiling
from mpiinfer.model.network import Network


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


def compile_kernel(source: str, name: str) -> Any:
    kernel = cupy.RawKernel(source, name, NVRTC_OPTIONS)
    compiling(kernel.compile)
    return kernel


class _PersistentKernel:
    def __init__(self, source: str, name: str, shape: Shape, shared_bytes: int, gpu: Gpu) -> None:
        self._kernel = compile_kernel(source, name)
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
        self._round_rows = compile_kernel(source, "round_rows") if plan.rounded_words else None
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
