"""`mpiinfer devices`, on stand-in cards."""

import json

import hardware

from tests.support import faults
from tests.support.commands import calling
from tests.support.machine import BUSY, TAKEN, pci_id


def words_of(text):
    return " ".join(text.split())


def test_the_log_of_a_crowded_host(job, machine):
    h100 = {"name": "NVIDIA H100 80GB HBM3", "memory": 80 * 2**30}
    machine("0,1,2", cards=[h100 | BUSY, h100 | TAKEN, h100, h100])
    log = job.run("devices", "--gpus", "0,0", ranks=2, gpus="stand-in")
    assert max(map(len, log.splitlines())) <= 80
    for fact in (
        "4 detected, 1 would be used",
        "driver 580.0, driver's CUDA 13.1, CuPy",
        "ranks 0-1 share GPU 0",
        "GPU 2 has no rank",
        "GPU 1 seems taken",
        "other work is on GPU 0",
        "CUDA does not show 1 GPU: CUDA_VISIBLE_DEVICES is 0,1,2",
        "0 0 0-1 H100 80GB HBM3 00:00.0 9.0 79.5/80.0 87% default",
        "1 1 - H100 80GB HBM3 01:00.0 9.0 80.0/80.0 0% exclusive",
    ):
        assert fact in words_of(log)
    assert (machine.attempts(), job.contents()) == ([], {})


def test_json_keeps_its_released_fields(job, machine):
    machine(cards=[TAKEN, {}])
    listing = json.loads(job.run("devices", "--json", ranks=2, gpus="stand-in"))
    (host,) = listing["hosts"]
    assert (listing["schema"], host["ranks"], host["policy"]) == (1, [0, 1], "local-rank")
    assert (host["gpus_detected"], host["gpus_used"], host["idle_ids"]) == (2, 1, ["1"])
    assert {"host", "versions", "cuda_visible_devices", "cuda_problem", "nvml_problem"} <= set(host)
    (without,) = host["ranks_without_gpu"]
    assert (without["rank"], "seems taken" in without["reason"]) == (0, True)
    released = {
        **{"index": 1, "smi_index": 1, "name": "Stand-in GPU", "pci_id": pci_id(1)},
        **{"is_mig_slice": False, "compute_capability": "9.0", "compute_mode": "default"},
        **{"total_bytes": 2**30, "free_bytes": 2**30, "used_bytes": 0, "utilisation": 0},
        **{"used_includes_reserve": False, "processes": 0, "idle": True},
        **{"ranks": [1], "skipped": None},
    }
    assert {name: host["gpus"][1][name] for name in released} == released
    assert host["gpus"][1]["uuid"].startswith("GPU-")


def test_idle_ids_choose_the_idle_gpus(job, machine):
    settings = {"cards": [{}, BUSY, {}, BUSY], "cuda_order": [3, 2, 1, 0]}
    machine(**settings)
    machine(job.run("devices", "--idle", gpus="stand-in").strip(), **settings)
    (host,) = json.loads(job.run("devices", "--json", gpus="stand-in"))["hosts"]
    visible = {gpu["pci_id"] for gpu in host["gpus"] if gpu["index"] is not None}
    assert visible == {pci_id(0), pci_id(2)}


def test_no_idle_gpu_is_an_error(job, machine):
    machine(cards=[BUSY])
    assert "has 87% utilisation" in job.fail("devices", "--idle", status=1, gpus="stand-in")


def test_without_cupy_the_gpus_are_still_shown(job, machine):
    machine(cards=[{}, BUSY], driver="550.54")
    without_cupy = calling(faults.surroundings.hide_cupy)
    log = words_of(job.run("devices", gpus="stand-in", program=without_cupy))
    assert 'pip install "cupy-cuda12x[ctk]"' in log
    assert "01:00.0 9.0 0.5/1.0 87%" in log
    idle = job.run("devices", "--idle", gpus="stand-in", program=without_cupy)
    assert idle == hardware.physical_cards()[0]["uuid"] + "\n"  # CUDA's order is unknown


def test_without_a_driver_it_says_what_to_install(job, machine):
    machine(nvml_errors={"nvmlInit": "NVML Shared Library Not Found"})
    no_cuda = calling(faults.surroundings.set_cuda_driver, is_installed=False)
    log = words_of(job.run("devices", gpus="stand-in", program=no_cuda))
    assert "0 detected" in log
    assert "NVIDIA's driver and then pip install" in log


def test_its_policy_is_read_as_a_jobs_is(job):
    assert (
        json.loads(job.run("devices", "--gpus", "Most_Free", "--json"))["hosts"][0]["policy"]
        == "most-free"
    )
    assert "a UUID goes in" in job.fail("devices", "--gpus", "GPU-8f3a", status=2)
