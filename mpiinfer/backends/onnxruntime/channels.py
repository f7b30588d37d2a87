"""Pads convolutions with channels of zeros, so that ONNX Runtime keeps to its fast layout.

On x86 it computes on blocks of channels. Where their count is no multiple of the block, as LeNet's
6 is not, it changes the layout and pools slowly: a quarter of a small network's time.
"""

from collections import Counter

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper

from mpiinfer.importers.onnx.nodes import attributes_of, names_read_by

BLOCKS = {"avx512": 16, "avx2": 8}  # by the best variant of our own kernel
_BY_CHANNEL = ("Relu", "LeakyRelu", "Tanh", "Sigmoid", "Clip", "MaxPool", "AveragePool")


def with_whole_blocks(source: bytes, block: int) -> bytes:
    """The next convolution gives the added channels weights of 0, so no sum changes."""
    model = onnx.load_model_from_string(source)
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    reads = Counter(name for node in graph.node for name in names_read_by([node]))
    reads.update(output.name for output in graph.output)
    reader = {
        node.input[0]: node for node in graph.node if node.input and reads[node.input[0]] == 1
    }

    def is_plain_conv(node: NodeProto) -> bool:
        weights = [stored.get(name) if reads[name] == 1 else None for name in node.input[1:]]
        is_own = all(each and each.data_type == TensorProto.FLOAT for each in weights)
        return node.op_type == "Conv" and is_own and attributes_of(node).get("group", 1) == 1

    is_padded = False
    for conv in filter(is_plain_conv, graph.node):
        dims, after = stored[conv.input[1]].dims, reader.get(conv.output[0])
        while after and after.op_type in _BY_CHANNEL and len(after.output) == 1:
            after = reader.get(after.output[0])
        if len(dims) == 4 and (extra := -dims[0] % block) and after and is_plain_conv(after):
            for name in conv.input[1:]:
                _pad(stored[name], 0, extra)
            _pad(stored[after.input[1]], 1, extra)
            is_padded = True
    return bytes(model.SerializeToString()) if is_padded else source


def _pad(tensor: TensorProto, axis: int, extra: int) -> None:
    widths = [(0, extra * (each == axis)) for each in range(len(tensor.dims))]
    values = np.pad(numpy_helper.to_array(tensor), widths)
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
