"""The additions of examples/extending.py work, and the manual names what exists."""

import json
import math
import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import mpiinfer
from mpiinfer import backends
from mpiinfer.backends.cpu import CpuBackend
from mpiinfer.model.steps import FUNCTIONS, OPERATIONS
from mpiinfer.support.resources import KERNELS
from tests.support import faults
from tests.support.commands import calling
from tests.support.graphs import Graph
from tests.support.networks import assert_right, exact_scores, random_network, random_rows
from tests.support.samples import ROOT

PAGE = ROOT / "docs" / "code.md"
EXTENDED = calling(faults.extensions.add_the_examples)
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
def test_a_new_kind_of_model_with_a_backend_that_has_only_predict(job, iterations):
    np.savetxt(job.folder / "model.centroids", ROWS[:3])
    np.save(job.folder / "rows.npy", ROWS)
    words = ("model.centroids", "rows.npy", iterations, "-o", "out.npy")
    assert "verified: every timed result" in job.run(*words, ranks=2, program=EXTENDED)
    nearest = [min(range(3), key=lambda at: math.dist(row, ROWS[at])) for row in ROWS]
    assert np.load(job.folder / "out.npy").tolist() == nearest
    assert "3 points" in job.run("inspect", words[0], program=EXTENDED)


def test_a_new_operator(job):
    graph = Graph(5, dtype=np.float32)
    onnx.save(graph.gives(graph.Tan("x")).model(), job.folder / "model.onnx")
    np.save(job.folder / "rows.npy", rows := np.tanh(ROWS))
    assert "fused" in job.run("inspect", "model.onnx", program=EXTENDED)
    job.run("model.onnx", "rows.npy", "-o", "out.npy", program=EXTENDED)
    np.testing.assert_allclose(np.load(job.folder / "out.npy"), np.tan(rows), rtol=1e-5)


def test_every_file_that_it_names_exists():
    names = re.findall(r"`([\w/]+\.(?:py|h|cuh))`", PAGE.read_text())
    folders = (ROOT, ROOT / "mpiinfer", ROOT / "mpiinfer" / "models" / "onnx")
    assert len(names) > 20
    assert [name for name in names if not any((each / name).exists() for each in folders)] == []


def test_every_link_of_the_manual_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[kw]*/README.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / name if name else page).read_text()
            titles = [re.sub(r"[^\w -]", "", t).lower() for t in re.findall(r"(?m)^#+ (.*)", text)]
            assert anchor in ("", *(title.replace(" ", "-") for title in titles)), (page, anchor)


def test_the_monte_carlo_recipe(job):
    recipes = (ROOT / "docs/recipes.md").read_text()
    code = re.search(r"```python\n(import sys.*?)```", recipes, re.DOTALL)[1]
    (job.folder / "monte_carlo.py").write_text(code)
    model, program = job.files(NETWORK, ROWS)[0], ("-m", "mpi4py", "monte_carlo.py")
    counts, quantiles = job.run(model, "2.5e5", ranks=2, program=program).splitlines()
    rows = [random_rows(count, 5, seed) for seed, count in enumerate((10**5, 10**5, 50_000))]
    values = exact_scores(NETWORK, np.vstack(rows))[:, 0]
    found = [
        float(word) for word in (counts.split()[0], counts.split()[-1], *quantiles.split()[3:])
    ]
    expected = [len(values), values.mean(), *np.quantile(values, [0.05, 0.5, 0.95])]
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("enum", "names"), [("Operation", OPERATIONS), ("Function", FUNCTIONS)])
def test_the_kernels_number_the_steps_as_python_does(enum, names):
    header = re.sub("//.*", "", (KERNELS / "steps.h").read_text())
    members = re.search(rf"enum class {enum} : int {{(.*?)}}", header, re.DOTALL)[1]
    assert re.findall(r"\w+", members) == [name or "none" for name in names]


def test_a_gpu_backend_says_what_it_does_not_offer(monkeypatch, standin):
    class FromTheHost(CpuBackend):
        def __init__(self, request):
            super().__init__(request.model, threads=1)
            self.gpu, self.kernel = request.gpu, "a library"

    monkeypatch.setattr(backends, "BACKENDS", [SimpleNamespace(create=FromTheHost)])
    with pytest.warns(UserWarning, match="computes in fp32: fp16 is not offered by a library"):
        engine = mpiinfer.Engine(NETWORK, "gpu", "fp16")
    import cupy

    with pytest.raises(mpiinfer.InputError, match="a library cannot read them; copy them"):
        engine.scores(cupy.asarray(ROWS))
