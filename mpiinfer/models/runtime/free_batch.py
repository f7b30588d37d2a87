"""Frees a batch size that an exporter fixed. The result is a guess, which a trial must confirm."""

import math

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from mpiinfer.models.onnx.inputs import GraphInput
from mpiinfer.models.onnx.nodes import constants_of, drop_unneeded
from mpiinfer.models.runtime.analysis import Shapes, fed_by_rows, set_batch, shapes_at

_GROWTH = 7  # the batch at which shapes are compared with the file's, as a multiple
_RECURRENT = ("LSTM", "GRU", "RNN")


def with_free_batch(model: ModelProto, inputs: list[GraphInput]) -> ModelProto:
    freed = ModelProto()
    freed.CopyFrom(model)
    rewriter = _Rewriter(freed, inputs)
    while rewriter.rewrite_what_is_known():
        pass
    set_batch(freed.graph, inputs, 0)
    drop_unneeded(freed.graph)
    return freed


class _Rewriter:
    """A node can be mended once its input is known to grow, which takes those before it mended."""

    def __init__(self, model: ModelProto, inputs: list[GraphInput]) -> None:
        self._model, self._inputs, self._batch = model, inputs, inputs[0].batch
        self._before = shapes_at(model, inputs, self._batch)
        self._fed = fed_by_rows(model.graph)
        self._variable = fed_by_rows(model.graph, stop_at=())
        self._done: set[str] = set()
        self._added: list[NodeProto] = []
        self._count = 0

    def rewrite_what_is_known(self) -> bool:
        graph, count = self._model.graph, self._count
        grown = shapes_at(self._model, self._inputs, _GROWTH * self._batch)
        for index in reversed(range(len(graph.node))):
            node = graph.node[index]
            axes = (self._batch_axis(name, grown) for name in node.input)
            axis = next((each for each in axes if each is not None), None)
            if axis is not None and node.output[0] not in self._done:
                self._done.add(node.output[0])
                self._rewrite(node, axis)
                while self._added:
                    graph.node.insert(index, self._added.pop())
        return self._count > count

    def _batch_axis(self, name: str, grown: Shapes) -> int | None:
        if name not in self._fed:
            return None
        sizes = enumerate(zip(self._before.get(name, ()), grown.get(name, ()), strict=False))
        return next((axis for axis, (old, new) in sizes if new == _GROWTH * old), None)

    def _rewrite(self, node: NodeProto, axis: int) -> None:
        old, new = (self._before.get(names[0], ()) for names in (node.input, node.output))
        fixed = [at for at, name in enumerate(node.input) if name and name not in self._variable]
        if node.op_type == "Reshape" and 1 in fixed and new:
            # The rows stay whole on the first axis that starts where theirs did.
            starts = [n for n in range(len(new)) if math.prod(new[:n]) == math.prod(old[:axis])]
            if fitting := [n for n in starts if new[n] % self._batch == 0]:
                node.input[1] = self._constant([*new[: fitting[0]], -1, *new[fitting[0] + 1 :]])
        elif node.op_type == "Resize" and 3 in fixed and len(new) == len(old):
            node.input[3] = self._with_rows(list(new), axis)
        elif node.op_type == "Concat" or node.op_type in _RECURRENT:  # a class token, or a state
            for at in (at for at in fixed if node.op_type == "Concat" or at > 4):
                shape = self._before.get(node.input[at], ())
                if len(shape) == 3 or (node.op_type == "Concat" and axis < len(shape)):
                    first = self._first_row(node.input[at], axis)
                    sizes = self._with_rows([1] * len(shape), axis)
                    node.input[at] = self._add("Expand", first, sizes)

    def _first_row(self, name: str, axis: int) -> str:
        if self._batch == 1 or name not in constants_of(self._model.graph):
            return name
        return self._add("Gather", name, self._constant([0]), axis=axis)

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
