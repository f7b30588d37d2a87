"""What the compiler makes of the kernels."""

import pytest

from mpiinfer.backends.cuda.source import layered_source, read_source, rounded_layered_source
from tests.cuda.check_kernels import TITLES, lines_for
from tests.cuda.compiled import TARGETS, compile_all, source_for
from tests.support.graphs import every_step_network, residual_graph
from tests.support.networks import CONTEST_WIDTHS, random_network

CONTEST = random_network(CONTEST_WIDTHS)


def compiled(network, precision, targets):
    return compile_all([(source_for(network, precision, target)[0], target) for target in targets])


@pytest.mark.exhaustive
def test_the_fp32_kernels_compile_for_every_target_without_a_warning():
    assert all("fused" in kernels for kernels in compiled(CONTEST, "fp32", TARGETS))
    deep = residual_graph(3, 8, 4, 2).network()  # its steps are calls, not inlined
    assert "fused" in compiled(deep, "fp32", [90])[0]
    for kernels in compile_all([(read_source("layered.cu"), target) for target in (75, 120)]):
        assert set(kernels) == {"gather", "run_step", "finish"}  # it has every step


@pytest.mark.exhaustive
def test_the_kernels_around_cublas_compile_in_fp64():
    for kernels in compile_all([(layered_source("fp64"), target) for target in (75, 90, 120)]):
        assert kernels["run_step"].mix["DFMA"] > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp16x3"])
def test_the_tensor_kernel_compiles_for_every_target_that_has_tensor_cores(precision):
    targets = [target for target in TARGETS if target >= 80]
    for kernels in compiled(random_network((33, 20, 3)), precision, targets):
        assert kernels["tensor"].mix["HMMA"] > 0
    for target in (90, 100) if precision == "fp16x3" else targets:
        assert source_for(CONTEST, precision, target)[1] <= TARGETS[target][0] * 1024


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_kernels_that_round_for_cublas_compile_with_no_spills(precision):
    source = rounded_layered_source(CONTEST, precision)
    for kernels in compile_all([(source, target) for target in (80, 120)]):
        assert kernels["round_inputs"].mix["F2FP"] > 0
        assert kernels["round_inputs"].spilled_bytes == kernels["redo"].spilled_bytes == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp16", "fp16x3"])
def test_every_step_compiles_for_the_tensor_cores(precision):
    assert compiled(every_step_network(), precision, [90])[0]["tensor"].mix["HMMA"] > 0


@pytest.mark.exhaustive
def test_the_contest_shape_and_the_widest_of_each_plan_do_not_spill_on_sm_90():
    shapes = [CONTEST_WIDTHS, (1, 1), (104, 104, 104), (256, 256), (9, 512), (9, 1024)]
    jobs = [(source_for(random_network(widths), "fp32", 90)[0], 90) for widths in shapes]
    assert [kernels["fused"].spilled_bytes for kernels in compile_all(jobs)] == [0] * len(shapes)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("precision", "suffix"), [("fp16", ""), ("bf16", ".BF16"), ("fp16x3", "")])
def test_the_contest_shape_runs_on_sm_90s_tensor_cores_with_no_spills(precision, suffix):
    kernel = compiled(CONTEST, precision, [90])[0]["tensor"]
    products = {text.split()[0] for text in kernel.instructions if "HMMA" in text}
    assert products == {f"HMMA.16816.F32{suffix}", f"HMMA.1688.F32{suffix}"}
    assert kernel.mix["HMMA"] * 16 * 8 * 16 >= 32 * 37_000  # a warp's 32 rows
    assert kernel.spilled_bytes == kernel.mix["LDL"] == kernel.mix["STL"] == 0


@pytest.mark.exhaustive
def test_spills_are_seen():
    source = source_for(random_network((9, 104)), "fp32", 90)[0]
    (kernels,) = compile_all([(source.replace("MIN_BLOCKS 2", "MIN_BLOCKS 8"), 90)])
    assert min(kernels["fused"].spilled_bytes, kernels["fused"].mix["STL"]) > 0


def test_a_broken_kernel_does_not_compile():
    with pytest.raises(AssertionError, match="no_such_name"):
        compile_all([(read_source("layered.cu").replace("fmaxf", "no_such_name"), 90)])


@pytest.mark.exhaustive
def test_check_kernels_prints_a_figure_under_each_title_or_a_reason():
    network = random_network((33, 20, 3))
    tensor, rounding = (line.split() for line in lines_for(network, "fp16", 90))
    assert (tensor[:3], rounding[1]) == (["fp16", "tensor", "sm_90"], "round_rows")
    figures = dict(zip(TITLES[1:], map(int, tensor[3:]), strict=True))
    assert figures["All"] > figures["HMMA"] > figures["Spills"] == 0
    assert "needs compute capability 8.0" in lines_for(network, "fp16", 75)[0]
