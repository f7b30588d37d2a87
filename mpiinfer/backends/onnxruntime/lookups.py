"""On CUDA an index out of range gives zeros or is skipped, so the host must check each one."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, helper

from mpiinfer.errors import DeviceError
from mpiinfer.importers.onnx.nodes import attributes_of, fed_by, title, with_inner_nodes

_BY_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
_BY_TUPLE = ("GatherND", "ScatterND")


class Lookup(NamedTuple):
    """An operator whose indices come from the rows."""

    indices: str
    table_shape: str
    axis: int  # the first that they index
    is_by_tuple: bool

    def is_in_range(self, indices: NDArray[Any], table_shape: NDArray[Any]) -> bool:
        sizes = table_shape[self.axis]
        if self.is_by_tuple:
            sizes = table_shape[self.axis :][: indices.shape[-1]]
        return bool(np.all((indices >= -sizes) & (indices < sizes)))


def show_lookups(graph: GraphProto) -> list[Lookup]:
    """Add what it takes to check them to the graph's outputs."""
    fed, lookups = fed_by(graph, [value.name for value in graph.input], ("Shape", "Size")), []
    for node in [each for each in graph.node if fed.intersection(each.output)]:
        _, *inner = with_inner_nodes([node])
        constants = {each.output[0] for each in inner if each.op_type == "Constant"}
        for each in inner:
            if each.op_type in (*_BY_AXIS, *_BY_TUPLE) and each.input[1] not in constants:
                raise DeviceError(
                    f"{title(each)} lies inside a {node.op_type}, where its indices cannot be "
                    "checked, and on CUDA one that is out of range gives no error"
                )
        if node.op_type in (*_BY_AXIS, *_BY_TUPLE) and node.input[1] in fed:
            settings, shape = attributes_of(node), f"{node.output[0]}/table_shape"
            graph.node.append(helper.make_node("Shape", [node.input[0]], [shape]))
            axis = settings.get("axis", settings.get("batch_dims", 0))
            lookups.append(Lookup(node.input[1], shape, axis, node.op_type in _BY_TUPLE))
    shown = {name for each in lookups for name in (each.indices, each.table_shape)}
    for name in sorted(shown - {output.name for output in graph.output}):
        graph.output.add(name=name)
    return lookups
