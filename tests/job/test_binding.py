"""Which rank gets which card, and what happens when a card fails."""

import numpy as np
import pytest

from tests.support.commands import with_patch
from tests.support.networks import assert_right, random_network, random_rows

NETWORK = random_network((33, 20, 3))
ROWS = random_rows(10, 33)


def test_ranks_take_cards_by_local_rank_and_touch_no_other(job, machine):
    machine(cards=[{"name": "First"}, {"name": "Second"}])
    own_claims = with_patch(
        "import cupy; use = cupy.cuda.Device.use\n"
        "def checked(self): assert self._index == rank % 2; use(self)\n"
        "cupy.cuda.Device.use = checked"
    )
    words = (*job.files(NETWORK, ROWS), "--device", "gpu", "-o", "results.npy")
    report = job.run(*words, ranks=3, gpus="stand-in", program=own_claims)
    assert_right(NETWORK, ROWS, labels=np.load(job.folder / "results.npy"))
    devices = [rank["device"] for rank in job.record()["ranks"]]
    assert devices == ["GPU 0 (First)", "GPU 1 (Second)", "GPU 0 (First)"]
    assert "2 detected, 2 used" in report


def test_a_scheduler_that_shows_each_rank_only_its_own_card(job):
    own_card = with_patch(
        """os.environ['STANDIN_MACHINE'] = '{"cards": [{"pci_id": "0000:0%d:00.0"}]}' % rank"""
    )
    report = job.run(*job.files(NETWORK, ROWS), ranks=3, gpus="stand-in", program=own_card)
    assert [rank["gpu"]["index"] for rank in job.record()["ranks"]] == [0, 0, 0]
    assert "3 detected, 3 used" in report


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("claim", "CUDARuntimeError"), ("compile", "NVRTC_ERROR"), ("answers", "start-up check")],
)
def test_one_failed_card_falls_back_or_aborts(job, machine, fault, reason):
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


def test_a_card_without_cupy_says_what_to_install(job):
    without_cupy = with_patch("sys.modules['cupy'] = None")
    report = job.run(*job.files(NETWORK, ROWS), gpus="stand-in", program=without_cupy)
    assert "1 detected, 0 used" in report
    assert "cupy-cuda13x[ctk]" in job.record()["ranks"][0]["fallback_reason"]


def test_a_cache_folder_that_the_real_cupy_cannot_create(job):
    a_driver = with_patch("import mpiinfer.devices.cards as c; c._has_cuda_driver = lambda: True")
    job.run(*job.files(NETWORK, ROWS), env={"CUPY_CACHE_DIR": "/proc/none"}, program=a_driver)
    assert "set CUPY_CACHE_DIR" in job.record()["ranks"][0]["fallback_reason"]


def test_hidden_cards(job, machine):
    machine(cards=[])
    words = (*job.files(NETWORK, ROWS), "--device", "gpu")
    assert "CUDA_VISIBLE_DEVICES" in job.fail(*words, status=1, gpus="stand-in")


def test_device_cpu_leaves_the_cards_alone(job, machine):
    machine(cards=[{"fault": "claim"}])
    assert "not looked for" in job.run(
        *job.files(NETWORK, ROWS), "--device", "cpu", gpus="stand-in"
    )
    assert job.record()["ranks"][0]["fallback_reason"] is None


def test_rows_that_do_not_fit_the_card(job, machine):
    machine(cards=[{"memory": 100_000}])
    files = job.files(NETWORK, random_rows(1000, 33))
    assert "no room for 1,000 rows" in job.fail(*files, status=1, gpus="stand-in")
