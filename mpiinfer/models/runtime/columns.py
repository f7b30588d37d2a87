"""Follows each input column into a graph: which may be missing, and what categories each has.

A traced tensor holds the numbers of the columns that its values come from, for a batch of one row.
Where their places are lost, it is a set of those numbers, and all that follows holds for them all.
"""

import math
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from mpiinfer.graph import Field
from mpiinfer.models.builder import Builder
from mpiinfer.models.limits import Refusal
from mpiinfer.models.onnx import plumbing, sklearn
from mpiinfer.models.onnx.inputs import GraphInput
from mpiinfer.models.onnx.nodes import attributes_of, constants_of, listed, names_read_by, opset_of
from mpiinfer.models.onnx.values import Node
from mpiinfer.models.runtime.analysis import Shapes, shapes_at
from mpiinfer.textfiles import MISSING

Trace = NDArray[Any] | set[int]

_MOVE = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat"}
_MOVE |= {"Gather", "Slice", "Split", "ArrayFeatureExtractor"}
_KEEP_NAN = ("Scaler", "Neg", "Abs", "Log", "Exp", "Sqrt", "Add", "Sub", "Mul", "Div", "Where")
_ENCODERS = {"OneHotEncoder": "cats_", "CategoryMapper": "cats_", "LabelEncoder": "keys_"}
_TAKE_NAN = ("Imputer", "IsNaN", "Equal", "TreeEnsemble")
_WORDS_FOR_MISSING = ("", "nan")  # "NA" and "None" may as well be real categories


def trace_fields(model: ModelProto, inputs: list[GraphInput]) -> tuple[Field, ...]:
    tracer = _Tracer(model, inputs)
    kinds = (*_TAKE_NAN, *_ENCODERS)
    if any(node.op_type.startswith(kinds) for node in model.graph.node):
        for node in model.graph.node:
            tracer.visit(node)
    read = names_read_by(model.graph.node) | {output.name for output in model.graph.output}
    fields, first = [], 0
    for each in inputs:
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(each.elem_type))
        if dtype.kind not in "biufO" or (dtype.itemsize, dtype.kind) == (1, "f"):
            raise Refusal(f"input {each.name[:60]!r} takes {dtype}; export it for float32")
        columns = range(first, first := first + each.size)
        placeholders, categories = tracer.findings(columns, dtype)
        if each.name not in read:  # so nothing can go wrong for want of it
            placeholders = dict.fromkeys(range(each.size), "" if dtype.kind == "O" else 0)
        fields.append(Field(each.name, dtype, each.shape, each.axis, placeholders, categories))
    return tuple(fields)


class _Tracer:
    def __init__(self, model: ModelProto, inputs: list[GraphInput]) -> None:
        self._constants, self._opset = constants_of(model.graph), opset_of(model)
        self._model, self._inputs = model, inputs
        self._traces: dict[str, Trace] = {}
        self._width = 0  # a column's number is raised by this once it can no longer be NaN
        for each in inputs:
            numbers = self._width + np.arange(each.size).reshape(each.shape)
            is_single = each.axis is None
            self._traces[each.name] = (
                numbers if is_single else np.expand_dims(numbers, each.axis or 0)
            )
            self._width += each.size
        self._tested: set[int] = set()  # the model asks whether these are NaN
        self._filled: set[int] = set()  # these reach an imputer or a tree
        self._exposed: set[int] = set()  # and these something that could hide a NaN
        self._markers: dict[int, Any] = {}  # a whole number or a word that an imputer replaces
        self._categories: defaultdict[int, dict[Any, None]] = defaultdict(dict)

    @cached_property
    def _shapes(self) -> Shapes:
        return shapes_at(self._model, self._inputs, self._inputs[0].batch or 1)

    def findings(
        self, columns: range, dtype: np.dtype[Any]
    ) -> tuple[dict[int, Any], dict[int, tuple[Any, ...]]]:
        """A field's placeholders and categories."""
        is_text = dtype.kind == "O"
        categories = {
            column - columns.start: own
            for column, values in self._categories.items()
            if column in columns
            if (own := tuple(value for value in values if isinstance(value, str) == is_text))
        }
        marked = {c: v for c, v in self._markers.items() if isinstance(v, str) == is_text}
        if dtype.kind == "f":
            marked = dict.fromkeys(self._tested | (self._filled - self._exposed), math.nan)
        return {c - columns.start: v for c, v in marked.items() if c in columns}, categories

    def visit(self, node: NodeProto) -> None:
        traces = [self._traces[name] for name in names_read_by([node]) if name in self._traces]
        kind, settings = node.op_type, attributes_of(node)
        if not traces or kind in ("Shape", "Size"):
            return
        numbers = set().union(*map(_as_set, traces))
        alone = traces[0] if len(traces) == 1 else numbers
        result: Trace | None = None
        if kind in _MOVE and (kind == "Concat" or self._traces.keys().isdisjoint(node.input[1:])):
            self._traces.update(zip(node.output, self._moved(node, numbers), strict=False))
        elif kind == "IsNaN" or (kind == "Equal" and node.input[0] == node.input[1]):
            (self._filled if isinstance(alone, set) else self._tested).update(numbers)
        elif kind.startswith("TreeEnsemble"):
            self._filled |= numbers
        elif kind == "Imputer" and math.isnan(settings.get("replaced_value_float", 0)):
            self._filled |= numbers
            result = self._without_nan(alone)
        elif kind == "Imputer":
            if "imputed_value_int64s" in settings:
                self._markers |= dict.fromkeys(numbers, settings.get("replaced_value_int64", 0))
            result = alone
        elif kind in _KEEP_NAN or settings.get("to") in plumbing.FLOAT_TYPES:
            result = alone if self._keeps_shape(node, alone) else numbers
        else:
            self._exposed |= numbers
            if kind in _ENCODERS:
                self._note_categories(node, numbers)
            result = self._without_nan(alone) if kind == "Cast" else None
        if result is not None:
            self._traces[node.output[0]] = result

    def _without_nan(self, trace: Trace) -> Trace:
        if isinstance(trace, set):
            return {number % self._width + self._width for number in trace}
        return np.asarray(trace % self._width + self._width)

    def _keeps_shape(self, node: NodeProto, trace: Trace) -> bool:
        if isinstance(trace, set) or node.op_type == "Where":
            return node.op_type == "Where"  # as an imputer of text has it
        others = [self._constants.get(name) for name in node.input if name not in self._traces]
        with suppress(ValueError):
            shapes = [tuple(each.dims) for each in others if each]
            return all(others) and np.broadcast_shapes(trace.shape, *shapes) == trace.shape
        return False

    def _moved(self, node: NodeProto, numbers: set[int]) -> tuple[Trace, ...]:
        """The operators of the fused importer move these numbers as they do any constant."""
        operands = [self._traces.get(name, self._constants.get(name)) for name in node.input]
        first, shape = operands[0], self._shapes.get(node.output[0], (0,))
        if (
            node.op_type == "Reshape"
            and isinstance(first, np.ndarray)
            and math.prod(shape) == first.size
        ):
            return (first.reshape(shape),)
        is_known = all(
            isinstance(value, np.ndarray) or (isinstance(value, TensorProto) and at) or not name
            for at, (name, value) in enumerate(zip(node.input, operands, strict=True))
        ) and not (node.op_type == "Concat" and self._constants.keys() & {*node.input})
        if is_known:
            arrays = [
                numpy_helper.to_array(v) if isinstance(v, TensorProto) else v for v in operands
            ]
            given = Node(arrays, attributes_of(node), len(node.output), self._opset, 1, Builder(1))
            with suppress(Refusal, ValueError, LookupError, TypeError):
                moved = (plumbing.OPERATORS | sklearn.OPERATORS)[node.op_type](given)
                return moved if isinstance(moved, tuple) else (moved,)
        return (numbers,) * len(node.output)

    def _note_categories(self, node: NodeProto, numbers: set[int]) -> None:
        values = listed(node, _ENCODERS[node.op_type])
        # skl2onnx imputes text through an encoder that knows the missing word alone.
        words = MISSING if len(values) == 1 else _WORDS_FOR_MISSING
        marker = next((word for word in words if word in values), None)
        for column in (number % self._width for number in numbers):
            self._categories[column] |= dict.fromkeys(values)
            if marker is not None:
                self._markers.setdefault(column, marker)


def _as_set(trace: Trace) -> set[int]:
    return trace if isinstance(trace, set) else set(trace.ravel().tolist())
