from pathlib import Path

import pytest

from mpiinfer import InputError
from mpiinfer.cli.arguments import parse


def config_of(words):
    return parse(words).config


def test_defaults():
    assert config_of([]).iterations == 100_000
    options = config_of(["m", "i"])
    assert (options.iterations, options.device, options.emit) == (1, "auto", None)
    assert (options.gpus, options.wait) == ("local-rank", 2)
    assert (options.output, options.report) == (Path("results.csv"), Path("results.timing.json"))
    assert config_of(["-o", "out/run.2.npy"]).report == Path("out/run.2.timing.json")


@pytest.mark.parametrize(
    "text", ["5000000000", "5,000,000,000", "5_000_000_000", "5e9", " 0.5E+10"]
)
def test_ways_to_write_a_count(text):
    assert config_of(["m", "i", text]).iterations == 5_000_000_000


@pytest.mark.parametrize(
    "text", ["0", "-5", "1.5", "100.000", "1,5", "ten", "", "1e-3", "1.25e1", "9" * 5000]
)
def test_a_bad_count(text):
    with pytest.raises(InputError, match=r"ITERATIONS is .*whole number of at least 1"):
        config_of(["m", "i", text])


@pytest.mark.parametrize("text", ["0,0,2", "0, 0, 2", "0 0 2", "0;0;2;", "[0,0,2]"])
def test_ways_to_write_a_list_of_gpus(text):
    assert config_of(["--gpus", text]).gpus == (0, 0, 2)


@pytest.mark.parametrize("text", ["most-free", "Most_Free", "most free"])
def test_ways_to_write_a_policy(text):
    assert config_of(["--gpus", text]).gpus == "most-free"


@pytest.mark.parametrize(
    "text", ["90", "90s", "1.5m", "1.5 MIN", "0.025h", ".025h", "0.001041667d"]
)
def test_ways_to_write_a_time(text):
    assert config_of(["--wait", text]).wait == pytest.approx(90)


def test_a_file_hides_no_subcommand(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("report").write_text("fc1.weight:")
    assert parse(["report", "rows.csv"]).command == "report"
    assert config_of(["./report", "rows.csv"]).model == Path("report")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["model.txt"], "INPUTS must follow"),
        (["m", "i", "--columns", ","], "give column names"),
        (["--threads", "0"], "--threads is '0'"),
        (["--threads", "5000"], "limit of 4,096"),
        (["--dev", "cpu"], "unrecognized"),
        (["--precision", "fp8"], "invalid choice"),
        (["--gpus", "all"], "--gpus is 'all'; give local-rank, idle, most-free, or a list"),
        (["--gpus", ""], "--gpus is ''"),
        (["--gpus", "GPU-8f3a"], "a UUID goes in CUDA_VISIBLE_DEVICES"),
        (["--gpus", "idle", "devices"], "make devices the first word"),
        (["devices", "--wait", "1"], "see mpiinfer devices --help"),
        (["--seconds", "0"], "give more than 0, and at most 30 days"),
        (["--seconds", "721h"], "at most 30 days"),
        (["--seconds", "soon"], "--seconds is 'soon'"),
        (["m", "i", "5", "--seconds", "2"], "--seconds takes the place of ITERATIONS"),
        (["config"], "give --cflags, --libs, --cmake-dir or --fortran-source"),
        (["export", "m.onnx"], "required: -o"),
        (["--wait", "-1"], "--wait is '-1'"),
        (["--wait", "1:30"], "--wait is '1:30'"),
    ],
)
def test_bad_usage(words, complaint):
    with pytest.raises(InputError, match=complaint):
        config_of(words)


def test_shards_and_then_iterations():
    options = config_of(["m", "b.npy", "--keep", "id", "a.npy", "--keep", '"x,y", z', "1e3"])
    assert (options.inputs, options.iterations) == ((Path("b.npy"), Path("a.npy")), 1000)
    assert options.keep == ("id", "x,y", "z")
    assert config_of(["m", "a.npy", "2.npy"]).iterations == config_of(["m", "7"]).iterations == 1
