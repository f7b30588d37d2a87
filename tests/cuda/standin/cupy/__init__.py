"""A strict stand-in for CuPy: it has only what mpiinfer uses, and refuses what would go wrong
silently on a card. test_real_cupy.py holds every public name here to the real CuPy's signature.
"""

import os as _os
import types as _types

import numpy as _np
import simulated as _machine

from cupy import cuda as cuda

__version__ = "14.0+standin"
_DEFAULT_SHARED_LIMIT = 48 * 1024


class ndarray:
    @classmethod
    def _of(cls, values):
        if values.nbytes > _machine.current_card()["memory"]:
            raise MemoryError(f"Out of memory allocating {values.nbytes:,} bytes")
        array = cls()
        array._values, array._device = values, _machine.current_device()
        return array

    def _on_current_device(self):
        assert self._device == _machine.current_device(), "the array is on another card"
        return self._values

    def _matching(self, host):
        assert type(host) is _np.ndarray
        assert host.flags.c_contiguous
        assert (host.shape, host.dtype) == (self._values.shape, self._values.dtype)
        return host

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    @property
    def shape(self):
        return self._values.shape

    @property
    def dtype(self):
        return self._values.dtype

    @property
    def flags(self):
        return self._values.flags

    @property
    def data(self):
        return _types.SimpleNamespace(ptr=self._values.ctypes.data)

    @property
    def T(self):
        return ndarray._of(self._on_current_device().T)

    def __len__(self):
        return len(self._values)

    def __dlpack_device__(self):
        return 2, self._device

    def __getitem__(self, key):
        assert all(type(each) is slice for each in (key if type(key) is tuple else [key]))
        return ndarray._of(self._on_current_device()[key])

    def reshape(self, *shape):
        return ndarray._of(self._on_current_device().reshape(*shape))

    def copy(self):
        values, source = _np.empty(self.shape, self.dtype), self._on_current_device()
        _machine.submit(lambda: _np.copyto(values, source))
        return ndarray._of(values)

    def set(self, arr):
        values, source = self._on_current_device(), self._matching(arr)
        if not _machine.is_pinned(source.ctypes.data):
            _machine.note("unpinned copy")
            source = source.copy()  # CUDA has read it when the call returns
        _machine.submit(lambda: _np.copyto(values, source))

    def get(self, *, out=None, blocking=True):
        values = self._on_current_device()
        out = _np.empty(self.shape, self.dtype) if out is None else self._matching(out)
        _machine.submit(lambda: _np.copyto(out, values))
        if blocking or not _machine.is_pinned(out.ctypes.data):
            cuda.get_current_stream().synchronize()
        return out


def empty(shape, dtype):
    values = _np.empty(shape, dtype)
    values.view(_np.uint8).fill(0xFE)
    return ndarray._of(values)


def zeros(shape, dtype):
    array = empty(shape, dtype)
    _machine.submit(lambda: array._values.fill(0))
    return array


def asarray(a):
    assert a.flags.c_contiguous, "a kernel ignores strides"
    return ndarray._of(a.copy())


def ascontiguousarray(a, dtype):
    return ndarray._of(_np.ascontiguousarray(a._on_current_device(), dtype))


def copyto(dst, src):
    _machine.use_kernel_cache("copy")
    target, source = dst._on_current_device(), src._on_current_device()
    _machine.submit(lambda: _np.copyto(target, source, "safe"))


def may_share_memory(a, b):
    return _np.may_share_memory(a._values, b._values)


def from_dlpack(array):
    return array.__dlpack__()


def matmul(x1, x2, *, out):
    is_short = _os.environ.get("CUPY_TF32") == "1"  # which has the 11 bits of fp16
    arrays = (array._on_current_device() for array in (x1, x2, out))
    _machine.multiply(*arrays, _np.float16 if is_short else _np.float32)
    return out


class RawKernel:
    def __init__(self, code, name, options=()):
        self._code, self._name, self._options = code, name, options
        self._shared_limit = _DEFAULT_SHARED_LIMIT

    def compile(self):
        if _machine.has_fault("compile", self._name):
            raise RuntimeError("NVRTC_ERROR_COMPILATION\nline two of the log")
        _machine.use_kernel_cache(self._name)
        self._executable = _machine.build(self._code, self._options)

    @property
    def num_regs(self):
        return 128

    @property
    def max_dynamic_shared_size_bytes(self):
        return self._shared_limit

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size):
        assert type(size) is int
        assert size <= _machine.current_card()["shared_per_block"], "past the card's limit"
        self._shared_limit = size

    def __call__(self, grid, block, args, *, shared_mem=0):
        assert type(grid) is type(block) is type(args) is tuple
        assert all(type(size) is int and size >= 1 for size in (*grid, *block))
        assert shared_mem <= self._shared_limit, "max_dynamic_shared_size_bytes is too low"
        for argument in args:
            assert isinstance(argument, ndarray | _np.generic), f"untyped argument {argument!r}"
        values = [arg._on_current_device() if isinstance(arg, ndarray) else arg for arg in args]
        assert all(value.flags.c_contiguous for value in values), "a kernel ignores strides"
        if _machine.has_fault("answers", self._name):
            is_packed = self._name == "tensor"
            values[0] = _np.roll(values[0], 1) if is_packed else values[0] * _np.float32(1.001)
        (threads,) = block
        _machine.note("launch")
        launch = self._executable, self._name, (*grid, 1)[:2], threads, shared_mem, values
        _machine.submit(lambda: _machine.launch(*launch))
