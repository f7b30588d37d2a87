"""Run a network layer by layer through cuBLAS, in fp64 or where no fused kernel can hold it."""

import weakref
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from mpiinfer.backends.cuda import LAYERED
from mpiinfer.backends.cuda.launchers import Launcher, Resident, Work, compile_kernel
from mpiinfer.backends.cuda.source import THREADS, layered_source, rounded_layered_source
from mpiinfer.backends.cuda.tensor_balance import balanced, needs_tiny_operands
from mpiinfer.backends.cuda.tensor_plan import rounded_weights
from mpiinfer.backends.program import buffer_offsets, lower, only_readers, tile_features
from mpiinfer.devices.discovery import Gpu
from mpiinfer.model.network import Floats, Network, deciding_buffer, dense_steps, float_type
from mpiinfer.model.steps import Dense

_BATCH_FLOATS = 2**26  # of all a batch's buffers together
_FEATURE_BLOCKS = 16
_BLOCK = (THREADS,)
_NOT_TRANSPOSED = 0  # CUBLAS_OP_N
_ANY_ALGORITHM = -1  # CUBLAS_GEMM_DEFAULT
_SUM_TYPES = {"fp32": 68, "fp64": 70}  # CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F
_DATA_TYPES = {"fp32": 0, "fp64": 1, "fp16": 2, "bf16": 14}  # CUDA_R_32F, _64F, _16F, _16BF


class _Cublas:
    """Matrix products with sums and results in fp32 or fp64, through one cuBLAS handle.

    cupy.matmul would obey CUPY_TF32, round the sums of 16-bit operands to 16 bits, and make a
    handle in each of the feed's threads.
    """

    def __init__(self, precision: str, sums: str) -> None:
        from cupy.cuda import cublas  # which loads the library

        self._gemm, self._handle = cublas.gemmEx, cublas.create()
        self._type, self._sums = _DATA_TYPES[precision], sums
        self._one, self._zero = np.ones(1, float_type(sums)), np.zeros(1, float_type(sums))
        weakref.finalize(self, cublas.destroy, self._handle).atexit = False

    def multiply(self, weight: Any, source: Any, target: Any) -> None:
        """target = weight @ source, on the current stream. All are C-contiguous."""
        (outputs, inputs), batch = weight.shape, source.shape[1]
        # cuBLAS stores by columns, so it sees target.T = source.T @ weight.T.
        self._gemm(
            *(self._handle, _NOT_TRANSPOSED, _NOT_TRANSPOSED, batch, outputs, inputs),
            *(self._one.ctypes.data, source.data.ptr, self._type, batch),
            *(weight.data.ptr, self._type, inputs),
            *(self._zero.ctypes.data, target.data.ptr, _DATA_TYPES[self._sums], batch),
            *(_SUM_TYPES[self._sums], _ANY_ALGORITHM),
        )


class _BatchLauncher(Launcher):
    """Runs every call at one batch size, since cuBLAS picks its order of summing by shape."""

    name = LAYERED

    def __init__(
        self,
        network: Network,
        gpu: Gpu,
        precision: str,
        source: str,
        pack_dense: Callable[[Dense], Floats],
    ) -> None:
        self._multiply = _Cublas(precision, network.precision).multiply
        self._gather, self._run_step, self._finish = (
            compile_kernel(source, name) for name in ("gather", "run_step", "finish")
        )
        self._network = network
        self._offsets = buffer_offsets(network)
        program = lower(network, self._offsets, pack_dense)
        self._steps = cupy.asarray(program.steps.view(np.int32))
        self._constants = cupy.asarray(program.constants)
        features = tile_features(network, self._offsets)
        blocks = max(min(gpu.multiprocessors, _BATCH_FLOATS // (features * THREADS)), 1)
        self._by_row, self._by_feature = (blocks,), (blocks, _FEATURE_BLOCKS)
        self.full_load = self.least_load = blocks * THREADS
        self._features = cupy.empty((features, self.full_load), float_type(network.precision))
        self._features_free = cupy.cuda.Event(disable_timing=True)

    def launch(self, resident: Resident, work: Work) -> None:
        network, features = self._network, self._features
        count = len(network.steps) if work.want_scores else deciding_buffer(network)
        result = np.int32(self._offsets[count]), np.int32(network.steps[count - 1].outputs)
        cupy.cuda.get_current_stream().wait_event(self._features_free)  # callers' streams differ
        for start in map(np.int64, range(0, work.inferences, self.full_load)):
            place = work.row_count, work.first + start, np.int32(network.inputs)
            self._gather(self._by_feature, _BLOCK, (resident.rows, *place, features))
            self._run_batch(count, resident.rows, start, work)
            self._finish(self._by_row, _BLOCK, (features, *result, start, *work))
        self._features_free.record()

    @abstractmethod
    def _run_batch(self, step_count: int, rows: Any, start: np.int64, work: Work) -> None:
        """Take the gathered batch, of inferences `start` onward, through its first steps."""

    def _buffer(self, number: int, width: int) -> Any:
        return self._features[self._offsets[number] : self._offsets[number] + width]

    def _launch_step(self, index: int) -> None:
        arguments = self._constants, self._steps, np.int32(index), self._features
        self._run_step(self._by_feature, _BLOCK, arguments)


class LayeredLauncher(_BatchLauncher):
    def __init__(self, network: Network, gpu: Gpu) -> None:
        source = layered_source(network.precision)
        super().__init__(network, gpu, network.precision, source, lambda layer: layer.bias)
        distinct = {id(step.weight): step.weight for step in dense_steps(network)}
        copies = {key: cupy.asarray(weight) for key, weight in distinct.items()}
        self._weights = {step: copies[id(step.weight)] for step in dense_steps(network)}

    def _run_batch(self, step_count: int, rows: Any, start: np.int64, work: Work) -> None:
        for index, step in enumerate(self._network.steps[:step_count]):
            if isinstance(step, Dense):
                inputs = self._buffer(step.source, step.inputs)
                self._multiply(self._weights[step], inputs, self._buffer(index + 1, step.outputs))
            self._launch_step(index)


class RoundedLayeredLauncher(_BatchLauncher):
    """With fp16 or bf16 operands, which CuPy holds as plain bits."""

    def __init__(self, network: Network, gpu: Gpu, precision: str) -> None:
        network = balanced(network) if precision == "fp16" else network
        source = rounded_layered_source(network, precision)
        super().__init__(network, gpu, precision, source, lambda s: np.vstack([s.bias, s.weight.T]))
        self._round_inputs = compile_kernel(source, "round_inputs")
        self._redo = compile_kernel(source, "redo")
        self._weights = {}
        for step in dense_steps(network):  # cuBLAS's fastest kernels need lines of 16 bytes
            padded = np.pad(step.weight, ((0, 0), (0, -step.inputs % 8)))
            self._weights[step] = cupy.asarray(rounded_weights(padded, precision).view(np.uint16))
        widest = max(weight.shape[1] for weight in self._weights.values())
        self._operands = cupy.empty((widest, self.full_load), np.uint16)
        self._doubts = cupy.empty(self.full_load // 32, np.uint32)
        steps = network.steps
        self._minds_tiny_rows = [precision == "fp16" and needs_tiny_operands(s) for s in steps]
        # By buffer: whether it stays bare sums, until its one reader rounds it.
        self._is_pending = [
            buffer > 0 and isinstance(steps[buffer - 1], Dense) and is_only_reader
            for buffer, is_only_reader in enumerate([*only_readers(network), False])
        ]

    def _run_batch(self, step_count: int, rows: Any, start: np.int64, work: Work) -> None:
        program, features = (self._constants, self._steps), self._features
        for index, step in enumerate(self._network.steps[:step_count]):
            if isinstance(step, Dense):
                flags = map(
                    np.int32, (index, self._is_pending[index], self._minds_tiny_rows[index])
                )
                arguments = (*program, *flags, features, self._operands)
                self._round_inputs(self._by_feature, _BLOCK, arguments)
                sums = self._buffer(index + 1, step.outputs)
                self._multiply(self._weights[step], self._operands, sums)
            if not self._is_pending[index + 1]:
                self._launch_step(index)
        arguments = (*program, np.int32(step_count), rows, self._doubts, features, start, *work)
        self._redo(self._by_row, _BLOCK, arguments)
