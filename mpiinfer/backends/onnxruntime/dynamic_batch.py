"""Frees a batch size that an exporter fixed. The result is a guess, which a trial must confirm."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from mpiinfer.backends.onnxruntime.analysis import fed_by_rows
from mpiinfer.backends.onnxruntime.session import TrialSession, Values
from mpiinfer.importers.onnx.inputs import RECURRENT, GraphInput
from mpiinfer.importers.onnx.nodes import drop_unneeded
from mpiinfer.importers.onnx.shapes import Shapes, set_batch, shapes_at
from mpiinfer.model.fields import Field

_MAX_FOLDED_VALUES = 2**16  # more is a weight
_GROWTH = 7  # the batch at which shapes are compared with the file's, as a multiple


def with_free_batch(model: ModelProto, inputs: list[GraphInput]) -> ModelProto:
    dynamic = ModelProto()
    dynamic.CopyFrom(model)
    rewriter = _Rewriter(dynamic, inputs)
    while rewriter.rewrite_what_is_known():
        pass
    set_batch(dynamic.graph, inputs, 0)
    drop_unneeded(dynamic.graph)
    return dynamic


def with_folded_shapes(
    model: ModelProto, fields: Sequence[Field], rows: Values, batch: int
) -> ModelProto:
    """Constant-fold all that does not depend on the rows' values, so shapes can be inferred."""
    folded = ModelProto()
    folded.CopyFrom(model)
    graph, fed = folded.graph, fed_by_rows(model.graph)
    read = {name for node in graph.node if fed & {*node.output} for name in node.input} - fed
    names = [name for node in graph.node for name in node.output if name and name in read]
    graph.output.extend(ValueInfoProto(name=name) for name in names)
    rows = [each[:1] for each in rows]
    values = TrialSession(folded).run(fields, rows, names, batch) if names else []
    small = {n: v for n, v in zip(names, values, strict=True) if np.size(v) <= _MAX_FOLDED_VALUES}
    for node in graph.node:
        node.input[:] = [f"{name}/folded" if name in small else name for name in node.input]
    for name, value in small.items():
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), f"{name}/folded"))
    del graph.output[len(model.graph.output) :]
    drop_unneeded(graph)
    return folded


class _Place(NamedTuple):
    """Where the rows are in a tensor. In attention an axis may run over tokens, and then rows."""

    axis: int
    outer: int = 1  # the length of what comes before the rows within that axis


class _Rewriter:
    """Works in passes: a node's new shapes are known only once those before it are rewritten."""

    def __init__(self, model: ModelProto, inputs: list[GraphInput]) -> None:
        self._model, self._inputs, self._batch = model, inputs, inputs[0].batch
        self._before = shapes_at(model, inputs, self._batch)
        self._fed = fed_by_rows(model.graph)
        self._variable = fed_by_rows(model.graph, stop_at=())
        self._outer = dict.fromkeys((each.name for each in inputs), 1)  # of each visited tensor
        self._added: list[NodeProto] = []
        self._count = 0

    def rewrite_what_is_known(self) -> bool:
        graph, count_before = self._model.graph, self._count
        grown = shapes_at(self._model, self._inputs, _GROWTH * self._batch)
        stale: set[str] = set()  # their shapes change with what this pass has rewritten
        inserts = []
        for index, node in enumerate(graph.node):
            count = self._count
            place = next(filter(None, (self._place(name, grown) for name in node.input)), None)
            is_ready = stale.isdisjoint(node.input)
            if is_ready and place and node.output[0] not in self._outer:
                self._outer |= dict.fromkeys(node.output, self._rewrite(node, place, grown))
                inserts += [(index, added) for added in self._added]
                self._added = []
            if not is_ready or self._count > count:
                stale.update(filter(None, node.output))
        for index, added in reversed(inserts):
            graph.node.insert(index, added)
        return self._count > count_before

    def _place(self, name: str, grown: Shapes) -> _Place | None:
        sizes = enumerate(zip(self._before.get(name, ()), grown.get(name, ()), strict=False))
        axis = next((axis for axis, (old, new) in sizes if new == _GROWTH * old), None)
        if axis is None or name not in self._fed:
            return None
        return _Place(axis, self._outer.get(name, 1))

    def _rewrite(self, node: NodeProto, place: _Place, grown: Shapes) -> int:
        """Returns the `outer` of the node's outputs."""
        old, new = (self._before.get(names[0], ()) for names in (node.input, node.output))
        fixed = [at for at, name in enumerate(node.input) if name and name not in self._variable]
        axis = place.axis
        if node.op_type == "Reshape":
            places = self._places_after_reshape(math.prod(old[:axis]) * place.outer, new)
            own = None if 1 in fixed else self._place(node.output[0], grown)
            if fitting := [each for each in places if own and each.axis == own.axis]:
                return fitting[0].outer  # it computes its shape, and rightly
            if places:
                axis = places[0].axis
                node.input[1] = self._constant([*new[:axis], -1, *new[axis + 1 :]])
                return places[0].outer
        elif node.op_type == "Resize" and 3 in fixed and len(new) == len(old):
            node.input[3] = self._with_rows(list(new), axis)
        elif node.op_type == "Concat" or node.op_type in RECURRENT:  # a class token, or a state
            for at in (at for at in fixed if node.op_type == "Concat" or at > 4):
                shape = self._before.get(node.input[at], ())
                if len(shape) == len(old):
                    first = self._add("Gather", node.input[at], self._constant([0]), axis=axis)
                    sizes = self._with_rows([1] * len(shape), axis)
                    node.input[at] = self._add("Expand", first, sizes)
        return place.outer

    def _places_after_reshape(self, before: int, shape: tuple[int, ...]) -> list[_Place]:
        """Where rows could lie that have so many values `before` them. The likeliest is first."""
        places = []
        for axis, size in enumerate(shape):
            outer, rest = divmod(before, math.prod(shape[:axis]))
            if not rest and size % (outer * self._batch) == 0:
                places.append(_Place(axis, outer))
        last = len(shape) - 1  # which mostly holds features
        return sorted(places, key=lambda p: (p.axis == last, shape[p.axis] != self._batch, p.outer))

    def _with_rows(self, sizes: list[int], axis: int) -> str:
        """These sizes, but with the number of rows on that axis."""
        first = self._inputs[0]
        rows = self._add(
            "Gather", self._add("Shape", first.name), self._constant([first.axis or 0])
        )
        before, after = (
            [self._constant(p)] if p else [] for p in (sizes[:axis], sizes[axis + 1 :])
        )
        return self._add("Concat", *before, rows, *after, axis=0)

    def _constant(self, values: list[int]) -> str:
        name = self._new_name()
        self._model.graph.initializer.append(numpy_helper.from_array(np.array(values), name))
        return name

    def _add(self, operator: str, *inputs: str, axis: int | None = None) -> str:
        name = self._new_name()
        self._added.append(helper.make_node(operator, inputs, [name], axis=axis))
        return name

    def _new_name(self) -> str:
        self._count += 1
        return f"mpiinfer/batch/{self._count}"
