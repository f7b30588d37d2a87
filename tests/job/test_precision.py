"""`--precision` in a job: what runs, and what the report says of it."""

from unittest.mock import ANY

import _mpiinfer_cpu
import numpy as np
import pytest

import mpiinfer
from mpiinfer.backends.cpu import BF16_VARIANTS, CpuBackend
from tests.support import faults
from tests.support.backends import compute
from tests.support.bf16 import emulating_library
from tests.support.commands import MPIRUN, calling
from tests.support.networks import (
    assert_right,
    exact_scores,
    network_of,
    random_network,
    random_rows,
)

NETWORK = random_network((33, 20, 3))


def one_line(report):
    return " ".join(report.split())


@pytest.fixture
def gpus(pytestconfig):
    return "real" if pytestconfig.getoption("--gpu") else "stand-in"


@pytest.mark.gpu
def test_the_report_measures_the_distance_from_fp32_on_the_users_rows(job, gpus):
    rows = random_rows(3000, 33)
    words = (*job.files(NETWORK, rows), "--precision", "BF16", "-o", "results.npy")
    exact = {e: compute(CpuBackend(NETWORK, 1), rows, e) for e in ("labels", "scores")}

    report = one_line(job.run(*words, ranks=MPIRUN and 2, gpus=gpus))
    changed = np.count_nonzero(np.load(job.folder / "results.npy") != exact["labels"])
    assert 1 < changed < 60
    assert f"From fp32 on 3,000 of your rows, bf16 changed {changed} labels" in report
    assert "fused tensor-core CUDA" in report
    assert "33-20-3, bf16" in report
    assert "Redone" not in report

    job.run(*words, "--emit", "scores", gpus=gpus)
    record, scores = job.record(), np.load(job.folder / "results.npy")
    difference = np.abs(scores - exact["scores"]).max()
    assert 1e-4 < difference < 0.03
    assert record["gap_from_fp32"] == {
        "rows": 3000,
        "changed_answers": 0,
        "largest_difference": pytest.approx(difference),
        "relative_difference": pytest.approx(1.3 * difference, rel=0.25),
        "worst_column": ANY,
    }
    assert (record["precision"], record["precision_asked"]) == ("bf16", "bf16")


@pytest.mark.gpu
def test_rows_that_overflow_are_redone_counted_and_the_same_on_any_rank_count(job, gpus):
    rows = random_rows(50, 33)
    rows[[3, 40]] *= 1e5
    rows[9, 0] = np.nan
    words = (*job.files(NETWORK, rows), "7", "--precision", "fp16", "--emit", "scores")
    report = one_line(job.run(*words, "-o", "results.npy", ranks=MPIRUN and 3, gpus=gpus))
    assert "Redone 14 inferences (4%) had values too large or too small for fp16" in report
    assert "try --precision bf16 or fp32" in report
    assert "on 49 of your rows" in report
    record, scores = job.record(), np.load(job.folder / "results.npy")
    assert (record["redone_inferences"], record["invalid_rows"]) == (14, 1)
    assert_right(NETWORK, rows[[3, 40]], scores=scores[[3, 40]])
    assert np.abs(scores[10:] - exact_scores(NETWORK, rows[10:])).max() < 3e-3
    job.run(*words, "-o", "alone.npy", gpus=gpus)
    assert job.read("alone.npy") == job.read("results.npy")


@pytest.mark.gpu
def test_features_that_16_bits_cannot_tell_apart_bring_a_warning(job, gpus):
    """Years, say: 2,000 and a little. The first layer takes the offset off again."""
    first, second = ((step.weight, step.bias) for step in NETWORK.steps[:2])
    network = network_of((first[0], first[1] - 2000 * first[0].sum(axis=1)), second)
    rows = random_rows(100, 33) + 2000
    report = one_line(job.run(*job.files(network, rows), "--precision", "bf16", gpus=gpus))
    assert "Warning: that is far from fp32; use fp16 or fp32" in report
    engine = mpiinfer.Engine(network, "gpu", "fp16")
    engine.scores(rows[:0])
    engine.scores(rows * np.nan)
    with pytest.warns(UserWarning, match=r"on 100 of your rows, fp16 moved .* use fp32") as caught:
        assert engine.scores(rows).tobytes() == engine.scores(rows).tobytes()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.gpu
def test_cupys_tf32_setting_does_not_reach_a_network_on_cublas(job, gpus):
    network, rows = random_network((33, 1100, 3)), random_rows(10, 33)
    words = (*job.files(network, rows), "--emit", "scores", "-o", "results.npy")
    job.run(*words, gpus=gpus, env={"CUPY_TF32": "1"})
    assert job.record()["ranks"][0]["kernel"] == "cuBLAS, layer by layer"
    assert_right(network, rows, scores=np.load(job.folder / "results.npy"))


def test_with_no_gpu_it_runs_in_fp32_and_says_so(job):
    rows = random_rows(10, 33)
    report = one_line(job.run(*job.files(NETWORK, rows), "--precision", "fp16", "-o", "r.npy"))
    assert "Precision computing in fp32: fp16 needs a GPU's tensor cores" in report
    assert "33-20-3, fp32" in report
    assert "From fp32" not in report
    record = job.record("r.timing.json")
    assert (record["precision"], record["precision_asked"]) == ("fp32", "fp16")
    assert_right(NETWORK, rows, labels=np.load(job.folder / "r.npy"))


@pytest.fixture(params=[*BF16_VARIANTS, "real"])
def with_bf16(request):
    """How to launch a job on a CPU that has bf16, and its variant."""
    if request.param != "real":
        return {
            "program": calling(faults.surroundings.emulate_bf16, emulating_library(), request.param)
        }, request.param
    variant, reason = _mpiinfer_cpu.bf16_choice()
    if not variant:
        pytest.skip(reason)
    return {}, variant


def test_bf16_on_a_cpu_is_reported_and_the_same_on_any_rank_count(job, with_bf16):
    (launch, variant), rows = with_bf16, random_rows(500, 33)
    rows[9, 0] = np.nan
    words = (*job.files(NETWORK, rows), "--precision", "bf16", "--emit", "scores")
    report = one_line(job.run(*words, "-o", "results.npy", ranks=3, **launch))
    assert f"Kernel fused {variant} on" in report
    assert "33-20-3, bf16" in report
    assert "From fp32 on 499 of your rows, bf16 moved scores by at most" in report
    assert "1 row with NaN or infinity got no answer" in report
    scores = np.load(job.folder / "results.npy")
    assert 1e-4 < np.abs(scores[10:] - exact_scores(NETWORK, rows[10:])).max() < 0.03
    job.run(*words[:2], 3, *words[2:], "--threads", 2, "-o", "alone.npy", **launch)
    assert job.read("alone.npy") == job.read("results.npy")
    assert f"In bf16 fused {variant}" in one_line(job.run("inspect", words[0], **launch))


def test_a_cpu_that_may_not_use_bf16_runs_in_fp32_and_says_why(job):
    rows, launch = random_rows(10, 33), {"program": calling(faults.surroundings.offer_no_bf16)}
    files = job.files(NETWORK, rows)
    report = job.run(*files, "--precision", "bf16", "--emit", "scores", "-o", "r.npy", **launch)
    assert "Precision computing in fp32: the system refused AMX" in one_line(report)
    assert_right(NETWORK, rows, scores=np.load(job.folder / "r.npy"))
    assert "In bf16 would compute in fp32: the" in one_line(job.run("inspect", files[0], **launch))


@pytest.mark.gpu
def test_fp16x3_is_as_right_as_fp32_and_a_wide_network_stays_in_16_bits(job, gpus):
    rows = random_rows(50, 33)
    rows[3] *= 1e5
    words = ("--emit", "scores", "-o", "results.npy", "--precision")
    report = one_line(job.run(*job.files(NETWORK, rows), *words, "fp16x3", gpus=gpus))
    assert "33-20-3, fp16x3" in report
    assert_right(NETWORK, rows, scores=np.load(job.folder / "results.npy"))

    wide = random_network((33, 1100, 3))
    report = one_line(job.run(*job.files(wide, rows), *words, "fp16", gpus=gpus))
    assert "Kernel cuBLAS, layer by layer" in report
    assert (job.record()["precision"], job.record()["redone_inferences"]) == ("fp16", 1)
    assert np.abs(np.load(job.folder / "results.npy") - exact_scores(wide, rows)).max() < 3e-3


def test_each_rank_that_cannot_use_tensor_cores_is_named_with_its_reason(job, machine):
    machine(cards=[{}, {"capability": 75}, {"fault": "tensor answers"}])
    words = (*job.files(NETWORK, random_rows(30, 33)), "--precision", "fp16", "--device", "gpu")
    report = one_line(job.run(*words, ranks=3, gpus="stand-in"))
    assert "rank 1: computing in fp32: fp16 needs compute capability 8.0" in report
    assert "rank 2: computing in fp32: this model may not suit fp16: GPU 2" in report
    assert "33-20-3, fp16 and fp32" in report
    record = job.record()
    assert [rank["precision"] for rank in record["ranks"]] == ["fp16", "fp32", "fp32"]
    assert (record["precision"], record["gap_from_fp32"]["rows"]) == ("mixed", 10)


def test_ranks_must_ask_for_one_precision(job):
    differing = calling(faults.surroundings.add_words_on_rank_1, "--precision", "fp16")
    files = job.files(NETWORK, random_rows(3, 33))
    assert "different arguments" in job.fail(*files, status=2, ranks=2, program=differing)


def test_inspect_says_whether_tensor_cores_would_serve(job, machine):
    model, _ = job.files(NETWORK, random_rows(1, 33))
    assert "In fp16 fused tensor-core CUDA" in one_line(job.run("inspect", model, gpus="stand-in"))
    wide, _ = job.files(random_network((33, 1100, 3)), random_rows(1, 33))
    report = one_line(job.run("inspect", wide, gpus="stand-in"))
    assert "In bf16 cuBLAS, layer by layer In fp16x3 would compute in fp32: the layers" in report
    machine(cards=[{"capability": 70}])
    assert "In bf16 would compute in fp32" in one_line(job.run("inspect", model, gpus="stand-in"))


@pytest.mark.gpu
def test_an_engine_tells_its_precision_and_warns_if_that_is_not_the_one_asked_for():
    engine, rows = mpiinfer.Engine(NETWORK, "gpu", "fp16"), random_rows(50, 33)
    assert engine.precision == "fp16"
    assert 2e-5 < np.abs(engine.scores(rows) - exact_scores(NETWORK, rows)).max() < 3e-3
    with pytest.warns(UserWarning, match="computes in fp32: the layers have 1,107 inputs"):
        engine = mpiinfer.Engine(random_network((7, 1100, 3)), "gpu", "fp16x3")
    assert (engine.backend, engine.precision) == ("cuda", "fp32")
    with pytest.warns(UserWarning, match="computes in fp32: fp16 needs a GPU"):
        assert mpiinfer.Engine(NETWORK, "cpu", "fp16").precision == "fp32"
