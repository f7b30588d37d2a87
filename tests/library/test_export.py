"""`mpiinfer export`, and its file as a model and as a stored format."""

import json
import os
import struct
from dataclasses import replace

import numpy as np
import pytest

import mpiinfer
from mpiinfer.backends.cpu import BF16_VARIANTS, CpuBackend
from mpiinfer.backends.startup_check import choose_probes
from mpiinfer.cli.export import export_model
from mpiinfer.config import ModelFile
from mpiinfer.importers.exported import encode_exported
from mpiinfer.model.network import Network, reference_buffers
from mpiinfer.model.steps import Activate, Combine, Dense, Pick
from tests.support.backends import compute
from tests.support.bf16 import emulating, emulating_library
from tests.support.graphs import (
    Graph,
    assert_close,
    equation_of_state,
    every_step_network,
    random_graph,
)
from tests.support.library import SOURCES, Failure, Model, exported, lib, resealed
from tests.support.networks import assert_right, random_network, random_rows

NETWORK = random_network((5, 8, 3))
CONTENT = encode_exported(NETWORK, choose_probes(NETWORK))


def refusal(path):
    """The message, which C and Python must share."""
    with pytest.raises(Failure) as in_c:
        Model.load(path)
    with pytest.raises(mpiinfer.InputError) as in_python:
        mpiinfer.load(path)
    assert str(in_c.value) == str(in_python.value)
    assert str(in_c.value).startswith(f"{path}: ")
    return str(in_c.value)


def test_a_job_gives_the_same_results_from_an_exported_model(job):
    model, rows = job.files(NETWORK, random_rows(41, 5))
    said = job.run("export", model, "-o", "net.MPIINFER", ranks=2)
    assert said.count("5 inputs, 3 outputs") == 1
    job.run(model, rows, "--emit", "scores", "-o", "before.csv")
    job.run("net.MPIINFER", rows, "--emit", "scores", "-o", "after.csv", ranks=2)
    assert job.read("after.csv") == job.read("before.csv")
    assert "ends in .mpiinfer" in job.fail("export", model, "-o", model, status=2)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_a_network_comes_back_whole(seed, precision, tmp_path):
    network = (
        random_graph(seed, 25, 20).network(precision) if seed else every_step_network(precision)
    )
    names = tuple(f"é{index}" for index in range(network.outputs))
    network = replace(network, output_names=names, notes=("a note",), runtime_reason=None)
    loaded = mpiinfer.load(exported(network, tmp_path))
    assert vars(loaded) | {"steps": ()} == vars(network) | {"steps": (), "unrounded": ()}
    assert encode_exported(loaded, []) == encode_exported(network, [])
    rows = random_rows(9, network.inputs)
    expected = reference_buffers(network, rows)[-1]
    np.testing.assert_allclose(reference_buffers(loaded, rows)[-1], expected, 1e-12, 1e-12)


def test_a_plain_network_keeps_its_digest(tmp_path):
    assert mpiinfer.load(exported(NETWORK, tmp_path)).digest() == NETWORK.digest()


def test_format_1_still_opens():
    """It has every step and function of that format, and is never edited."""
    path = SOURCES / "format-1.mpiinfer"
    stored = json.loads(path.with_suffix(".json").read_text())
    rows, exact = np.float32(stored["rows"]), np.array(stored["scores"])
    network, model = mpiinfer.load(path), Model.load(path)
    assert_close(mpiinfer.Engine(network, "cpu").scores(rows), exact)
    assert_close(model.scores(rows), exact)
    assert model.classify(rows).tolist() == stored["classes"]
    assert lib.mpiinfer_label(model, 2).decode() == network.labels[2] == "névé"
    assert (network.tensor_sizes, network.notes) == ({"t": 2, "q": 3}, ("a note",))
    assert (network.output_names[1], network.output_sizes) == ("y_1", {"y": exact.shape[1]})


def test_a_float64_model_is_exported_and_loaded_in_fp64(job):
    graph, rows = equation_of_state()
    graph.save(job.folder / "model.onnx")
    assert "in fp64" in job.run("export", "model.onnx", "-o", "wide.mpiinfer")
    job.run("export", "model.onnx", "-o", "narrow.mpiinfer", "--precision", "fp32")
    wide, narrow = job.folder / "wide.mpiinfer", job.folder / "narrow.mpiinfer"
    assert (wide.read_bytes()[8], narrow.read_bytes()[8]) == (2, 1)  # their formats
    scores = Model.load(wide, "auto").doubles(rows)
    assert_close(scores, graph.answers(rows), 1e-13)
    assert scores.tobytes() == mpiinfer.Engine(mpiinfer.load(wide), "cpu").scores(rows).tobytes()
    in_fp32 = (Model.load(*each).doubles(rows) for each in ((wide, "fp32"), (narrow, "auto")))
    assert len({each.tobytes() for each in in_fp32}) == 1
    assert lib.mpiinfer_precision(Model.load(narrow, "fp64")) == b"fp64"


def test_values_beyond_float32(tmp_path):
    g = Graph(2)
    path = exported(g.gives(g.Mul("x", [1e60, 1.0])).network("fp64"), tmp_path)
    model = Model.load(path, "auto")
    assert model.doubles(np.ones((1, 2))).tolist() == [[1e60, 1]]
    np.testing.assert_array_equal(model.scores([[1, 1], [0, 2]]), [[np.nan, np.nan], [0, 2]])
    with pytest.raises(Failure, match="beyond the range of fp32; load it in 'fp64'"):
        Model.load(path, "fp32")


def test_every_cut_and_every_changed_byte_is_refused(tmp_path):
    path = tmp_path / "model.mpiinfer"
    for size in range(len(CONTENT)):
        path.write_bytes(CONTENT[:size])
        assert f"cut short: it has {size} bytes" in refusal(path)
        path.write_bytes(CONTENT[:size] + bytes([CONTENT[size] ^ 1]) + CONTENT[size + 1 :])
        assert ("checksum is wrong" in refusal(path)) == (12 <= size < 16 or size >= 24)


def patched(offset, layout, *values):
    content = bytearray(CONTENT)
    struct.pack_into(layout, content, offset, *values)
    return resealed(content)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"fc1.weight:\n1,2,3\n", "not an exported network; make one with `mpiinfer export"),
        (CONTENT + b"\n", f"too long: it has {len(CONTENT) + 1} bytes"),
        (patched(8, "<I", 3), "in format 3, and this release reads 2; upgrade mpiinfer"),
        (patched(24, "<i", 65_537), "65537 values in a row is past the limit of 65536"),
        (patched(40, "<i", 99), "damaged: an unknown step, before byte 44"),
        (patched(48, "<i", 1), "a step reads a later one"),
        (patched(76, "<f", np.inf), "a constant is not finite"),
        (patched(76, "<8f", *[0.5] * 8), "answer to probe row 1 is far from the file's float64"),
    ],
    ids=range(8),
)
def test_a_bad_file(content, complaint, tmp_path):
    (tmp_path / "model.mpiinfer").write_bytes(content)
    assert complaint in refusal(tmp_path / "model.mpiinfer")


@pytest.mark.parametrize(
    "step",
    [
        Activate(0, 4, "tanh"),
        Combine((0, 1), 3, "add"),
        Pick((0,), np.zeros(2, int), np.array([0, 3])),
        Pick((0, 2), np.array([0, 1]), np.zeros(2, int)),
    ],
)
def test_a_step_that_would_read_past_its_buffer(step, tmp_path):
    steps = Dense(0, np.ones((2, 3), "f4"), np.ones(2, "f4")), step
    path = tmp_path / "model.mpiinfer"
    path.write_bytes(encode_exported(Network(3, steps, ("a",) * step.outputs), []))
    assert "it is damaged" in refusal(path)


def test_a_probe_s_class_is_checked(tmp_path):
    probe = next(each for each in choose_probes(NETWORK) if each.labels[0] >= 0)
    wrong = replace(probe, labels=((probe.labels[0] + 1) % 3, -1))
    (tmp_path / "model.mpiinfer").write_bytes(encode_exported(NETWORK, [probe, wrong]))
    assert "probe row 2" in refusal(tmp_path / "model.mpiinfer")


@pytest.mark.slow
@pytest.mark.parametrize("variant", BF16_VARIANTS)
def test_the_probes_allow_for_bf16_but_not_for_a_wrong_answer(variant):
    networks = random_graph(3, 25, 20).network(), random_network((41, 64, 64, 20)), NETWORK
    for each in networks:
        with emulating(emulating_library(), variant):
            backend = CpuBackend(each, 1, variant)
        probes = choose_probes(each)
        rows = np.array([probe.row for probe in probes])
        exact = np.array([probe.scores for probe in probes])
        allowed = np.array([probe.allowed_errors[1] for probe in probes])
        scores, labels = (compute(backend, rows, emit) for emit in ("scores", "labels"))
        assert (np.abs(scores - exact) <= allowed).all()
        assert all(p.labels[1] in (-1, label) for p, label in zip(probes, labels, strict=True))
        assert (np.abs(scores[::-1] - exact) > allowed).any()


def test_what_is_no_small_ordinary_file(tmp_path):
    huge, pipe = tmp_path / "huge.mpiinfer", tmp_path / "pipe.mpiinfer"
    huge.write_bytes(CONTENT)
    os.truncate(huge, 2**36)
    os.mkfifo(pipe)
    cases = {
        huge: "limit of 512 MiB",
        pipe: "not an ordinary",
        tmp_path / "\x1b.mpiinfer": "No such",
    }
    for path, complaint in cases.items():
        with pytest.raises(mpiinfer.InputError, match=complaint):
            mpiinfer.load(path)
        with pytest.raises(Failure, match=f"^[^\x1b]*{complaint}"):
            Model.load(path)


def test_names_that_are_damaged(tmp_path):
    (tmp_path / "model.mpiinfer").write_bytes(resealed(CONTENT.replace(b"row_shape", b"row_shap_")))
    with pytest.raises(mpiinfer.InputError, match="its names cannot be read; export"):
        mpiinfer.load(tmp_path / "model.mpiinfer")


def test_weights_alone_take_their_options(job):
    steps = NETWORK.steps[:2]
    arrays = {f"fc{n}.{k}": getattr(s, k) for n, s in enumerate(steps) for k in ("weight", "bias")}
    np.savez(job.folder / "w.npz", **arrays)
    (job.folder / "names").write_text("sea\nland\nice\n")
    options = "--layers", "fc0,relu,fc1,softmax", "--labels", "names"
    job.run("export", "w.npz", *options, "-o", "w.mpiinfer")
    rows, model = random_rows(5, 5), Model.load(job.folder / "w.mpiinfer")
    assert_right(NETWORK, rows, scores=model.scores(rows), labels=model.classify(rows))
    assert lib.mpiinfer_label(model, 2) == b"ice"


def test_a_scaler_alone(tmp_path):
    g = Graph(3)
    model = Model.load(exported(g.gives(g.Div(g.Sub("x", 2.0), 4.0)).network(), tmp_path))
    assert model.scores([[2, 4, 10]]).tolist() == [[0, 0.5, 2]]


@pytest.mark.parametrize(
    ("width", "operator", "complaint"),
    [(4, "Floor", "Floor.*takes only dense networks"), ("n", "Relu", "any width")],
)
def test_a_model_that_cannot_be_exported(width, operator, complaint, tmp_path):
    g = Graph(width, dtype=np.float32)
    g.gives(getattr(g, operator)("x")).save(tmp_path / "model.onnx")
    with pytest.raises(mpiinfer.InputError, match=complaint):
        export_model(ModelFile(tmp_path / "model.onnx", runtime="fused"), tmp_path / "m.mpiinfer")
    assert not (tmp_path / "m.mpiinfer").exists()
