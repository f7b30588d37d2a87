"""Exported models through the command: what is written, what is reported, and `inspect`."""

import csv
import io

import numpy as np
import pytest

from tests.support.graphs import Graph, assert_close, plain_graph, residual_graph

FILES = ("model.onnx", "rows.npy")


def save(job, graph, rows):
    graph.save(job.folder / "model.onnx")
    np.save(job.folder / "rows.npy", rows)


def table(job):
    return list(csv.reader(io.StringIO(job.read().decode(), newline="")))


def test_several_outputs_lie_side_by_side_under_their_names(job):
    g = Graph(2, 3, batch=1, dtype="f4")
    flat = g.Flatten("x")
    g.gives(**{"heat": g.dense(flat, 6, 1), "=flux,\nx": g.Tanh(g.dense(flat, 6, 2))})
    rows = np.asfortranarray(g.rows(7), np.float64)
    exact = g.answers(rows)
    rows[4, 1, 2] = np.nan
    save(job, g, rows)
    job.run(*FILES, ranks=3)
    header, *lines = table(job)
    assert header == ["row", "heat", "'=flux,\nx_0", "'=flux,\nx_1"]
    assert lines.pop(4) == ["4", "nan", "nan", "nan"]
    assert_close(np.float32(lines)[:, 1:], np.delete(exact, 4, axis=0))
    record, on_three = job.record(), job.read()
    assert (record["emit"], record["invalid_rows"]) == ("scores", 1)
    assert record["notes"] == ["rows.npy: float64 values were rounded to fp32"]
    job.run(*FILES)
    assert job.read() == on_three


def test_a_classifier_writes_its_own_labels_unless_told_otherwise(job):
    g = Graph(2, dtype="f4")
    names = g.constant(np.array(["left", "right, up"], object))
    g.gives(g.ArrayFeatureExtractor(names, g.ArgMax("x", axis=1)), g.Softmax("x"))
    save(job, g, np.float16([[1, 0], [0, 1]]))
    assert "float16 values were converted to fp32" in job.run(*FILES)
    assert table(job) == [["row", "label"], ["0", "left"], ["1", "right, up"]]
    job.run(*FILES, "--emit", "scores")
    assert table(job)[0] == ["row", "left", "right, up"]


def test_logits_give_labels_when_asked_and_one_output_cannot(job):
    (job.folder / "names.txt").write_text("a\nb\n")
    np.savez(job.folder / "m.npz", W=np.eye(2)[::-1])
    np.save(job.folder / "rows.npy", [[1, 0]])
    words = ("m.npz", "rows.npy", "--activation", "relu")
    assert "--layout" in job.fail(*words, status=2, ranks=2)
    job.run(*words, "--layout", "IN-OUT", "--labels", "names.txt")
    assert table(job) == [["row", "label"], ["0", "b"]]
    save(job, plain_graph((2, 1), None), np.zeros((1, 2)))
    assert "use --emit scores" in job.fail(*FILES, "--emit", "labels", status=2)


def test_inspect_shows_the_steps_sizes_and_kernel(job, machine):
    residual_graph(3, 8, 1, 2, dtype="f4").save(job.folder / "model.onnx")
    text = job.run("inspect", "model.onnx", ranks=2)
    assert text.count("200 parameters, 168 multiply-adds a row") == 1
    assert "Kernel     fused" in text
    steps = [line[6:].split("  ")[0] for line in text.splitlines()[-7:]]
    assert steps == ["scale", "dense", "normalise", "dense, gelu", "dense", "add", "dense"]
    assert [path.name for path in job.folder.iterdir()] == ["model.onnx"]
    machine(cards=[{"fault": "claim"}])  # inspecting claims no card
    assert "fused CUDA on GPU 0" in job.run("inspect", "model.onnx", gpus="stand-in")
    plain_graph((3, 5000), None, dtype="f4").save(job.folder / "model.onnx")
    assert "cuBLAS" in job.run("inspect", "model.onnx", gpus="stand-in")


def test_inspect_shows_labels_as_text(job):
    g = Graph(2)
    names = g.constant(np.array(["cat", "\x1b[2Jdog"], object))
    g.gives(g.Gather(names, g.ArgMax("x", axis=1))).save(job.folder / "model.onnx")
    assert r"Labels     cat, \x1b[2Jdog" in job.run("inspect", "model.onnx")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["inspect"], "required: MODEL"),
        (["inspect", "absent.onnx"], "absent.onnx: cannot read it"),
        (["inspect", "model.pt"], "torch.onnx.export("),
        (
            ["absent.onnx", "rows.npy", "--activation", "relu"],
            "--activation is for .safetensors and .npz",
        ),
    ],
)
def test_mistakes(job, words, complaint):
    assert complaint in job.fail(*words, status=2)
