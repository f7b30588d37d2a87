"""`make bench-gpu`: the tables of gpu_tables.py, at sizes that fit the GPU."""

import argparse
import gc
import math
import os
import sys
import time
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

import mpiinfer
from benchmarks.common import exported_graphs
from benchmarks.gpu_peers import CuPy, NumPy, PyTorch
from benchmarks.gpu_tables import Benchmark
from mpiinfer.backends.cuda.plan import Shape
from mpiinfer.devices.discovery import claim, discover_gpus
from mpiinfer.devices.host import memory_bytes
from mpiinfer.model.activations import ACTIVATIONS
from tests.support.graphs import residual_graph
from tests.support.samples import all_rows, sample_files

# An estimate, with a little to spare: each contender's copy of a row, and its library's pool.
BYTES_A_ROW = 10_240
FIXED_BYTES = 2**31  # the square matrices, the libraries' workspaces and a job's own context
OTHER_SHAPES = {
    "fp32": (Shape(128, 128, 2), Shape(256, 256, 1), Shape(256, 128, 1)),
    "fp16": (Shape(512, 256, 1), Shape(384, 192, 1), Shape(256, 128, 2)),
    "fp16x3": (Shape(384, 192, 1), Shape(256, 128, 1)),
}


@dataclass(frozen=True)
class Sizes:
    rows: int = 2**21  # of the contest's rows 1.9 GB, far more than any L2 cache
    passes: int = 4  # over resident rows in one timing, so that a launch's cost is small beside it
    rounds: int = 9
    batches: tuple[int, ...] = (2**15, 2**17, 2**19, 2**21)
    streamed_batches: tuple[int, ...] = (2**14, 2**16)
    matrix: int = 8192
    wide_layers: tuple[int, ...] = (1024, 1024, 1024)
    shards: int = 16  # links to one file of the rows, so that a job from them lasts a second or so

    @classmethod
    def fitting(cls, free_bytes):
        """The full sizes, with the rows halved until every contender has room at once."""
        full = cls()
        rows = full.rows
        while rows * BYTES_A_ROW + FIXED_BYTES > free_bytes:
            if (rows := rows // 2) < min(full.batches):
                raise SystemExit(f"{free_bytes / 2**30:.1f} GiB of free memory is too little")
        return replace(
            full,
            rows=rows,
            batches=tuple(sorted({min(batch, rows) for batch in full.batches})),
            streamed_batches=tuple(size for size in full.streamed_batches if size <= rows),
        )


REHEARSAL = Sizes(
    64,
    2,
    rounds=1,
    batches=(32, 64),
    streamed_batches=(16,),
    matrix=8,
    wide_layers=(1100,),
    shards=2,
)


def publish(sections, path):
    """Each as it comes, so that a late failure loses nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        for section in sections:
            for output in (sys.stdout, file):
                print(section, file=output, flush=True)


def on_the_card(network, few):
    """The benchmark, and its sections."""
    import cupy

    os.environ["CUPY_TF32"] = "0"  # the peer's fp32 is to be fp32 too
    runtime = cupy.cuda.runtime
    free = least_free = runtime.memGetInfo()[0]
    sizes = Sizes.fitting(min(free, memory_bytes()))
    benchmark = Benchmark(network, few, sizes, (CuPy, PyTorch), cupy, runtime.deviceSynchronize)
    gelu = cupy.ElementwiseKernel("T x", "T y", "y = x * normcdff(x)", "gelu")

    def empty_the_pools():
        """Neither library can use what the other's pool keeps."""
        nonlocal least_free
        least_free = min(least_free, runtime.memGetInfo()[0])
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()

    def sections():
        yield from benchmark.sections(OTHER_SHAPES, exported_graphs(), gelu, empty_the_pools)
        yield f"It took {(free - least_free) / 2**30:.1f} of {free / 2**30:.1f} free GiB."

    return benchmark, sections()


def on_the_stand_in(network, few):
    benchmark = Benchmark(network, few[:5], REHEARSAL, (NumPy,), np, lambda: None)
    graphs = [("residual", residual_graph(16, 24, 1, 4))]
    shapes = {"fp32": OTHER_SHAPES["fp32"][:1]}
    return benchmark, benchmark.sections(shapes, graphs, ACTIVATIONS["gelu"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--stand-in", action="store_true", help="for a rehearsal of gpu-check")
    parser.add_argument("--seconds", type=float, default=math.inf, help="begin no table after that")
    given, began, found = parser.parse_args(), time.monotonic(), discover_gpus()
    if found.problem:
        raise SystemExit(f"this benchmark needs a GPU: {found.problem}")
    claim(found.gpus[0])
    sample, (model, inputs) = next(iter(sample_files().items()))
    network = mpiinfer.load(model)
    set_up = on_the_stand_in if given.stand_in else on_the_card
    benchmark, sections = set_up(network, all_rows(inputs, network.inputs))
    benchmark.deadline = began + given.seconds
    versions = ", ".join(f"{name} {version}" for name, version in found.versions.items())
    heading = (
        f"{found.gpus[0].name}, {versions}.\n"
        f"The {sample} model; medians of {benchmark.sizes.rounds} interleaved rounds.\n"
    )
    publish(chain([heading], sections), given.path)
    print(f"Written to {given.path}, in {time.monotonic() - began:.0f} s")
    return int(benchmark.has_failed)


if __name__ == "__main__":
    sys.exit(main())
