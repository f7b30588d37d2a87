import _mpiinfer_cpu
import pytest

from mpiinfer.backends.cpu import CpuBackend
from tests.support.backends import cuda_backend


@pytest.fixture(params=[*_mpiinfer_cpu.variants(), pytest.param("cuda", marks=pytest.mark.gpu)])
def make_backend(request):
    if request.param == "cuda":
        return cuda_backend
    return lambda network: CpuBackend(network, threads=2, variant=request.param)
