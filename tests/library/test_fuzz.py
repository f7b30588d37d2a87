"""No file makes the library touch memory that is not its own, or leak any."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from mpiinfer.importers.exported import encode_exported
from mpiinfer.model.jacobian import with_jacobian
from tests.support.bf16 import CXX, FLAGS, KERNEL, SANITIZERS
from tests.support.graphs import every_step_network, plain_graph, random_graph
from tests.support.library import SOURCES, exported, run
from tests.support.networks import random_network

LIBRARY = KERNEL.parent / "library"
# All the variants that the library names are the portable one here.
ALIASES = [
    f"-Wl,--defsym=_ZN8mpiinfer{len(n + end)}{n}{end}E=_ZN8mpiinfer{8 + len(end)}baseline{end}E"
    for n in ("avx2", "avx512", "neon")
    for end in ("", "_fp64")
]


@pytest.mark.exhaustive
def test_mutated_files_under_sanitizers(tmp_path):
    compiler = [CXX, *FLAGS, *SANITIZERS, "-Wall", "-Wextra", "-Werror", f"-I{LIBRARY}"]
    compiler += ["-D_GLIBCXX_ASSERTIONS", "-DVARIANT=baseline"]
    sources = [path for path in KERNEL.glob("*.cpp") if path.stem != "bindings"]
    sources += [LIBRARY / "library.cpp", SOURCES / "fuzz.cpp"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda source: run(*compiler, "-c", source, cwd=tmp_path), sources))
    run(*compiler, "-DIN_FP64", "-c", KERNEL / "tile.cpp", "-o", tmp_path / "tile_fp64.o")
    run(*compiler, *tmp_path.glob("*.o"), *ALIASES, "-o", tmp_path / "fuzz")

    networks = [every_step_network(), random_network((3, 2, 2)), every_step_network("fp64")]
    networks += [random_graph(seed, 10, 4).network() for seed in range(10)]
    networks += [random_graph(seed, 10, 4).network("fp64") for seed in range(3)]
    exported(networks[1], tmp_path)
    for number, network in enumerate(networks):  # with no probes, more mutations get to run
        (tmp_path / f"{number}.mpiinfer").write_bytes(encode_exported(network, []))
    for is_forward in (True, False):
        network = plain_graph((2, 2, 2, 2), "Tanh").network()
        derived = with_jacobian(network, [1, 0], is_forward=is_forward), []
        (tmp_path / f"{is_forward}.mpiinfer").write_bytes(encode_exported(network, [], derived))
    originals = sorted(tmp_path.glob("*.mpiinfer"))
    count = os.environ.get("FUZZ_CASES", 50_000)
    endings = run(tmp_path / "fuzz", count, tmp_path / "mutant", *originals)

    reader = (KERNEL / "model_file.cpp").read_text()
    faults = re.findall(r'(?:take_int|cursor_?\.require)\([^"]*"([^"]+)"\)', reader)
    assert len(faults) > 10
    assert [
        fault for fault in (*faults, "probe row", "is past the limit") if fault not in endings
    ] == []
    assert endings.count("\nran ") > int(count) / 10
    assert "\nfailed" not in endings
