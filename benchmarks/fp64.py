"""The CPU kernel in fp64, beside its peers in float64 and the core's peak: one thread."""

import statistics
from functools import partial

import mpiinfer
from benchmarks.common import (
    at_best_batch_size,
    interleaved_seconds,
    median_ratio,
    require_right_scores,
)
from benchmarks.cpu import ROUNDS, VARIANT
from benchmarks.cpu_peers import fma_loop, onnx_runtime, pytorch
from mpiinfer.devices.host import processor_name
from tests.support.graphs import plain_graph

BATCHES = (128, 256, 512, 2048, 8192)
OF_PEAK, OVER_PEERS = 0.8, 1.5  # the targets: for ReLU networks, and for tanh networks
NETWORKS = [
    ((8, 64, 64, 4), "Tanh"),
    ((41, 64, 64, 20), "Tanh"),
    ((60, 128, 128, 1), "Tanh"),
    ((3, 128, 128, 128, 12), "Tanh"),
    ((*[64] * 6, 10), "Relu"),
    ((41, 64, 64, 20), "Gelu"),
    ((64, 512, 512, 512, 10), "Gelu"),
]


def compare(widths, activation, peak):
    graph = plain_graph(widths, activation)
    network = graph.network("fp64")
    rows = graph.normal(max(2**29 // network.multiply_adds // 1024, 1) * 1024, widths[0])
    peers = {"PyTorch": pytorch(network)}
    if activation != "Gelu":  # it has none in float64
        peers["ONNX Runtime"] = onnx_runtime(graph.model())
    runs = {"ours": partial(mpiinfer.Engine(network, "cpu").scores, rows)}
    runs |= {name: at_best_batch_size(name, run, rows, BATCHES)[1] for name, run in peers.items()}
    for name, run in runs.items():
        require_right_scores(name, network, rows, run(), "fp64")
    runs["fp32"] = partial(mpiinfer.Engine(graph.network(), "cpu").scores, rows.astype("f4"))

    seconds = interleaved_seconds(runs | {"peak": peak}, ROUNDS)
    at_peak = 2 * network.multiply_adds * len(rows) / peak()
    of_peak = at_peak * median_ratio(seconds["peak"], seconds["ours"])
    lead = min(median_ratio(seconds[name], seconds["ours"]) for name in peers)
    is_met = {"Relu": of_peak >= OF_PEAK, "Tanh": lead >= OVER_PEERS}.get(activation)
    cells = (
        f"{statistics.median(seconds[name]) / len(rows) * 1e9:,.0f}" if name in seconds else "-"
        for name in ("ours", "fp32", "ONNX Runtime", "PyTorch")
    )
    title = f"{'-'.join(map(str, widths))}, {activation}"
    verdict = {True: "met", False: "MISSED", None: ""}[is_met]
    print(line(title, *cells, f"{lead:.2f}", f"{of_peak:.0%}", verdict))


def line(title, *cells):
    return f"{title:28}" + "".join(f"{cell:>13}" for cell in cells)


def main():
    print(f"{processor_name()}, {VARIANT}, one thread, medians of {ROUNDS} interleaved rounds")
    peers = "ONNX Runtime", "PyTorch", "x the faster"
    print(line("Nanoseconds a row", "Our fp64", "Our fp32", *peers, "Of peak", "Target"))
    peak = fma_loop(VARIANT, "fp64")
    for widths, activation in NETWORKS:
        compare(widths, activation, peak)


if __name__ == "__main__":
    main()
