"""What a process learns of the GPUs, from stand-ins for CUDA and NVML."""

import hardware
import pynvml
import pytest

from mpiinfer.devices import discovery
from mpiinfer.devices.assignment import HostAssignment, idle_ids
from mpiinfer.devices.discovery import discover_gpus
from mpiinfer.report.gpus import gpu_remarks, gpu_tables, host_record
from mpiinfer.report.layout import labelled_all
from tests.support.machine import BUSY, TAKEN, pci_id

GIB, MIB = 2**30, 2**20
QUERIES = [name for name in dir(pynvml) if name.startswith("nvml") and "_" not in name]


def assigned(policy="local-rank", ranks=1):
    host = HostAssignment("node", policy, dict.fromkeys(range(ranks), discover_gpus()))
    host.simulate()
    return host


def places(host):
    return [int(card.pci_id[5:7], 16) for _, card in sorted(host.claimed.items())]


def log(host):
    hosts = [host_record(host)]
    lines = labelled_all(gpu_remarks(hosts)) + [
        line for table in gpu_tables(hosts, 8) for line in table
    ]
    return " ".join(" ".join(lines).split())


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, [0, 1, 2]),
        ("2,1", [2, 1, 2]),
        ("0,2,-1,1", [0, 2, 0]),
        ("{uuid}", [1, 1, 1]),
        ("{uuid:.10},0", [1, 0, 1]),
    ],
)
def test_cuda_visible_devices(machine, visible, expected):
    machine(cards=[{}] * 3)
    machine(visible and visible.format(uuid=hardware.physical_cards()[1]["uuid"]), cards=[{}] * 3)
    host = assigned(ranks=3)
    assert places(host) == expected
    assert host_record(host).gpus_detected == 3
    assert ("CUDA does not show" in log(host)) == (visible is not None)
    assert machine.attempts() == []


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles", "GPU-", "7,0"])
def test_cuda_visible_devices_that_shows_none(machine, visible):
    machine(visible, cards=[{}] * 2)
    host = assigned()
    assert f"CUDA_VISIBLE_DEVICES is {visible!r}" in host.bindings()[0].reason
    assert (host.discoveries[0].detected, idle_ids(host)) == (2, [])


@pytest.mark.parametrize("form", ["{slice}", "{slice:.12}", "MIG-{card}/2/0"])
def test_a_mig_slice_has_its_own_readings(machine, form):
    machine(cards=[{"slices": 4}])
    (card,) = hardware.physical_cards()
    second = hardware.slices_of(card)[1]["uuid"]
    machine(form.format(slice=second, card=card["uuid"]), cards=[{"slices": 4}])
    record = host_record(assigned())
    gpu = record.gpus[0]
    assert (gpu.uuid, gpu.is_mig_slice, gpu.ranks) == (second, True, [0])
    assert (gpu.total_bytes, gpu.utilisation, gpu.idle) == (GIB // 4, None, None)
    assert (record.gpus_detected, len(record.gpus)) == (4, 4)


@pytest.mark.parametrize("errors", [{}, {"nvmlInit": "Library Not Found"}])
def test_slices_of_one_gpu_are_not_taken_for_sharing(machine, monkeypatch, errors):
    monkeypatch.setattr("mpiinfer.devices.discovery._has_cuda_driver", lambda: True)
    settings, discoveries = {"cards": [{"slices": 2}], "nvml_errors": errors}, {}
    machine(**settings)
    for rank, part in enumerate(hardware.slices_of(hardware.physical_cards()[0])):
        machine(part["uuid"], **settings)
        discoveries[rank] = discover_gpus()
    host = HostAssignment("node", "local-rank", discoveries)
    host.simulate()
    assert host_record(host).gpus_used == 2
    assert "share" not in log(host)
    assert all(found.visible_devices in log(host) for found in discoveries.values())


def test_hidden_slices_come_with_a_remedy(machine):
    machine(cards=[{"slices": 3}])
    assert "give each rank its own MIG slice" in log(assigned())


def test_a_taken_gpu_is_not_offered_as_unused(machine):
    machine(cards=[{}, TAKEN])
    assert log(assigned()).startswith("Skipped GPU 1 seems taken by another process GPU")


def test_cuda_and_nvml_in_opposite_orders(machine):
    settings = {"cards": [{}, BUSY, BUSY], "cuda_order": [2, 1, 0]}
    machine(**settings)
    host = assigned("idle")
    assert (host.claimed[0].index, host.claimed[0].pci_id) == (2, pci_id(0))
    assert "2 0 0 Stand-in GPU 00:00.0 9.0 1.0/1.0 0% default" in log(host)
    # A number would mean another card to nvidia-smi, or under CUDA_DEVICE_ORDER.
    assert idle_ids(host) == [hardware.physical_cards()[0]["uuid"]]
    machine("0,1", **settings)
    assert (assigned("idle").claimed, idle_ids(assigned())) == ({}, [])


@pytest.mark.parametrize(
    ("card", "is_idle"),
    [
        ({"used": GIB // 20 - 1}, True),
        ({"used": GIB // 20 + 1}, False),
        ({"utilisation": 1}, False),
        ({"memory": 4 * GIB, "reserved": 300 * MIB, "used": 2 * MIB}, True),
    ],
)
def test_what_counts_as_idle(machine, card, is_idle):
    machine(cards=[card])
    assert bool(assigned("idle").claimed) == is_idle
    assert "reserve" not in log(assigned("idle"))


def test_the_log_says_when_memory_in_use_includes_the_reserve(machine):
    card = {"memory": 4 * GIB, "reserved": 300 * MIB, "used": 2 * MIB}
    machine(cards=[card], nvml_errors={"v2": "Function Not Found"})
    assert "7.4% of its memory in use (with the driver's reserve)" in log(assigned("idle"))
    assert "only its v1 figure" in log(assigned())


@pytest.mark.parametrize("error", ["Not Supported", "Insufficient Permissions", "Old Driver"])
@pytest.mark.parametrize("query", QUERIES)
def test_any_nvml_query_may_fail(machine, monkeypatch, query, error):
    monkeypatch.setattr("mpiinfer.devices.discovery._has_cuda_driver", lambda: True)
    machine(cards=[{}, {}], nvml_errors={query: error})
    host = assigned(ranks=2)
    assert places(host) == places(assigned("most-free", 2)) == [0, 1]
    assert len(host_record(host).gpus) == 2
    load = ("Init", "GetCount", "GetHandleByIndex", "PciInfo", "MemoryInfo", "UtilizationRates")
    is_load_unknown = query.endswith(load)
    assert ("unknown" in log(host)) == (is_load_unknown or query.endswith("ComputeMode"))
    assert idle_ids(host) == ([] if is_load_unknown else ["0", "1"])
    assert bool(assigned("idle").claimed) != is_load_unknown


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"cuda_error": 35, "driver": "535.104.05"}, "cupy-cuda12x"),
        ({"cuda_error": 35, "cards": [{"capability": 70}]}, "cupy-cuda12x"),
        ({"cuda_error": 803}, "that CuPy suits the driver"),
        ({"cards": []}, "ask the scheduler"),
    ],
)
def test_cuda_that_does_not_start_has_a_remedy(machine, settings, remedy):
    machine(**settings)
    assert remedy in discover_gpus().problem


def test_a_driver_that_is_installed_but_does_not_start(machine, monkeypatch):
    monkeypatch.setattr("mpiinfer.devices.discovery._has_cuda_driver", lambda: False)
    machine(nvml_errors={"nvmlInit": "Driver Not Loaded"})
    assert "driver does not start (Driver Not Loaded)" in discover_gpus().problem


def test_gpus_on_the_bus_with_no_driver(monkeypatch, tmp_path):
    for name, vendor, kind in (
        ("gpu", "10de", "0302"),
        ("audio", "10de", "04"),
        ("bmc", "1", "03"),
    ):
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text(f"0x{vendor}\n")
        (tmp_path / name / "class").write_text(f"0x{kind}00\n")
    monkeypatch.setattr(discovery, "_PCI_DEVICES", tmp_path)
    assert "has 1 of NVIDIA's GPUs; install the driver" in discovery._why_no_driver(
        "Library Not Found"
    )
