"""What the real CuPy can show with no GPU: that the kernels compile, and the stand-in is true."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import cupy as standin
import pynvml as standin_nvml
import pytest

from mpiinfer.devices.cards import Card
from mpiinfer.engines.cuda.plan import fused_kernel, make_plan
from mpiinfer.engines.cuda.source import read_source
from tests.support.graphs import residual_graph
from tests.support.networks import CONTEST_WIDTHS, random_network

# The KiB of shared memory that a block may have, and that a multiprocessor has.
TARGETS = {
    "75": (64, 64),
    "80": (163, 164),
    "86": (99, 100),
    "89": (99, 100),
    "90": (227, 228),
    "100": (227, 228),
    "120": (99, 100),
}


def ask(function, calls):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("real_cupy.py")],
        input=json.dumps({"function": function, "calls": calls}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def card_for(target):
    return Card(0, "", "", 1, 2048, *(1024 * kib for kib in TARGETS[target]))


def source_for(widths, target):
    network = random_network(widths)
    return fused_kernel(network, make_plan(network, card_for(target)))[0]


def test_the_kernels_compile_for_every_target_without_a_warning():
    calls = [(source_for(CONTEST_WIDTHS, target), target) for target in TARGETS]
    calls += [(read_source("layered.cu"), target) for target in ("75", "120")]  # it has every step
    deep = residual_graph(3, 8, 4, 2).network()  # its steps are calls, not inlined
    calls += [(fused_kernel(deep, make_plan(deep, card_for("90")))[0], "90")]
    for (_, target), log in zip(calls, ask("compile", calls), strict=True):
        assert f"for 'sm_{target}'" in log
        assert "warning" not in log


def test_the_contest_shape_and_the_widest_of_each_plan_do_not_spill_on_sm_90():
    shapes = [CONTEST_WIDTHS, (1, 1), (104, 104, 104), (256, 256), (9, 512), (9, 1024)]
    sources = [source_for(widths, "90") for widths in shapes]
    for log in ask("compile", [(source, "90") for source in sources]):
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log


def test_a_broken_kernel_does_not_compile():
    with pytest.raises(AssertionError, match="no_such_name"):
        ask("compile", [(read_source("layered.cu").replace("fmaxf", "no_such_name"), "90")])


def public_names(owner, prefix):
    for name, member in vars(owner).items():
        if name == "__call__" or not name.startswith("_"):
            yield f"{prefix}.{name}", member
            if inspect.ismodule(member) or inspect.isclass(member):
                yield from public_names(member, f"{prefix}.{name}")


def test_the_standin_has_the_names_and_signatures_of_the_real_cupy():
    members = dict(public_names(standin, "cupy"))
    assert "cupy.cuda.Event.record" in members
    answers = ask("describe", [(name,) for name in members])
    for (name, member), real in zip(members.items(), answers, strict=True):
        assert real is not None, f"CuPy has no {name}"
        if isinstance(member, int):
            assert member == real, name
        elif inspect.isfunction(member) or (inspect.isclass(member) and "__init__" in vars(member)):
            ours = [p for p in inspect.signature(member).parameters.values() if p.name != "self"]
            by_position = [p.name for p in ours if p.kind is not p.KEYWORD_ONLY]
            real = [name.lstrip("*") for name in real]
            assert by_position == real[: len(by_position)], name
            assert {p.name for p in ours} <= set(real), name


def test_the_standin_has_the_names_of_the_real_nvml():
    names = ", ".join(name for name in vars(standin_nvml) if not name.startswith("_"))
    assert subprocess.run([sys.executable, "-c", f"from pynvml import {names}"]).returncode == 0
