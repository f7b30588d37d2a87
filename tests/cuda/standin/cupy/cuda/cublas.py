"""cuBLAS's product of the types that it is told, which takes no notice of CUPY_TF32."""

import ctypes as _ctypes
import types as _types

import ml_dtypes as _ml_dtypes
import numpy as _np
import simulated as _machine

from cupy.cuda import runtime as _runtime

_TYPES = {
    _runtime.CUDA_R_32F: _np.float32,
    _runtime.CUDA_R_64F: _np.float64,
    _runtime.CUDA_R_16F: _np.float16,
    _runtime.CUDA_R_16BF: _ml_dtypes.bfloat16,
}


def create():
    _machine.note("cuBLAS handle")
    return _types.SimpleNamespace(device=_machine.current_device())


def destroy(handle):
    del handle.device


def gemmEx(
    handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc,
    computeType, algo,
):  # fmt: skip
    assert handle.device == _machine.current_device(), "the handle is another card's"
    assert (transa, transb, lda, ldb, ldc) == (0, 0, m, k, m)
    sums = (_runtime.CUDA_R_64F, 70) if Atype == _runtime.CUDA_R_64F else (_runtime.CUDA_R_32F, 68)
    assert (Btype, Ctype, computeType, algo) == (Atype, *sums, -1)
    assert [_matrix(each, 1, 1, _TYPES[Ctype]) for each in (alpha, beta)] == [1, 0]
    operands = _matrix(A, m, k, _TYPES[Atype]), _matrix(B, k, n, _TYPES[Btype])
    if Atype != Ctype:
        assert lda % 8 == ldb % 8 == 0, "cuBLAS would leave its fastest kernels unused"
    _machine.multiply(*operands, _matrix(C, m, n, _TYPES[Ctype]), _TYPES[Atype])


def _matrix(address, rows, columns, dtype):
    """cuBLAS stores one by columns."""
    data = (_ctypes.c_char * (rows * columns * _np.dtype(dtype).itemsize)).from_address(address)
    return _np.frombuffer(data, dtype).reshape(columns, rows).T
