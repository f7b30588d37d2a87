from pathlib import Path

import pytest

from mpiinfer import InputError
from mpiinfer.cli.arguments import parse


def test_defaults():
    assert parse([]).iterations == 100_000
    options = parse(["m", "i"])
    assert (options.iterations, options.device, options.emit) == (1, "auto", None)
    assert (options.output, options.report) == (Path("results.csv"), Path("results.timing.json"))
    assert parse(["-o", "out/run.2.npy"]).report == Path("out/run.2.timing.json")


@pytest.mark.parametrize(
    "text", ["5000000000", "5,000,000,000", "5_000_000_000", "5e9", " 0.5E+10"]
)
def test_ways_to_write_a_count(text):
    assert parse(["m", "i", text]).iterations == 5_000_000_000


@pytest.mark.parametrize(
    "text", ["0", "-5", "1.5", "100.000", "1,5", "ten", "", "1e-3", "1.25e1", "9" * 5000]
)
def test_a_bad_count(text):
    with pytest.raises(InputError, match=r"ITERATIONS is .*whole number of at least 1"):
        parse(["m", "i", text])


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["model.txt"], "INPUTS must follow"),
        (["m", "1out.txt", "2out.txt", "3out.txt"], "INPUTS is one folder"),
        (["--threads", "0"], "--threads is '0'"),
        (["--threads", "5000"], "limit of 4,096"),
        (["--dev", "cpu"], "unrecognized"),
        (["--precision", "fp8"], "invalid choice"),
    ],
)
def test_bad_usage(words, complaint):
    with pytest.raises(InputError, match=complaint):
        parse(words)
