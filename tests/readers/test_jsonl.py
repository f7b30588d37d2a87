"""JSON Lines, against Python's own json module."""

import gzip
import json

import numpy as np
import pytest

from mpiinfer import InputError
from mpiinfer.readers import jsonl
from tests.support.networks import assert_right, random_network, random_rows
from tests.support.tables import opened, read


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "BLOCK_BYTES", 60)
    monkeypatch.setattr(jsonl, "SEGMENT_BYTES", 170)

    def load(content, name="rows.jsonl", **options):
        content = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(content) if ".gz" in name else content)
        return opened(tmp_path / name, **options)

    return load


@pytest.mark.parametrize("name", ["rows.jsonl", "ROWS.NDJSON", "rows.jsonl.gz"])
@pytest.mark.parametrize("seed", range(5))
def test_any_span_of_rows_however_the_lines_are_written(load, name, seed):
    rng, lines, objects = np.random.default_rng(seed), [], []
    for row in range(40):
        own = {"id": f"2024-01-{row % 9 + 1:02}", "a": row, "b": row + 0.5 * (row > 30)}
        own |= {"c": -row} if row > 20 else {"note": "x\ny" * int(rng.integers(30))}
        objects.append({key: own[key] for key in rng.permutation(list(own)).tolist()})
        lines += [json.dumps(objects[-1]), rng.choice(["\n", "\r\n", "\n\n", " \n \n"])]
    inputs = load(
        "\ufeff" * (seed % 2) + "".join(lines[:-1]), name, columns=(*"abc",), keep=("id",)
    )
    start, stop = sorted(rng.choice(41, 2, replace=False).tolist())
    rows, ids = read(inputs, start, stop)
    assert inputs.count == 40
    assert rows == [[each.get(key) for key in "abc"] for each in objects[start:stop]]
    assert ids == [each["id"] for each in objects[start:stop]]


def test_lists_and_the_fields_of_objects(load):
    inputs = load('{"v": [1, 2], "s": {"t": 3}}\n{"v": null}', columns=("v", "s.t"))
    assert read(inputs) == ([[1, 2, 3], [None] * 3],)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"a": 1, "id": 2', "line 31: .*put one whole object on each line"),
        (b"[1, 2]", "line 31: "),
        (b'{"a": 1, "id": "\xff"}', "line 31: "),
        (b'{"a": "one", "id": 2}', "line (29|3[01]).*one type"),
        (b'{"a": 1, "id": 18446744073709551615}', "holds 18446744073709551615, which would be"),
    ],
)
def test_a_bad_line_is_named(load, line, message):
    good = [b'{"a": 1, "id": 2}'] * 30
    with pytest.raises(InputError, match=message):
        read(load(b"\n".join([*good, line, *good]), width=1, keep=("id",)))


def test_a_line_past_the_limit_is_refused(load, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_LINE_BYTES", 2**20)
    with pytest.raises(InputError, match="line 2: longer than 1 MiB"):
        load('{"a": 1}\n{"a": "' + "x" * 2**21 + '"}', width=1)


def test_a_network_scores_a_folder_of_shards_on_several_ranks(job):
    network, rows = random_network((3, 8, 4)), random_rows(90, 3)
    model, _ = job.files(network, rows)
    (job.folder / "set").mkdir()
    for name, part in zip(
        ("1.jsonl", "2.jsonl", "10.ndjson"), np.split(rows, [50, 50]), strict=True
    ):
        lines = (json.dumps({"features": row}) + "\n" for row in part.tolist())
        (job.folder / "set" / name).write_text("".join(lines))
    job.run(model, "set", "--emit", "scores", "-o", "out.npy", ranks=3)
    assert_right(network, rows, scores=np.load(job.folder / "out.npy"))
