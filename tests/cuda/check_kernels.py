"""`make check-kernels`: what the compiler makes of each kernel, for the contest's shape."""

import os
from concurrent.futures import ThreadPoolExecutor

from mpiinfer.backends.cuda import Unsupported
from mpiinfer.backends.cuda.source import read_source
from mpiinfer.config import PRECISIONS
from tests.cuda.compiled import TARGETS, compile_all, source_for
from tests.support.networks import CONTEST_WIDTHS, random_network

INSTRUCTIONS = ("HMMA", "FFMA", "F2FP", "LDG", "LDS", "SHFL", "BAR")
TITLES = ("Target", "Registers", "Spills", "Shared", "All", *INSTRUCTIONS)


def line(name, cells):
    pairs = zip(cells, TITLES, strict=False)
    return f"{name:16}" + "".join(f"{cell:>{max(len(title), 5) + 2}}" for cell, title in pairs)


def lines_for(network, precision, target):
    """A `precision` of None stands for the kernels that surround cuBLAS."""
    try:
        source, shared_bytes = (
            source_for(network, precision, target) if precision else (read_source("layered.cu"), 0)
        )
    except Unsupported as reason:
        return [f"{line(f'{precision} tensor', [f'sm_{target}'])}  {reason}"]
    lines = []
    for name, kernel in sorted(compile_all([(source, target)])[0].items(), reverse=True):
        sizes = kernel.registers, kernel.spilled_bytes, shared_bytes * (name != "round_rows")
        counts = len(kernel.instructions), *(kernel.mix[each] for each in INSTRUCTIONS)
        lines.append(line(f"{precision or 'cuBLAS'} {name}", [f"sm_{target}", *sizes, *counts]))
    return lines


def main():
    network = random_network(CONTEST_WIDTHS)
    jobs = [(precision, target) for precision in (*PRECISIONS, None) for target in TARGETS]
    print(f"{'-'.join(map(str, CONTEST_WIDTHS))}. Spills and shared memory are in bytes.")
    print("Instructions are counted in the code, not as they run.\n")
    print(line("Kernel", TITLES))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for lines in pool.map(lambda job: lines_for(network, *job), jobs):
            print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
