"""Models, rows and interleaved timing for the benchmarks."""

import statistics
from functools import partial
from time import perf_counter

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import mpiinfer
from mpiinfer.model.network import dense_steps, reference_buffers
from tests.support.graphs import plain_graph, residual_graph
from tests.support.networks import CONTEST_WIDTHS, random_network
from tests.support.samples import all_rows, sample_files

# Of the largest value. The peers round their sums to 16 bits too.
TOLERANCES = {"fp64": 1e-13, "fp32": 2e-5, "fp16": 6e-3, "bf16": 5e-2, "fp16x3": 2e-5}
# Rows a second for the contest's network on one H100. In fp16 it holds its rows in 16 bits.
H100_TARGETS = {"fp32": 450e6, "fp16": 4e9, "fp16 from fp32 rows": 2.5e9, "fp16x3": 1.2e9}


def cases(row_count):
    """(title, network, rows): each sample model on its own inputs, then a random one."""
    for title, (model, inputs) in sample_files().items():
        network = mpiinfer.load(model)
        rows = all_rows(inputs, network.inputs)
        yield title, network, np.resize(rows, (row_count, network.inputs))
    rows = np.random.default_rng(1).standard_normal((row_count, CONTEST_WIDTHS[0]), np.float32)
    yield "random", random_network(CONTEST_WIDTHS), rows


def exported_graphs():
    """(title, graph), with seeded random weights."""
    fp32 = {"dtype": np.float32}
    yield "3-20-20-3, tanh", plain_graph((3, 20, 20, 3), "Tanh", **fp32)
    yield "five 64-wide ReLU layers", plain_graph((*[64] * 6, 10), "Relu", **fp32)
    yield "64-wide residual LayerNorm-GELU", residual_graph(16, 64, 3, 4, **fp32)
    yield "three 512-wide GELU layers", plain_graph((64, 512, 512, 512, 10), "Gelu", **fp32)


def logits_model(network):
    """In ONNX, without the softmax."""
    nodes, tensors, value = [], [], "rows"
    for index, step in enumerate(dense_steps(network)):
        weight, bias, sums = (f"{kind}{index}" for kind in ("weight", "bias", "sums"))
        tensors += [
            numpy_helper.from_array(step.weight, weight),
            numpy_helper.from_array(step.bias, bias),
        ]
        nodes.append(helper.make_node("Gemm", [value, weight, bias], [sums], transB=1))
        value = sums
        if step.activation:
            value = f"relu{index}"
            nodes.append(helper.make_node("Relu", [sums], [value]))
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("rows", TensorProto.FLOAT, [None, network.inputs])],
        [helper.make_tensor_value_info(value, TensorProto.FLOAT, [None, network.outputs])],
        tensors,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def onnx_runtime_session(model):
    """On one thread."""
    import onnxruntime  # the GPU benchmark runs without it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def require_right_scores(name, network, rows, scores, precision="fp32"):
    exact = reference_buffers(network, rows[:500])[-1]
    if (
        not np.abs(np.array(scores[:500].tolist()) - exact).max()
        <= TOLERANCES[precision] * np.abs(exact).max()
    ):
        raise SystemExit(f"{name} gave wrong scores")


def require_right_labels(name, network, rows, labels, precision="fp32"):
    """A fast wrong answer is no result. Labels may go round the rows, and near ties either way."""
    places = np.random.default_rng(0).permutation(len(labels))[:5000]
    logits = reference_buffers(network, rows[places % len(rows)])[-2]
    chosen = logits[np.arange(len(logits)), labels[places]]
    if (chosen < logits.max(axis=1) - TOLERANCES[precision] * np.abs(logits).max()).any():
        raise SystemExit(f"{name} gave wrong labels")


def interleaved_seconds(contenders, rounds, before=lambda: None):
    """Each round runs every contender once, so a noisy moment costs them all alike."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            before()
            start = perf_counter()
            run()
            seconds[name].append(perf_counter() - start)
    return seconds


def median_ratio(numerators, denominators):
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def layer_by_layer(network):
    """The network in NumPy, with no needless temporaries."""
    layers = [(step.weight.T.copy(), step.bias, step.activation) for step in dense_steps(network)]

    def classify(values):
        for weight, bias, activation in layers:
            values = values @ weight
            values += bias
            if activation:
                np.maximum(values, 0, out=values)
        return values.argmax(axis=1)

    return classify


def at_best_batch_size(name, classify, rows, sizes, join=np.concatenate):
    """A peer's name and its fastest run. `join` makes one array of the batches' labels."""

    def in_batches(size):
        return join([classify(rows[at : at + size]) for at in range(0, len(rows), size)])

    seconds = interleaved_seconds({size: partial(in_batches, size) for size in sizes}, 5)
    best = min(seconds, key=lambda size: statistics.median(seconds[size]))
    return f"{name}, batches of {best}", partial(in_batches, best)
