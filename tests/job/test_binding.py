"""Which rank gets which card, and what happens when a card fails."""

import json

import numpy as np
import pytest

from tests.support import faults
from tests.support.commands import calling
from tests.support.machine import BUSY, EXCLUSIVE, TAKEN, pci_id
from tests.support.networks import assert_right, random_network, random_rows

NETWORK = random_network((33, 20, 3))
ROWS = random_rows(10, 33)
QUICK_RETRIES = calling(faults.sizes.retry_gpus_quickly)


def cards_of(job):
    return [rank["gpu"] and rank["gpu"]["pci_id"] for rank in job.record()["ranks"]]


def test_ranks_take_gpus_by_local_rank_and_touch_no_other(job, machine):
    machine(cards=[{"name": "First"}, {"name": "Second"}])
    words = (*job.files(NETWORK, ROWS), "--device", "gpu", "-o", "results.npy")
    report = job.run(*words, ranks=3, gpus="stand-in")
    assert_right(NETWORK, ROWS, labels=np.load(job.folder / "results.npy"))
    devices = [rank["device"] for rank in job.record()["ranks"]]
    assert devices == ["GPU 0 (First)", "GPU 1 (Second)", "GPU 0 (First)"]
    assert machine.contexts() == {(0, 0), (1, 1), (2, 0)}
    assert "2 detected, 2 used" in report
    assert "ranks 0, 2 share GPU 0" in report


@pytest.mark.parametrize("setting", [{"MPIR_CVAR_NOLOCAL": "1"}, {"MPIR_CVAR_NUM_CLIQUES": "2"}])
def test_a_host_that_mpi_takes_for_several_is_still_one(job, machine, setting):
    machine(cards=[{}] * 4)
    report = job.run(*job.files(NETWORK, ROWS), ranks=4, gpus="stand-in", env=setting)
    assert machine.contexts() == {(rank, rank) for rank in range(4)}
    assert [rank["local_rank"] for rank in job.record()["ranks"]] == [0, 1, 2, 3]
    assert "4 ranks, 1 host\n" in report


@pytest.mark.parametrize(("places", "used"), [(range(4), 4), ([7] * 4, 1)])
def test_a_scheduler_that_shows_each_rank_only_its_own_gpu(job, places, used):
    machines = [json.dumps({"cards": [{"pci_id": f"0:{place}:0.0"}]}) for place in places]
    own_card = calling(faults.surroundings.set_machines, machines)
    report = job.run(*job.files(NETWORK, ROWS), ranks=4, gpus="stand-in", program=own_card)
    assert [rank["gpu"]["index"] for rank in job.record()["ranks"]] == [0, 0, 0, 0]
    assert f"{used} detected, {used} used" in report
    assert ("ranks 0-3 share GPU 0" in report) == ("Shared" in report) == (used == 1)


@pytest.mark.parametrize(
    ("policy", "places"), [("idle", [3, 2, 1]), ("most-free", [3, 2, 1]), ("3,0,3", [0, 3, 0])]
)
def test_a_policy_when_cuda_and_nvml_differ_in_order(job, machine, policy, places):
    machine(cards=[BUSY, {}, {}, {}], cuda_order=[3, 2, 1, 0])
    report = job.run(*job.files(NETWORK, ROWS), "--gpus", policy, ranks=3, gpus="stand-in")
    assert cards_of(job) == list(map(pci_id, places))
    assert machine.contexts() == set(enumerate(places))
    assert "00:00.0  9.0   0.5/1.0    87%" in report


@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        (["--gpus", "idle", "--wait", "0"], 1, "1 of 2 is idle; GPU 1 (0000:01:00.0) has 87%"),
        (["--gpus", "0,2"], 2, "valid ids are 0 to 1"),
    ],
)
def test_a_policy_that_cannot_be_met_claims_nothing(job, machine, words, status, complaint):
    machine(cards=[{}, BUSY])
    files = job.files(NETWORK, ROWS)
    assert complaint in job.fail(*files, *words, status=status, ranks=2, gpus="stand-in")
    assert machine.attempts() == []


def test_a_taken_exclusive_gpu_is_skipped(job, machine):
    machine(cards=[TAKEN, EXCLUSIVE, EXCLUSIVE])
    report = job.run(*job.files(NETWORK, ROWS), "--device", "gpu", ranks=2, gpus="stand-in")
    assert (machine.refusals(), machine.contexts()) == ([(0, 0)], {(0, 2), (1, 1)})
    assert "GPU 0 is taken by another process" in report


@pytest.mark.parametrize(("policy", "card"), [("local-rank", TAKEN), ("idle", BUSY)])
def test_a_gpu_that_comes_free_during_the_wait(job, machine, policy, card):
    machine(cards=[{}, card | {"until": str(machine.folder / "free")}])
    words = (*job.files(NETWORK, ROWS), "--gpus", policy, "--wait", "1h", "--device", "gpu")
    process = job.start(*words, ranks=2, gpus="stand-in", program=QUICK_RETRIES)
    assert "waiting up to 3,600 s for a GPU" in process.stderr.readline()
    (machine.folder / "free").touch()
    assert job.finish(process).returncode == 0
    assert cards_of(job) == [pci_id(0), pci_id(1)]


def test_with_no_gpu_free_a_rank_retries_once_and_takes_the_cpu(job, machine):
    machine(cards=[EXCLUSIVE, TAKEN])
    report = job.run(*job.files(NETWORK, ROWS), ranks=2, gpus="stand-in")
    assert (machine.refusals(), machine.contexts()) == ([(1, 1)] * 2, {(0, 0)})
    assert job.record()["ranks"][0]["seconds"]["wait"] >= 2
    summary = " ".join(report[report.index("Whole run") :].split())
    assert "Held back rank 1: running on the CPU: GPU 1 (Stand-in GPU) is taken" in summary


def test_with_no_gpu_free_device_gpu_gives_up_on_time(job, machine):
    machine(cards=[EXCLUSIVE, TAKEN])
    words = (*job.files(NETWORK, ROWS), "--device", "gpu", "--wait", "0.5")
    message = job.fail(*words, status=1, ranks=2, gpus="stand-in", program=QUICK_RETRIES)
    assert "a longer --wait would keep trying" in message
    assert 2 <= len(machine.refusals()) <= 7


def test_a_job_that_no_wait_can_help_ends_at_once(job, machine):
    machine(cards=[EXCLUSIVE, TAKEN])
    words = (*job.files(NETWORK, ROWS), "--device", "gpu", "--wait", "1h")
    message = job.fail(*words, status=1, ranks=3, gpus="stand-in")
    assert "for rank 2 on" in message
    assert "is exclusive, and rank 0 has it. " in message


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "reason"),
    [("claim", "CUDARuntimeError"), ("compile", "NVRTC_ERROR"), ("answers", "start-up check")],
)
def test_one_failed_gpu_falls_back_or_aborts(job, machine, fault, reason):
    machine(cards=[{}, {"fault": fault}])
    words = (*job.files(NETWORK, ROWS), "-o", "results.npy")
    report = job.run(*words, ranks=2, gpus="stand-in")
    assert_right(NETWORK, ROWS, labels=np.load(job.folder / "results.npy"))
    first, second = job.record()["ranks"]
    assert (first["backend"], second["backend"]) == ("cuda", "cpu")
    assert reason in second["fallback_reason"]
    assert "rank 1: running on the CPU: GPU 1" in report
    assert "2 detected, 1 used" in report
    assert reason in job.fail(*words, "--device", "gpu", status=1, ranks=2, gpus="stand-in")


def test_a_gpu_without_cupy_says_what_to_install(job):
    without_cupy = calling(faults.surroundings.hide_cupy)
    report = job.run(*job.files(NETWORK, ROWS), gpus="stand-in", program=without_cupy)
    assert "1 detected, 0 used" in report
    assert "cupy-cuda13x[ctk]" in job.record()["ranks"][0]["fallback_reason"]


def test_a_cache_folder_that_the_real_cupy_cannot_create_does_not_stop_it(job):
    a_driver = calling(faults.surroundings.set_cuda_driver, is_installed=True)
    job.run(*job.files(NETWORK, ROWS), env={"CUPY_CACHE_DIR": "/proc/none"}, program=a_driver)
    assert {"CuPy", "NVRTC"} <= set(job.record()["ranks"][0]["versions"])


@pytest.mark.parametrize("folder", ["/proc", "fused", "copy"])
def test_a_kernel_cache_that_cannot_be_used_costs_no_gpu(job, folder):
    """The folder cannot be written, or the entry of one kernel cannot."""
    for kernel in ("fused", "copy"):
        (job.folder / kernel / f"{kernel}.cubin").mkdir(parents=True)
    rows = (ROWS > 0).astype(np.uint8)  # widened by a kernel of CuPy's own
    words = (*job.files(NETWORK, rows), "--device", "gpu", "-o", "results.npy")
    report = job.run(*words, gpus="stand-in", env={"CUPY_CACHE_DIR": folder})
    assert_right(NETWORK, rows, labels=np.load(job.folder / "results.npy"))
    assert job.record()["ranks"][0]["kernel"] == "fused CUDA"
    assert f"Cache CuPy cannot use its kernel cache {folder} (" in " ".join(report.split())


def test_a_usable_kernel_cache_is_used_and_nvrtc_is_recorded(job):
    report = job.run(*job.files(NETWORK, ROWS), gpus="stand-in", env={"CUPY_CACHE_DIR": "a/b"})
    assert (job.folder / "a/b/fused.cubin").exists()
    assert "Cache" not in report
    assert job.record()["ranks"][0]["versions"]["NVRTC"] == "13.0"


@pytest.mark.parametrize(
    ("fault", "reason"), [("fused answers", "start-up check"), ("fused compile", "NVRTC_ERROR")]
)
def test_a_fused_kernel_that_fails_gives_way_to_cublas(job, machine, fault, reason):
    machine(cards=[{}, {"fault": fault}])
    words = (*job.files(NETWORK, ROWS), "--device", "gpu", "-o", "results.npy")
    report = " ".join(job.run(*words, ranks=2, gpus="stand-in").split())
    assert_right(NETWORK, ROWS, labels=np.load(job.folder / "results.npy"))
    first, second = job.record()["ranks"]
    assert (first["kernel"], second["kernel"]) == ("fused CUDA", "cuBLAS, layer by layer")
    assert first["kernel_reason"] is None
    assert reason in second["kernel_reason"]
    assert "rank 1: running through cuBLAS, which is slower: GPU 1" in report


def test_hidden_gpus(job, machine):
    machine(cards=[])
    words = (*job.files(NETWORK, ROWS), "--device", "gpu")
    assert "CUDA_VISIBLE_DEVICES" in job.fail(*words, status=1, gpus="stand-in")


def test_device_cpu_leaves_the_gpus_alone(job, machine):
    machine(cards=[{"fault": "claim"}])
    assert "not looked for" in job.run(
        *job.files(NETWORK, ROWS), "--device", "cpu", gpus="stand-in"
    )
    assert job.record()["ranks"][0]["fallback_reason"] is None


def test_rows_that_do_not_fit_the_gpu(job, machine):
    machine(cards=[{"memory": 100_000}])
    files = job.files(NETWORK, random_rows(1000, 33))
    assert "no room for 1,000 rows" in job.fail(*files, status=1, gpus="stand-in")
