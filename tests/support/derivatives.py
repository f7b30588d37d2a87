"""A graph's Jacobian by the complex step, which is exact, and shares nothing with ours."""

import math

import numpy as np
from onnx import helper, numpy_helper

_STEP = 1e-40


def _erf(z):
    return np.vectorize(math.erf)(z.real) + 2j * z.imag * np.exp(-(z.real**2)) / math.pi**0.5


def _gelu(z, approximate=b"none"):
    smooth = np.tanh((2 / math.pi) ** 0.5 * (z + 0.044715 * z**3))
    return z * (1 + (smooth if approximate == b"tanh" else _erf(z / 2**0.5))) / 2


def _largest(z, axes=None):
    """Values that tie share the slope."""
    ties = z.real == z.real.max(1, keepdims=True)
    slopes = (z.imag * ties).sum(1, keepdims=True) / ties.sum(1, keepdims=True)
    return z.real.max(1, keepdims=True) + 1j * slopes


def _maximum(a, b):
    return np.where(a.real == b.real, (a + b) / 2, np.where(a.real > b.real, a, b))


def _log_softmax(z):
    z = z - z.real.max(1, keepdims=True)
    return z - np.log(np.exp(z).sum(1, keepdims=True))


def _layer_norm(z, gain, bias, epsilon):
    z = z - z.mean(1, keepdims=True)
    return z / np.sqrt((z * z).mean(1, keepdims=True) + epsilon) * gain + bias


_OPERATORS = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Where": np.where},
    **{name: getattr(np, name.lower()) for name in ("Tanh", "Sin", "Cos", "Exp", "Log", "Sqrt")},
    **{"Erf": _erf, "Gelu": _gelu, "ReduceMax": _largest, "Max": _maximum},
    "Identity": lambda z: z,
    "Reciprocal": lambda z: 1 / z,
    "Gemm": lambda z, weight, bias, transB: z @ weight.T + bias,
    "Relu": lambda z: z * (z.real > 0),
    "LeakyRelu": lambda z, alpha: np.where(z.real > 0, z, alpha * z),
    "Elu": lambda z, alpha: np.where(z.real > 0, z, alpha * (np.exp(z) - 1)),
    "Abs": lambda z: z * np.sign(z.real),
    "Clip": lambda z, low, high: np.where(z.real < low, low, np.where(z.real > high, high, z)),
    "Sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "Softplus": lambda z: np.log(1 + np.exp(z)),
    "Min": lambda a, b: -_maximum(-a, -b),
    "Greater": lambda a, b: a.real > b.real,
    "ReduceL1": lambda z, axes: (z * np.sign(z.real)).sum(1, keepdims=True),
    "LogSoftmax": _log_softmax,
    "Softmax": lambda z: np.exp(_log_softmax(z)),
    "LayerNormalization": _layer_norm,
    "BatchNormalization": lambda z, gain, bias, mean, variance, epsilon: (
        (z - mean) / np.sqrt(variance + epsilon) * gain + bias
    ),
    "Gather": lambda z, columns, axis: z[:, columns],
    "Concat": lambda *parts, axis: np.hstack(parts),
}


def exact_jacobian(graph, rows):
    """Shaped (rows, outputs, inputs)."""
    count, width = rows.shape
    values = {each.name: numpy_helper.to_array(each) for each in graph.tensors}
    values["x"] = (rows[:, None] + 1j * _STEP * np.eye(width)).reshape(-1, width)
    for node in graph.nodes:
        options = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        values[node.output[0]] = _OPERATORS[node.op_type](*map(values.get, node.input), **options)
    outputs = np.hstack([values[name] for name in graph.outputs])
    return outputs.imag.reshape(count, width, -1).swapaxes(1, 2) / _STEP


def assert_right_jacobian(found, exact, least=0):
    """`least` is for a Jacobian whose terms may cancel to nothing."""
    assert found.shape == exact.shape
    tolerance = {"float32": 1e-5, "float64": 1e-12}[found.dtype.name]
    assert np.abs(found - exact).max() <= tolerance * np.abs(exact).max(initial=least)
