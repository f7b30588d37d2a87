"""The functions of one value that the kernels know, in plain NumPy.

Each takes the values and two parameters, which most ignore.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Parameters = tuple[float, float]


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))))


# In the order of `Function` in kernels/steps.h.
ACTIVATIONS: dict[str, Callable[[Array, float, float], Array]] = {
    "relu": lambda x, *_: np.maximum(x, 0),
    "leaky_relu": lambda x, slope, _: np.where(x > 0, x, slope * x),
    "elu": lambda x, alpha, _: np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0))),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "tanh": lambda x, *_: np.tanh(x),
    "sigmoid": lambda x, *_: _sigmoid(x),
    "gelu": lambda x, *_: x * (0.5 + 0.5 * _erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x, *_: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "silu": lambda x, *_: x * _sigmoid(x),
    "softplus": lambda x, *_: np.logaddexp(x, 0),
    "sin": lambda x, *_: np.sin(x),
    "cos": lambda x, *_: np.cos(x),
    "exp": lambda x, *_: np.exp(x),
    "log": lambda x, *_: np.log(x),
    "erf": lambda x, *_: _erf(x),
    "sqrt": lambda x, *_: np.sqrt(x),
    "abs": lambda x, *_: np.abs(x),
    "reciprocal": lambda x, *_: 1 / x,
    "positive": lambda x, *_: np.maximum(np.sign(x), 0),
}
