import os
import signal
import sys

import pytest
from hypothesis import settings

from tests.support.commands import STANDIN, Job
from tests.support.machine import Machine
from tests.support.networks import random_network, random_rows

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import the library before mpiinfer does
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use a real GPU, not the CuPy stand-in")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        sys.path.insert(0, str(STANDIN))
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # the stand-in would obey it
        return
    from mpiinfer.devices.discovery import discover_gpus

    if problem := discover_gpus().problem:
        raise pytest.UsageError(f"these tests need a GPU: {problem}")


def pytest_generate_tests(metafunc):
    """Each seed costs a compilation. As tests of their own they spread over the workers."""
    if marker := metafunc.definition.get_closest_marker("seeds"):
        count = marker.kwargs["on_a_gpu" if metafunc.config.getoption("--gpu") else "on_the_shim"]
        metafunc.parametrize("seed", range(count))


def pytest_itemcollected(item):
    starts_a_process = {"job", "standin"} & set(item.fixturenames)
    if starts_a_process or item.get_closest_marker("gpu") or item.path.parent.name == "cuda":
        item.add_marker("slow")


def pytest_exception_interact(node, call):
    """Time on a GPU is short, and a run that is killed never reaches pytest's own summary."""
    if node.config.getoption("--gpu"):
        print(f"\n{node.nodeid}: {call.excinfo.exconly()[:600]}", file=sys.stderr, flush=True)


@pytest.fixture(scope="session", autouse=True)
def _interruptible_jobs():
    """Let tests interrupt their jobs under `nohup make test &`, which ignores these signals.

    A child process inherits SIG_IGN, but a handler that does nothing is reset to the default.
    """
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def _standin_builds(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    builds = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shim"
    builds.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STANDIN_BUILDS", str(builds))
        yield


@pytest.fixture
def machine(monkeypatch, tmp_path_factory):
    return Machine(monkeypatch, tmp_path_factory.mktemp("machine"))


@pytest.fixture
def standin(pytestconfig):
    if pytestconfig.getoption("--gpu"):
        pytest.skip("it looks inside the stand-in")
    import simulated

    return simulated


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture
def files(job):
    """A small job's model and rows, beside earlier results."""
    (job.folder / "results.csv").write_text("earlier")
    return job.files(random_network((33, 20, 3)), random_rows(10, 33))
