"""The activation functions that the kernels know: one entry each, with its NumPy reference."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Parameters = tuple[float, float]


def _erf(x: Array, *_: float) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _sigmoid(x: Array, *_: float) -> Array:
    return np.asarray(np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))))


@dataclass(frozen=True)
class Activation:
    reference: Callable[[Array, float, float], Array]  # of the values and two parameters
    parameter_count: int = 0
    default: float | None = None  # of its one parameter, as in PyTorch
    names: tuple[str, ...] = ()  # that --activation takes; with none, only a graph can use it
    # How the kernels' approximation errs, for the start-up check to allow.
    error: Literal["relative", "absolute"] | None = "relative"
    error_size: float = 0.0  # where that is more than any step's rounding

    def __call__(self, values: Array, first: float = 0.0, second: float = 0.0) -> Array:
        return self.reference(values, first, second)


def _gelu(x: Array, *_: float) -> Array:
    return np.asarray(x * (0.5 + 0.5 * _erf(x * math.sqrt(0.5))))


def _gelu_tanh(x: Array, *_: float) -> Array:
    return np.asarray(x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)))


def _leaky_relu(x: Array, slope: float, _: float) -> Array:
    return np.where(x > 0, x, slope * x)


def _elu(x: Array, alpha: float, _: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _clip(x: Array, low: float, high: float) -> Array:
    return np.asarray(np.minimum(np.maximum(x, low), high))


def _to_float16(x: Array, *_: float) -> Array:
    with np.errstate(over="ignore"):
        return x.astype(np.float16).astype(x.dtype)


def _to_bfloat16(x: Array, *_: float) -> Array:
    from ml_dtypes import bfloat16

    return x.astype(bfloat16).astype(x.dtype)


def _to_float32(x: Array, *_: float) -> Array:
    with np.errstate(over="ignore"):
        return x.astype(np.float32).astype(x.dtype)


# In the order of `Function` in kernels/steps.h.
ACTIVATIONS = {
    "relu": Activation(lambda x, *_: np.maximum(x, 0), names=("relu",), error=None),
    "leaky_relu": Activation(_leaky_relu, 1, default=0.01, names=("leaky_relu",), error=None),
    "elu": Activation(_elu, 1, default=1.0, names=("elu",)),
    "clip": Activation(_clip, 2, error=None),
    "tanh": Activation(lambda x, *_: np.tanh(x), names=("tanh",)),
    "sigmoid": Activation(_sigmoid, names=("sigmoid", "logistic")),
    "gelu": Activation(_gelu, names=("gelu",), error="absolute"),
    "gelu_tanh": Activation(_gelu_tanh, names=("gelu_tanh",)),
    "silu": Activation(lambda x, *_: x * _sigmoid(x), names=("silu", "swish")),
    "softplus": Activation(lambda x, *_: np.logaddexp(x, 0), names=("softplus",)),
    "sin": Activation(lambda x, *_: np.sin(x), names=("sin", "sine")),
    "cos": Activation(lambda x, *_: np.cos(x)),
    "exp": Activation(lambda x, *_: np.exp(x), names=("exp",)),
    "log": Activation(lambda x, *_: np.log(x)),
    "erf": Activation(_erf, error="absolute"),
    "sqrt": Activation(lambda x, *_: np.sqrt(x)),
    "abs": Activation(lambda x, *_: np.abs(x), error=None),
    "reciprocal": Activation(lambda x, *_: 1 / x),
    "positive": Activation(lambda x, *_: np.maximum(np.sign(x), 0), error=None),
    # These are exact, but an error in their input's last bit can tip them by a whole step.
    "to_float16": Activation(_to_float16, error_size=2**-13),
    "to_bfloat16": Activation(_to_bfloat16, error_size=2**-10),
    "to_float32": Activation(_to_float32, error_size=2**-26),  # only in fp64
    # A clip whose bounds may be infinite, and that takes an infinity as any other value.
    "saturate": Activation(_clip, 2, error=None),
}
