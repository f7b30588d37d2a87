"""The CPU kernel beside its peers and the core's peak: one thread, rows in, results out."""

import operator
import statistics
from functools import partial

import _mpiinfer_cpu
import numpy as np

import mpiinfer
from benchmarks.common import (
    at_best_batch_size,
    cases,
    exported_graphs,
    interleaved_seconds,
    logits_model,
    median_ratio,
    require_right_labels,
    require_right_scores,
)
from benchmarks.cpu_peers import VERSIONS, classifiers, fma_loop, graph_runners, open_vino
from mpiinfer.backends.cpu import CpuBackend
from mpiinfer.devices.host import processor_name
from mpiinfer.model.network import dense_steps
from mpiinfer.rows.arrays import LABELS
from mpiinfer.rows.block import Rows
from tests.support.networks import CONTEST_WIDTHS, network_of, random_network, random_rows

ROWS = 49_920
ROUNDS = 21
BATCHES = (64, 128, 256, 512, 1024, 2048, 4096, 8192)
VARIANT = _mpiinfer_cpu.variants()[0]
# Each shape has its target on AMX, over OpenVINO in bf16.
BF16_SHAPES = {
    "the contest's shape": (CONTEST_WIDTHS, 3.5),
    "five 64-wide layers": ((*[64] * 6, 10), 2.2),
    "three 512-wide layers": ((64, 512, 512, 512, 10), 1.4),
}
VECTOR_TARGETS = (1.0, 1.5)  # on AVX512-BF16 alone: over OpenVINO in bf16, and over our fp32


def distinct(rows):
    """As many zeros in each row, but shuffled, with some values moved and all of them changed."""
    rng, each = np.random.default_rng(2), np.arange(len(rows))
    rows = rng.permutation(rows) * rng.uniform(0.9, 1.1, rows.shape).astype(np.float32)
    for left in rng.integers(rows.shape[1] - 1, size=(32, len(rows))):
        rows[each, left], rows[each, left + 1] = rows[each, left + 1], rows[each, left]
    return rows


def nothing_to_skip():
    """Every ReLU is on for half the rows, so none is off for a whole tile."""
    rows = values = random_rows(ROWS, CONTEST_WIDTHS[0])
    layers = []
    for step in dense_steps(random_network(CONTEST_WIDTHS)):
        sums = values @ step.weight.T
        layers.append((step.weight, -np.median(sums, axis=0)))
        values = (sums + layers[-1][1]).clip(min=0)
    return "random, with nothing to skip", network_of(*layers), rows


def labels_with(backend, rows):
    labels = np.empty(len(rows), np.int32)
    backend.predict(Rows.of(rows), LABELS, labels)
    return labels


def compare(title, network, rows, ours, peers, require_right, peak):
    """`ours` holds calls, each with the rows to give it."""
    contenders = {}
    for name, (run, given) in ours.items():
        contenders[name] = partial(run, given)
        require_right(name, network, given, run(given))
    for peer, run in peers.items():
        name, contenders[name] = at_best_batch_size(peer, run, rows, (*BATCHES, len(rows)))
        require_right(name, network, rows, contenders[name]())

    seconds = interleaved_seconds(contenders | {"peak": peak}, ROUNDS)
    at_peak, operations = seconds.pop("peak"), peak()
    share = 2 * network.multiply_adds * len(rows) / operations
    of_onnx_runtime = next(times for name, times in seconds.items() if name.startswith("ONNX"))
    print(f"\n{title:38}{'M rows/s':>10}{'x ONNX Runtime':>16}{'Of peak':>9}")
    for name, times in seconds.items():
        print(
            f"  {name:36}{len(rows) / statistics.median(times) / 1e6:10.3f}"
            f"{median_ratio(of_onnx_runtime, times):16.2f}"
            f"{share * median_ratio(at_peak, times):9.0%}"
        )
    print(f"  FMA peak: {operations / statistics.median(at_peak) / 1e9:.0f} GFLOP/s")


def compare_bf16(title, widths, amx_target, variants):
    network = random_network(widths)
    rows = random_rows(min(ROWS, 2**33 // network.multiply_adds), widths[0])
    contenders = {
        variant: partial(labels_with, CpuBackend(network, 1, variant), rows)
        for variant in (*variants, VARIANT)
    }
    logits = open_vino(logits_model(network), "bf16")
    peer, contenders[peer] = at_best_batch_size(
        "OpenVINO", lambda batch: logits(batch).argmax(axis=1), rows, (*BATCHES, len(rows))
    )
    for name, run in contenders.items():
        require_right_labels(name, network, rows, run(), "bf16")

    seconds = interleaved_seconds(contenders, ROUNDS)
    print(f"\n{'bf16, ' + title:38}{'M rows/s':>10}{'x OpenVINO':>12}{'x fp32':>8}  Target")
    for name, times in seconds.items():
        ratios = [median_ratio(seconds[other], times) for other in (peer, VARIANT)]
        label, verdict = name if name == peer else f"mpiinfer, {name}", ""
        if name == variants[0]:
            targets = (amx_target, 0) if name == "amx" else VECTOR_TARGETS
            verdict = "met" if all(map(operator.ge, ratios, targets)) else "MISSED"
        rate = len(rows) / statistics.median(times) / 1e6
        print(f"  {label:36}{rate:10.3f}{ratios[0]:12.2f}{ratios[1]:8.2f}  {verdict}")


def main():
    print(f"{processor_name()}, {VARIANT}, one thread, medians of {ROUNDS} interleaved rounds")
    print(", ".join(map(" ".join, VERSIONS.items())))
    print("The share of the peak is nominal: it counts skipped multiplications too")
    peak = fma_loop(VARIANT)
    for title, network, rows in (*cases(ROWS), nothing_to_skip()):
        classify = mpiinfer.Engine(network, device="cpu", threads=1).classify
        ours = {"mpiinfer": (classify, rows)}
        if not title.startswith("random"):
            ours["mpiinfer, distinct rows"] = classify, distinct(rows)
        if VARIANT == "avx512":
            ours["mpiinfer, with AVX2"] = partial(labels_with, CpuBackend(network, 1, "avx2")), rows
        compare(title, network, rows, ours, classifiers(network), require_right_labels, peak)
    for title, graph in exported_graphs():
        network, peers = graph.network(), graph_runners(graph.model())
        rows = graph.rows(min(2**18, 2**32 // network.multiply_adds) // 1024 * 1024)
        scores = mpiinfer.Engine(network, device="cpu", threads=1).scores
        compare(
            title, network, rows, {"mpiinfer": (scores, rows)}, peers, require_right_scores, peak
        )
    if variants := _mpiinfer_cpu.bf16_variants():  # also one that a job would pass over
        for title, (widths, amx_target) in BF16_SHAPES.items():
            compare_bf16(title, widths, amx_target, variants)
    else:
        print(f"\nbf16 was not measured: {_mpiinfer_cpu.bf16_choice()[1]}")


if __name__ == "__main__":
    main()
