"""Rows that are already on the card. Real streams and the real PyTorch need a real one."""

import contextlib
import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import mpiinfer
from tests.support.derivatives import assert_right_jacobian, exact_jacobian
from tests.support.graphs import assert_close, plain_graph
from tests.support.networks import assert_right, random_network, random_rows

pytestmark = pytest.mark.gpu

NETWORK, ROWS = random_network((33, 20, 3)), np.round(random_rows(50, 33) * 3)
KERNELS = {"fused": NETWORK, "cuBLAS": random_network((33, 1100, 3))}


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.fixture
def real_card(pytestconfig):
    if not pytestconfig.getoption("--gpu"):
        pytest.skip("needs a real GPU")


@pytest.fixture
def torch(real_card):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


class Foreign:
    """An array of some library that speaks DLPack."""

    def __init__(self, array):
        self.shape, self.__dlpack_device__ = array.shape, array.__dlpack_device__
        self._export = getattr(array, "__dlpack__", lambda: array)

    def __dlpack__(self, **options):
        return self._export(**options)


@pytest.fixture
def fake_torch(cupy, standin, monkeypatch):
    """Like PyTorch, it has a current device of its own, and exports only that one's tensors."""
    devices = [0]

    class Tensor(Foreign):
        detach = float = is_floating_point = lambda self: self
        element_size = staticmethod(lambda: 2)
        device = property(lambda self: self.__dlpack_device__()[1])

        def __dlpack__(self):
            if self.device != devices[-1]:
                raise BufferError("a tensor on another device")
            return super().__dlpack__()

    @contextlib.contextmanager
    def device(index):
        devices.append(index)
        yield
        devices.pop()

    cuda = SimpleNamespace(
        device=device,
        current_device=lambda: devices[-1],
        current_stream=lambda device: SimpleNamespace(cuda_stream=77),
    )
    torch = SimpleNamespace(
        Tensor=Tensor,
        float32=np.float32,
        empty=lambda shape, dtype, device: Tensor(cupy.empty(shape, dtype)),
        cuda=cuda,
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    return torch


@pytest.mark.parametrize("kernel", KERNELS)
def test_cupy_rows_of_any_type_and_stride_stay_on_the_gpu(cupy, kernel):
    engine = mpiinfer.Engine(KERNELS[kernel], "gpu")
    expected = engine.scores(ROWS)
    for rows in (
        cupy.asarray(ROWS.astype(np.float16)),
        cupy.asarray(ROWS.T.astype(float, order="C")).T,
        cupy.asarray(ROWS[::-1].reshape(50, 3, 11).copy())[::-1],
    ):
        scores = engine.scores(rows)
        assert isinstance(scores, cupy.ndarray)
        assert scores.get().tobytes() == expected.tobytes()
    assert_right(KERNELS[kernel], ROWS, labels=engine.classify(cupy.asarray(ROWS)).get())
    assert engine.scores(cupy.asarray(ROWS)[:0]).shape == (0, 3)


def test_a_jacobian_stays_on_the_gpu(cupy):
    graph = plain_graph((3, 8, 2), "Tanh")
    rows = graph.normal(20, 3)
    engine = mpiinfer.Engine(graph.network("fp64"), "gpu")
    scores, jacobian = engine.jacobian(cupy.asarray(rows), wrt=[2, 0])
    assert_close(scores.get(), graph.answers(rows))
    assert_right_jacobian(jacobian.get(), exact_jacobian(graph, rows)[..., [2, 0]])


def test_out_on_the_gpu(cupy):
    engine, rows = mpiinfer.Engine(NETWORK, "gpu"), cupy.asarray(ROWS)
    inside_the_rows = rows.reshape(-1)[:150].reshape(50, 3)
    for out in (cupy.empty((50, 3), "f4"), cupy.empty((3, 50), "f4").T, inside_the_rows):
        assert engine.scores(rows, out=out) is out
        assert_right(NETWORK, ROWS, scores=out.get())


def test_another_librarys_array_goes_in_by_dlpack(cupy):
    engine = mpiinfer.Engine(NETWORK, "gpu")
    assert_right(NETWORK, ROWS, scores=engine.scores(Foreign(cupy.asarray(ROWS))).get())


def test_mistakes(cupy):
    engine, rows = mpiinfer.Engine(NETWORK, "gpu"), cupy.asarray(ROWS)
    for call, complaint in [
        (lambda: mpiinfer.Engine(NETWORK, "cpu").scores(rows), "this engine runs on the CPU"),
        (lambda: engine.scores(rows, out=np.empty((50, 3), "f4")), "only one of rows and out"),
        (lambda: engine.scores(rows, out=cupy.empty((49, 3), "f4")), r"of shape \(50, 3\)"),
        (lambda: engine.classify(rows, out=cupy.empty(50, "i8")), "pass int32"),
        (lambda: engine.scores(rows.T), r"takes \(rows, 33\)"),
        (lambda: engine.scores(cupy.asarray(ROWS * 1j)), "pass real numbers"),
    ]:
        with pytest.raises(mpiinfer.InputError, match=complaint):
            call()


def test_rows_on_another_gpu_are_refused(cupy):
    class Elsewhere:
        shape = ROWS.shape

        def __dlpack_device__(self):
            return 2, 5

    with pytest.raises(mpiinfer.InputError, match="rows is on GPU 5"):
        mpiinfer.Engine(NETWORK, "gpu").scores(Elsewhere())


def test_launches_go_on_the_callers_stream_and_only_strangers_wait(cupy, standin, fake_torch):
    journal, Tensor = standin.journal, fake_torch.Tensor
    engine, rows = mpiinfer.Engine(NETWORK, "gpu"), cupy.asarray(ROWS)
    gc.collect()
    journal.clear()
    results = [engine.scores(each) for each in (rows, Tensor(rows), Foreign(rows))]
    del engine
    gc.collect()
    launches = [("launch", 0), ("launch", 77), ("launch", 0)]
    assert journal == [*launches, ("wait", 0), ("wait for the card", 0)]
    assert [type(result) for result in results] == [cupy.ndarray, Tensor, cupy.ndarray]
    assert_right(NETWORK, ROWS, scores=results[1].__dlpack__().get())


@contextlib.contextmanager
def chosen_by_use(cupy):
    default, stream = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True).use()
    try:
        yield stream
    finally:
        default.use()


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_stream_that_was_chosen_with_use_stays_current(cupy, kernel):
    """Otherwise the caller's next read would go on the default stream, and wait for nothing."""
    mpiinfer.Engine(NETWORK, "gpu")  # claims the card
    with chosen_by_use(cupy) as stream:
        engine = mpiinfer.Engine(KERNELS[kernel], "gpu")
        assert cupy.cuda.get_current_stream() is stream
        queued = engine.scores(cupy.asarray(ROWS))
        from_host = engine.scores(ROWS)
        assert queued.get().tobytes() == from_host.tobytes()
        assert cupy.cuda.get_current_stream() is stream


def test_a_tensor_leaves_cupys_stream_as_it_was(cupy, fake_torch):
    engine = mpiinfer.Engine(NETWORK, "gpu")
    with chosen_by_use(cupy) as stream:
        engine.scores(fake_torch.Tensor(cupy.asarray(ROWS)))
        assert cupy.cuda.get_current_stream() is stream


def test_tensors_need_not_be_on_torchs_current_device(cupy, fake_torch, machine, monkeypatch):
    machine(cards=[{}] * 4)
    monkeypatch.setattr("mpiinfer.api.place_on_host", lambda comm: (3, [{0}] * 4))
    engine = mpiinfer.Engine(NETWORK, "gpu", comm="rank 3's")
    rows, out = cupy.asarray(ROWS), cupy.empty((50, 3), "f4")
    assert_right(NETWORK, ROWS, scores=engine.scores(fake_torch.Tensor(rows))._export().get())
    engine.scores(rows, out=fake_torch.Tensor(out))
    assert_right(NETWORK, ROWS, scores=out.get())
    assert fake_torch.cuda.current_device() == 0
    del engine
    gc.collect()  # while the machine still has that card


def test_torch_tensors_of_any_type_and_stride(torch):
    engine = mpiinfer.Engine(NETWORK, "gpu")
    expected, rows = engine.scores(ROWS), torch.from_numpy(ROWS).cuda()
    for same in (
        rows.bfloat16(),
        rows.double(),
        rows.T.contiguous().T,
        rows.clone().requires_grad_(),
    ):
        scores = engine.scores(same)
        assert scores.is_cuda
        assert scores.cpu().numpy().tobytes() == expected.tobytes()
    out = torch.empty(50, dtype=torch.int32, device="cuda")
    assert engine.classify(rows, out=out) is out
    assert_right(NETWORK, ROWS, labels=out.cpu().numpy())
    with pytest.raises(mpiinfer.InputError, match="pass float32"):
        engine.scores(rows, out=torch.empty(50, 3, dtype=torch.float64, device="cuda"))


@pytest.mark.parametrize("kernel", KERNELS)
def test_work_queues_on_torchs_stream_without_waiting(torch, kernel):
    engine = mpiinfer.Engine(KERNELS[kernel], "gpu")
    real, rows = torch.from_numpy(ROWS).cuda(), torch.zeros(50, 33, device="cuda")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        engine.scores(rows).clone()  # loading a kernel for the first time waits for the card
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        rows.copy_(real)
        scores = engine.scores(rows).clone()
        assert not stream.query()
        assert_right(KERNELS[kernel], ROWS, scores=scores.cpu().numpy())


@pytest.mark.parametrize("kernel", KERNELS)
def test_cupy_streams_share_an_engine_and_may_outlive_it(real_card, cupy, kernel):
    engine = mpiinfer.Engine(KERNELS[kernel], "gpu")
    inputs = [cupy.asarray(random_rows(2_000_000, 33, seed)) for seed in range(2)]
    expected = [engine.scores(rows).get() for rows in inputs]
    streams, results = [cupy.cuda.Stream(non_blocking=True) for _ in inputs], []
    for stream, rows in zip(streams, inputs, strict=True):
        with stream:
            results.append([engine.scores(rows) for _ in range(20)][-1])
    del engine
    gc.collect()
    litter = [cupy.full(2**power, np.nan, np.float32) for power in range(6, 24) for _ in range(4)]
    cupy.cuda.Device().synchronize()
    del litter
    assert [scores.get().tobytes() for scores in results] == [e.tobytes() for e in expected]
