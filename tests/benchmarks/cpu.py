"""The CPU kernel beside ONNX Runtime and NumPy: one thread, rows in, results out."""

from functools import partial

import numpy as np
import onnxruntime

import mpiinfer
from mpiinfer.devices.host import processor_name
from mpiinfer.engines.cpu import CpuBackend
from mpiinfer.network import multiply_adds
from tests.benchmarks.common import (
    at_best_batch_size,
    cases,
    exported_graphs,
    interleaved_seconds,
    layer_by_layer,
    logits_model,
    print_rates,
    require_right_labels,
    require_right_scores,
)

ROWS = 49_920
ROUNDS = 21
BATCHES = (64, 128, 256, 512, 1024, 2048, 8192, ROWS)


def onnx_runtime(network):
    """Like the kernel, both peers stop at the logits: a label needs no softmax."""
    run = one_thread_session(logits_model(network))
    return lambda rows: run(rows).argmax(axis=1)


def one_thread_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    name = session.get_inputs()[0].name
    return lambda rows: session.run(None, {name: rows})[0]


def compare_on_graph(title, graph):
    """Both read the same ONNX model, and give all its scores."""
    network = graph.network()
    count = min(2**18, 2**32 // multiply_adds(network)) // 1024 * 1024
    rows = graph.rows(count)
    engine = mpiinfer.Engine(network, device="cpu", threads=1)
    peer, run_peer = at_best_batch_size(
        "ONNX Runtime", one_thread_session(graph.model()), rows, (*BATCHES[:-1], count)
    )
    ours = f"mpiinfer, {CpuBackend(network, 1).kernel}"
    contenders = {ours: partial(engine.scores, rows), peer: run_peer}
    for name, run in contenders.items():
        require_right_scores(name, network, rows, run())
    print_rates(title, count, interleaved_seconds(contenders, ROUNDS), peer)


def main():
    print(f"{processor_name()}, one thread, medians of {ROUNDS} interleaved rounds")
    print(f"ONNX Runtime {onnxruntime.__version__}, NumPy {np.__version__}")
    for title, network, rows in cases(ROWS):
        engine = mpiinfer.Engine(network, device="cpu", threads=1)
        peer, run_peer = at_best_batch_size("ONNX Runtime", onnx_runtime(network), rows, BATCHES)
        other, run_other = at_best_batch_size("NumPy", layer_by_layer(network), rows, BATCHES)
        ours = f"mpiinfer, {CpuBackend(network, 1).kernel}"
        contenders = {ours: partial(engine.classify, rows), peer: run_peer, other: run_other}
        for name, run in contenders.items():
            require_right_labels(name, network, rows, run())
        print_rates(title, ROWS, interleaved_seconds(contenders, ROUNDS), peer)
    for title, graph in exported_graphs():
        compare_on_graph(title, graph)


if __name__ == "__main__":
    main()
