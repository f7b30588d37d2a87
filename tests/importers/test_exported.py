"""Files that real exporters wrote, with the answers that their frameworks gave."""

import json

import numpy as np
import pytest

import mpiinfer
from mpiinfer.backends.startup_check import startup_check
from mpiinfer.rows.arrays import as_kernel_rows
from tests.support.backends import assert_near_float64, cuda_backend
from tests.support.graphs import assert_close
from tests.support.samples import exported_models

CASES = {folder: json.loads((folder / "case.json").read_text()) for folder in exported_models()}


def cases(*, refused):
    return pytest.mark.parametrize(
        "folder",
        [folder for folder, case in CASES.items() if bool(case["refuse"]) == refused],
        ids=lambda folder: folder.name,
    )


def words_for(folder):
    return folder / CASES[folder]["model"], folder / "inputs.npy", *CASES[folder]["args"]


def assert_expected(scores, folder):
    expected = np.load(folder / "expected.npy")
    tolerance = {"float16": 3e-3, "float32": 2e-5, "float64": 1e-12}[expected.dtype.name]
    assert_close(scores, expected.astype(float), tolerance)


@pytest.mark.exhaustive
@cases(refused=False)
def test_a_job_gives_the_frameworks_answers(job, folder):
    report = job.run(*words_for(folder), "--emit", "scores", "-o", "scores.npy", ranks=2)
    assert_expected(np.load(job.folder / "scores.npy"), folder)
    if np.load(folder / "expected.npy").dtype == np.float16:
        assert "stored in float16, and converted to fp32" in report
    if labels := CASES[folder]["labels"]:
        job.run(*words_for(folder))
        lines = job.read().decode().splitlines()
        assert lines == ["row,label", *(f"{row},{label}" for row, label in enumerate(labels))]


@cases(refused=True)
def test_a_refusal_names_the_operator(job, folder):
    message = job.fail(*words_for(folder), "--runtime", "fused", status=2, ranks=2)
    assert f"model.onnx: {CASES[folder]['refuse']} (node" in message


@pytest.mark.exhaustive
@pytest.mark.gpu
@cases(refused=False)
def test_the_fused_cuda_kernel_gives_them_too(pytestconfig, folder):
    case = CASES[folder]
    if not pytestconfig.getoption("--gpu") and not folder.name.endswith(("qlknn", "pipeline")):
        pytest.skip("each model costs the shim a build, so the rest need a card")
    network = mpiinfer.load(folder / case["model"], activation=(case["args"] or [None])[-1])
    engine, rows = mpiinfer.Engine(network, "gpu"), np.load(folder / "inputs.npy")
    assert engine._backend.kernel == (
        "cuBLAS, layer by layer" if network.is_float64 else "fused CUDA"
    )
    assert_expected(engine.scores(rows), folder)
    if case["labels"]:
        assert [network.labels[index] for index in engine.classify(rows)] == case["labels"]


@pytest.mark.exhaustive
@pytest.mark.gpu
@cases(refused=False)
def test_the_tensor_cores_come_near_them(pytestconfig, folder):
    case = CASES[folder]
    if not pytestconfig.getoption("--gpu") and not folder.name.endswith("pipeline"):
        pytest.skip("each model costs the shim a build, so the rest need a card")
    network = mpiinfer.load(folder / case["model"], activation=(case["args"] or [None])[-1])
    backend = cuda_backend(network, "fp16")
    startup_check(backend)
    assert_near_float64(backend, as_kernel_rows(np.load(folder / "inputs.npy"), backend.dtype))
