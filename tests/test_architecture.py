"""The examples of docs/architecture.md work, with no change but the ones that it names."""

import json
import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import mpiinfer
from mpiinfer import backends
from mpiinfer.backends.cpu import CpuBackend
from mpiinfer.resources import KERNELS
from mpiinfer.steps import FUNCTIONS, OPERATIONS
from tests.support import faults
from tests.support.commands import calling
from tests.support.graphs import Graph
from tests.support.networks import assert_right, exact_scores, random_network, random_rows
from tests.support.samples import ROOT

PAGE = ROOT / "docs" / "architecture.md"
EXTENDED = calling(faults.add_the_examples_of, str(PAGE))
NETWORK, ROWS = random_network((5, 20, 3)), random_rows(41, 5)


def test_a_new_input_and_output_format(job):
    model, _ = job.files(NETWORK, ROWS)
    for number, part in enumerate(np.split(ROWS, [30])):
        part.tofile(job.folder / f"part{number}.f32")
    exact_scores(NETWORK, ROWS).argmax(axis=1).astype("f4").tofile(job.folder / "truth.f32")
    words = (model, "part*.f32", "--truth", "truth.f32", "-o", "out.jsonl")
    assert "100.00%" in job.run(*words, ranks=3, program=EXTENDED)
    labels = np.int32(list(map(json.loads, job.read("out.jsonl").splitlines())))
    assert_right(NETWORK, ROWS, labels=labels)
    assert re.search(r"\.f32.*\.jsonl", job.run("--help", program=EXTENDED), re.DOTALL)
    assert ".jsonl" in job.fail(*words, "-o", "out.txt", status=2, program=EXTENDED)


@pytest.mark.parametrize("iterations", [1, 5])
def test_a_backend_that_has_only_predict(job, iterations):
    words = (*job.files(NETWORK, ROWS), iterations, "--emit", "scores", "-o", "out.npy")
    report = job.run(*words, ranks=2, program=EXTENDED)
    assert "plain NumPy" in report
    assert "verified: every timed result" in report
    assert_right(NETWORK, ROWS, scores=np.load(job.folder / "out.npy"))


def test_a_new_operator(job):
    graph = Graph(5, dtype=np.float32)
    onnx.save(graph.gives(graph.Tan("x")).model(), job.folder / "model.onnx")
    np.save(job.folder / "rows.npy", rows := np.tanh(ROWS))
    assert "plain NumPy" in job.run("inspect", "model.onnx", program=EXTENDED)
    job.run("model.onnx", "rows.npy", "-o", "out.npy", program=EXTENDED)
    np.testing.assert_allclose(np.load(job.folder / "out.npy"), np.tan(rows), rtol=1e-5)


def test_every_file_that_it_names_exists():
    names = re.findall(r"`([\w/]+\.(?:py|h|cuh))`", PAGE.read_text())
    folders = (ROOT, ROOT / "mpiinfer", ROOT / "mpiinfer" / "models" / "onnx")
    assert len(names) > 30
    assert [name for name in names if not any((each / name).exists() for each in folders)] == []


@pytest.mark.parametrize(("enum", "names"), [("Operation", OPERATIONS), ("Function", FUNCTIONS)])
def test_the_kernels_number_the_steps_as_python_does(enum, names):
    header = re.sub("//.*", "", (KERNELS / "steps.h").read_text())
    members = re.search(rf"enum class {enum} : int {{(.*?)}}", header, re.DOTALL)[1]
    assert re.findall(r"\w+", members) == [name or "none" for name in names]


def test_a_gpu_backend_says_what_it_does_not_offer(monkeypatch, standin):
    class FromTheHost(CpuBackend):
        def __init__(self, request):
            super().__init__(request.network, threads=1)
            self.gpu, self.kernel = request.gpu, "a library"

    monkeypatch.setattr(backends, "BACKENDS", [SimpleNamespace(create=FromTheHost)])
    with pytest.warns(UserWarning, match="computes in fp32: fp16 is not offered by a library"):
        engine = mpiinfer.Engine(NETWORK, "gpu", "fp16")
    import cupy

    with pytest.raises(mpiinfer.InputError, match="a library cannot read them; copy them"):
        engine.scores(cupy.asarray(ROWS))
