"""`make check-kernels`: what the compiler makes of each kernel, for the contest's shape."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from mpiinfer.backends.base import Unsupported
from mpiinfer.backends.cuda.source import layered_source, rounded_layered_source
from mpiinfer.backends.cuda.tensor_plan import make_tensor_plan
from mpiinfer.config import ON_TENSOR_CORES
from tests.cuda.compiled import TARGETS, cache_lines_read, card_for, compile_all, source_for
from tests.support.networks import CONTEST_WIDTHS, random_network

INSTRUCTIONS = ("HMMA", "FFMA", "DFMA", "F2FP", "LDG", "LDS", "SHFL", "BAR")
TITLES = ("Target", "Registers", "Spills", "Shared", "All", *INSTRUCTIONS)


def line(name, cells):
    pairs = zip(cells, TITLES, strict=False)
    return f"{name:25}" + "".join(f"{cell:>{max(len(title), 5) + 2}}" for cell, title in pairs)


def lines_for(network, precision, target, is_layered=False):
    try:
        if not is_layered:
            source, shared_bytes = source_for(network, precision, target)
        elif precision not in ON_TENSOR_CORES:
            source, shared_bytes = layered_source(precision), 0
        else:
            source, shared_bytes = rounded_layered_source(network, precision), 0
    except Unsupported as reason:
        return [f"{line(f'{precision} tensor', [f'sm_{target}'])}  {reason}"]
    lines = []
    for name, kernel in sorted(compile_all([(source, target)])[0].items(), reverse=True):
        sizes = kernel.registers, kernel.spilled_bytes, shared_bytes * (name != "round_rows")
        counts = len(kernel.instructions), *(kernel.mix[each] for each in INSTRUCTIONS)
        title = f"{precision} cuBLAS {name}" if is_layered else f"{precision} {name}"
        is_shown_before = is_layered and precision in ON_TENSOR_CORES
        if not (is_shown_before and name in ("gather", "run_step", "finish")):
            lines.append(line(title, [f"sm_{target}", *sizes, *counts]))
    return lines


def print_cache_lines(network):
    print("\nCache lines that the tensor kernel's loads touch for 32 rows, on sm_90, as they run:")
    for precision in ("fp16", "fp16x3"):
        plan = make_tensor_plan(network, precision, card_for(90))
        counts = {
            "fp32 rows, each lane its own": cache_lines_read(
                network, replace(plan, is_staged=False)
            ),
            "fp32 rows, through shared memory": cache_lines_read(network, plan),
        }
        if plan.rounded_words:
            counts["rows held in 16 bits"] = cache_lines_read(network, plan, is_rounded=True)
        for title, count in counts.items():
            print(f"{precision:8}{title:34}{count:6,}", flush=True)


def main():
    network = random_network(CONTEST_WIDTHS)
    jobs = [(precision, target) for precision in ("fp32", *ON_TENSOR_CORES) for target in TARGETS]
    jobs += [(each, target, True) for each in ("fp32", "fp64") for target in TARGETS]
    jobs += [
        (each, target, True) for each in ("fp16", "bf16") for target in TARGETS if target >= 80
    ]
    print(f"{'-'.join(map(str, CONTEST_WIDTHS))}. Spills and shared memory are in bytes.")
    print("Instructions are counted in the code, not as they run.\n")
    print(line("Kernel", TITLES))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for lines in pool.map(lambda job: lines_for(network, *job), jobs):
            print(*lines, sep="\n", flush=True)
    print_cache_lines(network)


if __name__ == "__main__":
    main()
