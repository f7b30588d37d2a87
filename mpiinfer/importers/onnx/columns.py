"""Follows each input column into a graph: which odd values it may hold, and its categories.

A row may hold NaN or an infinity only where the model tests for it, replaces it, or never reads it.
Both runtimes go by this, so neither can hide such a value in a way of its own.

A traced tensor holds a *mark* for each value of a batch of one row: the number of its column, and
in the low bits what has been done to it. Where their places are lost, the marks are just listed.
"""

import math
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from mpiinfer.errors import Refusal
from mpiinfer.importers.builder import Builder
from mpiinfer.importers.onnx import plumbing, sklearn
from mpiinfer.importers.onnx.exactness import COMPARISONS
from mpiinfer.importers.onnx.inputs import GraphInput
from mpiinfer.importers.onnx.nodes import (
    attributes_of,
    constants_of,
    listed,
    names_read_by,
    opset_of,
)
from mpiinfer.importers.onnx.shapes import Shapes, shapes_at
from mpiinfer.importers.onnx.values import Node
from mpiinfer.model.fields import Field
from mpiinfer.support.textfiles import MISSING

_MOVE = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat"}
_MOVE |= {"Gather", "Slice", "Split", "ArrayFeatureExtractor"}
_ARITHMETIC = ("Scaler", "Neg", "Add", "Sub", "Mul", "Div")
_KEEP_NAN = ("Abs", "Log", "Exp", "Sqrt", "Clip", "Max", "Min")
_ENCODERS = {"OneHotEncoder": "cats_", "CategoryMapper": "cats_", "LabelEncoder": "keys_"}
_WORDS_FOR_MISSING = ("", "nan", "<NA>", "None")  # as a learned gap is exported, likeliest first
_AS_GOOD_AS_INFINITE = 1e30

# The bits of a mark. The first three say that a value can no longer be that.
# _CURVED says that a kernel has made NaN of any infinity, which no bound can then replace.
_NAN, _LOW, _HIGH, _SCALED, _CURVED = 1, 2, 4, 8, 16
_INFINITE, _ODD, _BITS = _LOW | _HIGH, _NAN | _LOW | _HIGH, 5


class _Trace(NamedTuple):
    marks: NDArray[np.int64]
    is_lost: bool = False

    @property
    def columns(self) -> NDArray[np.int64]:
        return self.marks.ravel() >> _BITS

    def marked(self, bits: int) -> "_Trace":
        return _Trace(self.marks | bits, self.is_lost)


class Columns(NamedTuple):
    fields: tuple[Field, ...]
    has_tests: bool  # whether the model asks if a value is NaN or infinite


def trace_columns(model: ModelProto, inputs: list[GraphInput]) -> Columns:
    tracer = _Tracer(model, inputs)
    fields, first = [], 0
    for each in inputs:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(each.elem_type))
        fields.append(tracer.field(each, dtype, range(first, first := first + each.size)))
    return Columns(tuple(fields), bool(tracer.tested.any()))


class _Tracer:
    def __init__(self, model: ModelProto, inputs: list[GraphInput]) -> None:
        self._constants, self._opset = constants_of(model.graph), opset_of(model)
        self._model, self._inputs = model, inputs
        self._traces: dict[str, _Trace] = {}
        width = 0
        for each in inputs:
            marks = np.arange(width, width := width + each.size).reshape(each.shape) << _BITS
            marks = marks if each.axis is None else np.expand_dims(marks, each.axis)
            self._traces[each.name] = _Trace(np.asarray(marks))
        # By column: the odd values that the model asks about, and those that it might hide.
        self.tested, self._exposed = np.zeros((2, width), np.uint8)
        self._is_read = np.zeros(width, bool)
        self._markers: dict[int, Any] = {}  # a whole number or a word that an imputer replaces
        self._categories: defaultdict[int, dict[Any, None]] = defaultdict(dict)
        self._encoded: set[int] = set()
        for node in model.graph.node:
            self._visit(node)
        for output in model.graph.output:
            if trace := self._traces.get(output.name):
                self._is_read[trace.columns] = True
                self._expose(trace, _ODD)

    @cached_property
    def _shapes(self) -> Shapes:
        return shapes_at(self._model, self._inputs, self._inputs[0].batch or 1)

    def field(self, given: GraphInput, dtype: np.dtype[Any], columns: range) -> Field:
        is_text, own = dtype.kind == "O", slice(columns.start, columns.stop)
        categories = {
            column - own.start: known
            for column, values in self._categories.items()
            if column in columns
            if (known := tuple(value for value in values if isinstance(value, str) == is_text))
        }
        taken = (self.tested | ~self._exposed)[own] * (dtype.kind == "f")
        nan, low, high = (np.flatnonzero(taken & bit).tolist() for bit in (_NAN, _LOW, _HIGH))
        placeholders: dict[int, Any] = dict.fromkeys(nan, math.nan)
        if dtype.kind != "f":
            unread = np.flatnonzero(~self._is_read[own]).tolist()
            placeholders = dict.fromkeys(unread, "" if is_text else 0) | {
                column - own.start: marker
                for column, marker in self._markers.items()
                if column in columns and isinstance(marker, str) == is_text
            }
        encoded = frozenset(place for place in categories if own.start + place in self._encoded)
        infinities = tuple(low), tuple(high)
        return Field(
            given.name,
            dtype,
            given.shape,
            given.axis,
            placeholders,
            categories,
            encoded,
            infinities,
        )

    def _visit(self, node: NodeProto) -> None:
        traces = [self._traces[name] for name in names_read_by([node]) if name in self._traces]
        if not traces or node.op_type in ("Shape", "Size"):
            return
        trace = traces[0]
        if len(traces) > 1:
            trace = _Trace(np.concatenate([each.marks.ravel() for each in traces]), True)
        if trace.is_lost:  # or each sum of a tensor and itself would double the list
            trace = _Trace(np.unique(trace.marks), True)
        moves_all = node.op_type == "Concat" or self._traces.keys().isdisjoint(node.input[1:])
        if node.op_type in _MOVE and moves_all:
            self._traces.update(zip(node.output, self._moved(node, trace), strict=False))
            return
        self._is_read[trace.columns] = True
        if result := self._computed(node, trace, len(traces) > 1):
            is_lost = result.is_lost or not self._keeps_shape(node, result)
            self._traces[node.output[0]] = _Trace(result.marks, is_lost)

    def _computed(self, node: NodeProto, trace: _Trace, has_several: bool) -> _Trace | None:
        """Note what the node does with odd values. Returns its output's trace, if they go on."""
        kind, settings = node.op_type, attributes_of(node)
        if tested := self._tested_by(node):
            self.tested[trace.columns] |= 0 if trace.is_lost else tested
            return None
        if kind.startswith("TreeEnsemble"):
            self._expose(trace, _INFINITE if self._knows_where_nan_goes(node) else _ODD)
            return None
        if kind == "Imputer":
            if "imputed_value_int64s" in settings:
                marker = settings.get("replaced_value_int64", 0)
                self._markers |= dict.fromkeys(trace.columns.tolist(), marker)
            replaced = str(settings.get("replaced_value_float"))
            return trace.marked({"nan": _NAN, "-inf": _LOW, "inf": _HIGH}.get(replaced, 0))
        if kind in ("Clip", "Max", "Min") and not has_several and (sides := self._bounded_by(node)):
            return _Trace(trace.marks | sides * (trace.marks & _CURVED == 0), trace.is_lost)
        if kind == "Where" or settings.get("to") in (TensorProto.FLOAT, TensorProto.DOUBLE):
            return trace
        if kind in (*_ARITHMETIC, *_KEEP_NAN) or settings.get("to") in plumbing.FLOAT_TYPES:
            is_linear = kind in _ARITHMETIC and not (
                kind == "Div" and node.input[1] in self._traces
            )
            bits = _SCALED if is_linear and not has_several else _SCALED | _CURVED
            marks = trace.marks  # its sign may change, so a bound on one side says no more
            marks = np.where(marks & _INFINITE == _INFINITE, marks, marks & ~_INFINITE)
            return _Trace(marks | bits, trace.is_lost)
        self._expose(trace, _ODD)
        if kind in _ENCODERS:
            self._note_categories(node, trace)
        return trace.marked(_NAN) if kind == "Cast" else None

    def _expose(self, trace: _Trace, values: int) -> None:
        marks = trace.marks.ravel()
        is_unclear = (marks & _SCALED != 0) & (marks & _INFINITE != _INFINITE)
        possible = (~marks | is_unclear * _INFINITE) & values
        for bit in (_NAN, _LOW, _HIGH):
            self._exposed[trace.columns[possible & bit != 0]] |= bit

    def _tested_by(self, node: NodeProto) -> int:
        if node.op_type == "IsNaN" or (node.op_type == "Equal" and node.input[0] == node.input[1]):
            return _NAN
        if node.op_type in COMPARISONS:
            size = max(abs(self._scalar(name) or 0) for name in node.input)
            return _ODD if size == math.inf else _INFINITE * (size >= _AS_GOOD_AS_INFINITE)
        return _INFINITE * (node.op_type == "IsInf")

    def _bounded_by(self, node: NodeProto) -> int:
        """The sides on which one finite number limits the traced values."""
        bounds = [self._scalar(name) for name in node.input if name not in self._traces]
        sides = [_LOW if node.op_type == "Max" else _HIGH] * len(bounds)
        if node.op_type == "Clip":
            settings, sides = attributes_of(node), [_LOW, _HIGH]
            bounds = bounds or [settings.get("min"), settings.get("max")]
        given = [name for name in node.input if name and name not in self._traces]
        if any(self._scalar(name) is None for name in given):
            return 0
        pairs = zip(sides, bounds, strict=False)
        return sum({side for side, bound in pairs if bound is not None and math.isfinite(bound)})

    def _scalar(self, name: str) -> float | None:
        tensor = self._constants.get(name)
        if tensor and math.prod(tensor.dims) == 1 and tensor.data_type in plumbing.FLOAT_TYPES:
            return float(numpy_helper.to_array(tensor).item())
        return None

    def _knows_where_nan_goes(self, node: NodeProto) -> bool:
        """skl2onnx writes 0 throughout for scikit-learn's trees, whichever way they learned."""
        ways = listed(node, "nodes_missing_value_tracks_true")
        return any(ways) or self._model.producer_name != "skl2onnx"

    def _keeps_shape(self, node: NodeProto, trace: _Trace) -> bool:
        if node.op_type == "Where":  # as an imputer of text has it
            return True
        others = [self._constants.get(n) for n in node.input if n and n not in self._traces]
        with suppress(ValueError):
            shapes, own = [tuple(each.dims) for each in others if each], trace.marks.shape
            return all(others) and np.broadcast_shapes(own, *shapes) == own
        return False

    def _moved(self, node: NodeProto, trace: _Trace) -> list[_Trace]:
        """The operators of the fused importer move the marks as they do any constant."""
        if node.op_type == "Reshape" and not trace.is_lost:
            shape = self._shapes.get(node.output[0], (0,))
            if math.prod(shape) == trace.marks.size:
                return [_Trace(trace.marks.reshape(shape))]
        operands = [self._traces.get(name, self._constants.get(name)) for name in node.input]
        is_known = all(
            not value.is_lost if isinstance(value, _Trace) else (value and at) or not name
            for at, (name, value) in enumerate(zip(node.input, operands, strict=True))
        ) and not (node.op_type == "Concat" and self._constants.keys() & {*node.input})
        if is_known:
            arrays = [
                v.marks if isinstance(v, _Trace) else v and numpy_helper.to_array(v)
                for v in operands
            ]
            given = Node(arrays, attributes_of(node), len(node.output), self._opset, 1, Builder(1))
            with suppress(Refusal, ValueError, LookupError, TypeError):
                moved = (plumbing.OPERATORS | sklearn.OPERATORS)[node.op_type](given)
                return list(map(_Trace, moved if isinstance(moved, tuple) else (moved,)))
        return [_Trace(trace.marks.ravel(), True)] * len(node.output)

    def _note_categories(self, node: NodeProto, trace: _Trace) -> None:
        values = listed(node, _ENCODERS[node.op_type])
        # skl2onnx imputes text through an encoder that knows the missing word alone.
        is_imputer = len(values) == 1 and node.op_type == "LabelEncoder"
        words = MISSING if is_imputer else _WORDS_FOR_MISSING
        marker = next((word for word in words if word in values), None)
        for mark in set(trace.marks.ravel().tolist()):
            self._categories[column := mark >> _BITS] |= dict.fromkeys(values)
            if marker is not None:
                self._markers.setdefault(column, marker)
            if not (is_imputer or trace.is_lost or mark & (_SCALED | _INFINITE)):
                self._encoded.add(column)
