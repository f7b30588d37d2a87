"""The .mpiinfer file: a fused network for the C library, and a model for any job.

docs/formats.md lays it out. kernels/cpu/model_file.cpp alone judges whether one is sound.
"""

import json
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpiinfer.config import ModelFile
from mpiinfer.errors import Refusal
from mpiinfer.importers.limits import require_small_file
from mpiinfer.model.activations import Array
from mpiinfer.model.fields import Field
from mpiinfer.model.network import Network, deciding_buffer, float_type, weight_owners
from mpiinfer.model.steps import (
    COMBINATIONS,
    FUNCTIONS,
    OPERATIONS,
    Activate,
    Combine,
    Dense,
    Normalise,
    Pick,
    Reduce,
    Scale,
    Softmax,
    Step,
    step_codes,
)
from mpiinfer.support.resources import native

_MAGIC = b"\x89MPIINF\n"
_FORMAT_1_FUNCTIONS = FUNCTIONS[: FUNCTIONS.index("to_bfloat16") + 1]
_START = struct.Struct("<8sII")  # the magic, the version, and the checksum of all that follows
_COUNTS = struct.Struct("<Q4i")  # the file's size, inputs, steps, the class buffer, and probes
_STEP = struct.Struct("<5i2d")  # operation, function, source, other, outputs, and two parameters
_PRECISION = struct.Struct("<i")  # from format 2 on: whether it is fp64
_TEXT_SIZE = struct.Struct("<I")


@dataclass(frozen=True)
class Probe:
    """A row with its float64 scores. The lists are for fp32, bf16 and, in an fp64 file, fp64."""

    row: Array
    scores: Array
    allowed_errors: Sequence[Array]  # infinite where the row proves nothing
    labels: Sequence[int]  # -1 where rounding may decide it


def encode_exported(
    network: Network,
    probes: Sequence[Probe],
    derived: tuple[Network, Sequence[Probe]] | None = None,
) -> bytes:
    """`derived` is the same network with its Jacobian, and that one's probes."""
    is_fp64 = network.precision == "fp64"
    functions = {getattr(step, "activation", None) for step in network.steps}
    # The older format where it will do, so that a program with an older library can load it.
    version = 2 if is_fp64 or derived or not functions.issubset(_FORMAT_1_FUNCTIONS) else 1
    parts = [_PRECISION.pack(is_fp64)] if version > 1 else []
    parts += _program_parts(network, probes)
    about = {
        "output_names": network.output_names,
        "row_shape": network.row_shape,
        "input_sizes": network.tensor_sizes,
        "output_sizes": network.output_sizes,
        "notes": network.notes,
        "feature_names": network.feature_names,
        "input_types": [each.dtype.name for each in network.fields],
    }
    for text in (*network.labels, json.dumps(about)):
        parts += [_TEXT_SIZE.pack(len(text.encode())), text.encode()]
    if derived:
        larger, own_probes = derived
        assert larger.jacobian
        wrt = larger.jacobian.wrt
        head = [len(wrt), *wrt, len(larger.steps), deciding_buffer(larger), len(own_probes)]
        parts += [_bytes(head, "<i4"), *_program_parts(larger, own_probes)]
    size = _START.size + _COUNTS.size + sum(map(len, parts))
    counts = network.inputs, len(network.steps), network.class_buffer or 0, len(probes)
    body = b"".join([_COUNTS.pack(size, *counts), *parts])
    return _START.pack(_MAGIC, version, zlib.crc32(body)) + body


def require_loadable(content: bytes) -> None:
    """Refuse what the C library would refuse, in its words."""
    if problem := native().model_file_problem(content):
        raise Refusal(problem)


def read_exported(file: ModelFile) -> Network:
    """The plain network. Its Jacobian, if a job wants that, is derived anew."""
    require_small_file(path := file.path)
    content = path.read_bytes()
    require_loadable(content)
    cursor = _Cursor(content)
    _, version, _ = cursor.record(_START)
    _, inputs, step_count, class_buffer, probe_count = cursor.record(_COUNTS)
    is_float64 = version > 1 and cursor.record(_PRECISION) == (1,)
    precision = "fp64" if is_float64 else "fp32"
    steps: list[Step] = []
    widths = [inputs]
    for _ in range(step_count):
        steps.append(_read_step(cursor, widths, float_type(precision).str))
        widths.append(steps[-1].outputs)
    allowances = 3 if is_float64 else 2
    cursor.take(probe_count * (4 * inputs + 8 * widths[-1] + allowances * (8 * widths[-1] + 4)))
    try:
        labels = tuple(cursor.text() for _ in range(widths[class_buffer or -1]))
        about = _names(json.loads(cursor.text()), inputs, widths[-1])
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise Refusal("it is damaged: its names cannot be read; export the model again") from None
    about |= {"precision": precision, "is_float64": is_float64}
    return Network(inputs, tuple(steps), labels, class_buffer or None, **about)


def _bytes(values: Any, dtype: str) -> bytes:
    return np.asarray(values, dtype).tobytes()


def _program_parts(network: Network, probes: Sequence[Probe]) -> Iterator[bytes]:
    real = float_type(network.precision).str
    for index, (step, owner) in enumerate(zip(network.steps, weight_owners(network), strict=True)):
        operation, function, a, b = step_codes(step)
        yield _STEP.pack(operation, function, step.sources[0], step.sources[-1], step.outputs, a, b)
        if network.jacobian and isinstance(step, Dense):
            yield _bytes(owner, "<i4")
        if owner == index:
            yield from _constants(step, real)
    for probe in probes:
        yield from (_bytes(probe.row, "<f4"), _bytes(probe.scores, "<f8"))
        for errors, label in zip(probe.allowed_errors, probe.labels, strict=True):
            yield from (_bytes(errors, "<f8"), _bytes(label, "<i4"))


def _constants(step: Step, real: str) -> Iterator[bytes]:
    if isinstance(step, Dense):
        yield from (_bytes(step.bias, real), _bytes(step.weight, real))
    elif isinstance(step, Scale):
        yield _bytes([step.centre, step.factor, step.shift], real)
    elif isinstance(step, Pick):
        yield _bytes([np.take(step.sources, step.choices), step.columns], "<i4")


class _Cursor:
    def __init__(self, content: bytes) -> None:
        self._rest = memoryview(content)

    def take(self, size: int) -> memoryview:
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def record(self, layout: struct.Struct) -> tuple[Any, ...]:
        return layout.unpack(self.take(layout.size))

    def array(self, dtype: str, lines: int, width: int) -> Array:
        size = np.dtype(dtype).itemsize * lines * width
        return np.frombuffer(self.take(size), dtype).reshape(lines, width).copy()

    def text(self) -> str:
        return str(self.take(*self.record(_TEXT_SIZE)), "utf-8")


def _read_step(cursor: _Cursor, widths: list[int], real: str) -> Step:
    code, function_code, source, other, outputs, a, b = cursor.record(_STEP)
    operation, function = OPERATIONS[code], FUNCTIONS[function_code]
    if operation == "dense":
        (bias,) = cursor.array(real, 1, outputs)
        return Dense(source, cursor.array(real, outputs, widths[source]), bias, function, (a, b))
    if function:
        return Activate(source, outputs, function, (a, b))
    if operation == "scale":
        return Scale(source, *cursor.array(real, 3, outputs))
    if operation == "pick":
        buffers, columns = cursor.array("<i4", 2, outputs).astype(int)
        sources, choices = np.unique(buffers, return_inverse=True)
        return Pick(tuple(sources.tolist()), choices, columns)
    if operation in COMBINATIONS:
        return Combine((source, other), outputs, operation)
    if operation in ("sum", "largest"):
        return Reduce(source, "sum" if operation == "sum" else "largest")
    if operation == "normalise":
        return Normalise(source, outputs, a)
    return Softmax(source, outputs, operation == "log_softmax")


def _names(about: Any, inputs: int, outputs: int) -> dict[str, Any]:
    def sizes(key: str, total: int) -> dict[str, int]:
        found = {name: int(size) for name, size in about[key].items()}
        if found and (sum(found.values()) != total or min(found.values()) < 1):
            raise ValueError(key)
        return found

    if len(about["output_names"]) != outputs:
        raise ValueError("output_names")
    input_sizes, row_shape = sizes("input_sizes", inputs), tuple(map(int, about["row_shape"]))
    # The first release wrote neither of these.
    feature_names, types = (about.get(key, []) for key in ("feature_names", "input_types"))
    if len(feature_names) not in (0, inputs):
        raise ValueError("feature_names")
    fields = tuple(
        Field(name, np.dtype(kind), row_shape or (size,), 0)
        for (name, size), kind in zip(input_sizes.items(), types, strict=bool(types))
    )
    if any(each.dtype.kind not in "biuf" for each in fields):
        raise ValueError("input_types")
    return {
        "output_names": tuple(map(str, about["output_names"])),
        "row_shape": row_shape,
        "tensor_sizes": input_sizes,
        "feature_names": tuple(map(str, feature_names)),
        "fields": fields,
        "output_sizes": sizes("output_sizes", outputs),
        "notes": tuple(map(str, about["notes"])),
    }
