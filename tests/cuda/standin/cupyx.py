"""A stand-in for CuPy's extras."""

import numpy as _np
import simulated as _machine


def empty_pinned(shape, dtype):
    _machine.current_device()  # pinning opens a context
    array = _np.empty(shape, dtype)
    array.reshape(-1).view(_np.uint8).fill(0xFD)
    _machine.pinned[array.ctypes.data] = array
    return array
