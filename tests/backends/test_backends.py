"""What every kernel must do. The CUDA cases run on the shim, or on a card under --gpu."""

import _mpiinfer_cpu
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpiinfer
from mpiinfer.backends.checksum import expected_checksum
from mpiinfer.backends.cpu import CpuBackend
from mpiinfer.backends.startup_check import startup_check
from mpiinfer.model.network import Network
from mpiinfer.rows.arrays import LABELS, result_spec
from mpiinfer.rows.block import Rows
from tests.support.backends import compute, cuda_backend, spoil_rows_and_check
from tests.support.networks import (
    CONTEST_WIDTHS,
    assert_right,
    network_of,
    random_network,
    random_rows,
)
from tests.support.samples import all_rows, sample_files

SMALL = (33, 20, 3)
TOO_WIDE_TO_FUSE = (7, 1100, 3)


def assert_backend_right(backend, rows):
    answers = {emit: compute(backend, rows, emit) for emit in ("scores", "labels")}
    assert_right(backend.network, rows, **answers)


@pytest.mark.parametrize("sample", sample_files())
def test_sample_models_read_their_letters(make_backend, sample):
    model, inputs = sample_files()[sample]
    backend = make_backend(mpiinfer.load(model))
    rows = all_rows(inputs, 225)
    assert compute(backend, rows, "labels").tolist() == list(range(52))
    assert_backend_right(backend, rows)
    startup_check(backend)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "widths",
    [
        (1, 1),
        (3, 1, 33),
        (64, 128, 64),
        (9, 200, 130),
        (40, 500, 5),
        (5, 1024),
        (3, *[4] * 9),
        (3, *[2] * 65),
    ],
    ids=lambda widths: "-".join(map(str, widths[:4])),
)
def test_shapes_at_the_edges_of_each_plan(make_backend, widths):
    assert_backend_right(make_backend(random_network(widths)), random_rows(161, widths[0]))


@pytest.mark.parametrize("widths", [SMALL, TOO_WIDE_TO_FUSE])
def test_any_row_count_gives_a_row_the_same_bits(make_backend, widths):
    backend = make_backend(random_network(widths))
    rows = random_rows(700, widths[0], zeros=0.9)
    whole = compute(backend, rows, "scores")
    assert_right(backend.network, rows, scores=whole)
    for count in (1, 127, 128, 129, 257):
        assert compute(backend, rows[-count:], "scores").tobytes() == whole[-count:].tobytes()


@pytest.mark.parametrize("widths", [SMALL, TOO_WIDE_TO_FUSE])
@pytest.mark.parametrize("emit", ["labels", "scores"])
def test_inferences_go_round_the_rows_from_any_start(make_backend, widths, emit):
    backend = make_backend(random_network(widths))
    rows = random_rows(7, widths[0])
    once, held = compute(backend, rows, emit), backend.upload(Rows.of(rows))
    wanted = result_spec(backend.network, emit)
    stored = wanted.empty(600)
    backend.run_resident(held, 5, 600, wanted, stored)
    assert stored.tobytes() == once[(5 + np.arange(600)) % 7].tobytes()
    halves = (
        backend.run_resident(held, first, count, wanted, None)
        for first, count in ((0, 5), (5, 600))
    )
    assert sum(done.checksum for done in halves) % 2**64 == expected_checksum(once, 605)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("widths", "precision"), [(SMALL, "fp32"), (SMALL, "fp16"), (TOO_WIDE_TO_FUSE, "fp32")]
)
def test_cuda_starts_from_an_inference_past_32_bits(widths, precision):
    backend, rows = cuda_backend(random_network(widths), precision), random_rows(7, widths[0])
    once, stored, first = compute(backend, rows, "labels"), np.empty(300, np.int32), 2**33 + 5
    done = backend.run_resident(backend.upload(Rows.of(rows)), first, 300, LABELS, stored)
    assert stored.tolist() == once[(first + np.arange(300)) % 7].tolist()
    before, after = (expected_checksum(once, count) for count in (first, first + 300))
    assert done.checksum == (after - before) % 2**64


@pytest.mark.gpu
def test_a_batch_of_cublas_ends_at_an_inference_past_32_bits():
    import cupy

    from mpiinfer.backends.cuda.launchers import Work

    finish = cuda_backend(random_network(TOO_WIDE_TO_FUSE))._launcher._finish
    start, tallies = 2**33 + 5, cupy.zeros(513, np.uint64)
    counts, flags = np.int64([7, 0, start + 100]), np.int32([False, False])
    work = Work(*counts, *flags, cupy.empty(1, np.int32), tallies)
    place = np.int32(0), np.int32(1), np.int64(start)
    finish((1,), (256,), (cupy.zeros(256, np.float32), *place, *work))  # every label is 0
    before, after = (expected_checksum(np.zeros(7, "i4"), n) for n in (start, start + 100))
    assert int(tallies.get().sum()) == (after - before) % 2**64


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_launch_of_more_than_32_bits_of_inferences(pytestconfig, precision):
    if not pytestconfig.getoption("--gpu"):
        pytest.skip("needs a real GPU")
    backend, rows, count = cuda_backend(random_network(SMALL), precision), random_rows(7, 33), 2**32
    once = compute(backend, rows, "labels")
    done = backend.run_resident(backend.upload(Rows.of(rows)), 0, count + 300, LABELS, None)
    assert done.checksum == expected_checksum(once, count + 300)


@pytest.mark.parametrize("widths", [SMALL, TOO_WIDE_TO_FUSE])
def test_a_row_that_is_not_finite_gets_no_answer_and_harms_no_other(make_backend, widths):
    backend = make_backend(random_network(widths))
    rows = random_rows(40, widths[0])
    spoil_rows_and_check(backend, rows)


def test_relu_hides_neither_an_infinite_input_nor_an_overflow(make_backend):
    first = (np.full((20, 33), -4), np.zeros(20))
    backend = make_backend(network_of(first, (np.ones((3, 20)), [0, 1, 0])))
    rows = np.zeros((3, 33), np.float32)
    rows[:, 0] = 1, np.inf, 3e38
    assert compute(backend, rows, "labels").tolist() == [1, -1, -1]


def test_a_tie_goes_to_the_first_class_and_huge_logits_do_not_overflow(make_backend):
    backend = make_backend(
        network_of((np.zeros((20, 33)), np.zeros(20)), (np.zeros((3, 20)), [-3e38, 3e38, 3e38]))
    )
    rows = random_rows(2, 33)
    assert compute(backend, rows, "labels").tolist() == [1, 1]
    assert compute(backend, rows, "scores").tolist() == [[0, 0.5, 0.5]] * 2


def test_a_network_without_softmax_gives_its_raw_outputs(make_backend):
    step = random_network((3, 2)).steps[0]
    backend = make_backend(Network(3, (step,), ("x", "y")))
    rows = random_rows(50, 3)
    exact = rows.astype(float) @ step.weight.T + step.bias
    assert np.abs(compute(backend, rows, "scores") - exact).max() <= 2e-5 * np.abs(exact).max()
    startup_check(backend)


@pytest.mark.exhaustive
def test_the_widest_layers_allowed_stay_within_tolerance(make_backend, pytestconfig):
    is_shim = make_backend is cuda_backend and not pytestconfig.getoption("--gpu")
    for widths in ((65_536, 20, 3), (3, 8192 if is_shim else 65_536)):  # the shim is slow
        assert_backend_right(make_backend(random_network(widths)), random_rows(5, widths[0]))


@pytest.mark.parametrize("variant", _mpiinfer_cpu.variants())
@settings(max_examples=150)
@given(
    widths=st.lists(st.integers(1, 130), min_size=2, max_size=7),
    count=st.integers(1, 400),
    zeros=st.sampled_from([0.0, 0.7, 1.0]),
    seed=st.integers(0, 999),
)
def test_random_networks_on_the_cpu(variant, widths, count, zeros, seed):
    backend = CpuBackend(random_network(widths, seed), threads=3, variant=variant)
    assert_backend_right(backend, random_rows(count, widths[0], seed, zeros))
    startup_check(backend)


@pytest.mark.gpu
@pytest.mark.seeds(on_a_gpu=40, on_the_shim=4)
def test_random_networks_on_cuda(seed):
    rng = np.random.default_rng(seed)
    widths = rng.integers(1, (301, 20)[seed % 2], rng.integers(2, 5)).tolist()
    rows = random_rows(rng.integers(1, 401), widths[0], seed, zeros=(0.0, 0.7, 1.0)[seed % 3])
    assert_backend_right(cuda_backend(random_network(widths, seed)), rows)


@pytest.mark.gpu
def test_the_contest_shape_is_fused_and_a_wide_one_is_not():
    assert cuda_backend(random_network(CONTEST_WIDTHS)).kernel == "fused CUDA"
    assert cuda_backend(random_network(TOO_WIDE_TO_FUSE)).kernel == "cuBLAS, layer by layer"


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [SMALL, TOO_WIDE_TO_FUSE])
def test_a_full_gpu_takes_several_rounds_of_tiles(widths):
    backend = cuda_backend(random_network(widths))
    assert_backend_right(backend, random_rows(3 * backend.full_load + 1, widths[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [SMALL, TOO_WIDE_TO_FUSE])
def test_cuda_writes_nothing_past_its_results(widths):
    import cupy

    from mpiinfer.backends.cuda.launchers import Work

    backend = cuda_backend(random_network(widths))
    results = cupy.asarray(np.full((400, widths[-1]), 7, np.float32))
    counts, flags = map(np.int64, (129, 0, 129)), map(np.int32, (True, True))
    work = Work(*counts, *flags, results, cupy.zeros(513, np.uint64))
    backend._launcher.launch(backend.upload(Rows.of(random_rows(129, widths[0]))), work)
    assert (results.get()[:129] <= 1).all()
    assert (results.get()[129:] == 7).all()
