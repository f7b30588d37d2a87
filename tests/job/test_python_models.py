"""FILE.py:NAME in a job: its batches, its results, its failures, and resuming it."""

import json
import os
import re
import textwrap
from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from mpiinfer.backends.python import answers
from mpiinfer.errors import Refusal
from mpiinfer.results.records import nested_columns
from mpiinfer.rows.arrays import records_of
from tests.support import faults
from tests.support.commands import calling
from tests.support.embedding import WORDS, exact_embedding, save_tiny_embedder
from tests.support.grids import save_grid, state, xr
from tests.support.samples import ROOT

ROWS = np.arange(1000 * 6, dtype=np.float32).reshape(1000, 2, 3)
ROW = 'row = batch["data"][:, 0, 0].astype(int) // 6'
TOTAL = 'return batch["data"].sum(axis=(1, 2))'
EXHAUSTIVE = pytest.mark.exhaustive


@pytest.fixture
def job(job):
    np.save(job.folder / "rows.npy", ROWS)
    return job


def model(job, *lines, top=""):
    body = textwrap.indent("\n".join(lines), "    ")
    (job.folder / "m.py").write_text(
        f"import os\nimport numpy as np\n{top}\ndef f(batch):\n{body}\n"
    )
    return "m.py:f"


def results(job, *words, **launch):
    report = job.run(*words, "-o", "out.parquet", **launch)
    return pq.read_table(job.folder / "out.parquet"), " ".join(report.split())


def failure(job, *words, status, **launch):
    done = job.finish(job.start(*words, **launch))
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert not (job.folder / "results.csv").exists()
    job.assert_no_process_is_left()
    return done.stderr


def test_batches_go_by_row_number_across_shards_and_ranks_and_no_row_is_computed_twice(job):
    for number, part in enumerate(np.split(ROWS, [10, 13, 500])):
        np.save(job.folder / f"part{number}.npy", part)
    log = 'open("log", "a").write("".join(f"{each}\\n" for each in row))'
    name = model(job, ROW, log, 'batch["data"][:] = 0', 'return {"first": row * 0 + row[0]}')
    for ranks in (None, 3):
        table, report = results(job, name, "part*.npy", "--batch-size", 24, ranks=ranks)
        assert table["first"].to_pylist() == [row // 24 * 24 for row in range(1000)]
        assert sorted(map(int, job.read("log").split())) == list(range(1000))
        assert "not checked" in report
        (job.folder / "log").unlink()


def test_a_class_is_built_once_on_its_rank_s_gpu_and_cores(job, machine):
    (job.folder / "code").mkdir()
    (job.folder / "code/helper.py").write_text("OFFSET = 5")
    source = """
        import os, threading, cupy, helper
        class Model:
            def __init__(self, device):
                open(f"built-{device}", "x").close()
                self.facts = f"{device} {os.environ['OMP_NUM_THREADS']} {os.sched_getaffinity(0)}"
                self.thread = threading.current_thread()
            def __call__(self, batch):
                assert self.thread is threading.current_thread()
                gpu = cupy.empty(1, "f4").__dlpack_device__()[1] + helper.OFFSET
                return [f"{gpu} {self.facts}"] * len(batch["data"])
    """
    (job.folder / "code/m.py").write_text(textwrap.dedent(source))
    machine(cards=[{}, {}])
    launch = {"ranks": 2, "gpus": "stand-in", "program": calling(faults.sizes.move_no_rows)}
    table, _ = results(job, "code/m.py:Model", "rows.npy", "--batch-size", 100, **launch)
    first, last = (table["output"][at].as_py().split(maxsplit=3) for at in (0, -1))
    cores = len(os.sched_getaffinity(0))
    assert (first[:2], last[:2]) == (["5", "cuda:0"], ["6", "cuda:1"])
    assert int(first[2]) <= max(1, cores // 2)
    assert cores == 1 or first[3] != last[3]


def test_columns_keep_their_types_in_and_out(job):
    table = pa.table(
        {
            "id": [2**60 + n for n in range(4)],
            "count": [1, 2, 3, None],
            "flag": [True, False, True, True],
            "text": ["=1+1", "é", None, ""],
            "blob": [b"\0", b"a\0", None, b""],
            "tokens": [[1, 2], [3, 4], [], None],
            "pair": pa.array([[1, 2]] * 4, pa.list_(pa.float32(), 2)),
            "when": pa.array([0, 1, None, 3], pa.timestamp("us")),
            "meta": [{"a": 1}, {"a": 2}, None, {"a": None}],
        }
    )
    pq.write_table(table, job.folder / "rows.parquet")
    types = '" ".join(each.dtype.kind for each in batch.values())'
    name = model(job, f'batch["types"] = [{types}] * len(batch["id"])', "return batch")
    found, _ = results(job, name, "rows.parquet", "--batch-size", 2, ranks=2)
    assert found["types"].to_pylist() == ["i f b O O O f M O"] * 4
    np.testing.assert_array_equal(found["count"], [1, 2, 3, np.nan])
    assert found.drop(["row", "count", "types"]).to_pylist() == table.drop("count").to_pylist()
    job.run(name, "rows.parquet", "--columns", "id,text,flag,pair")
    assert job.read().decode().splitlines()[:2] == [
        "row,id,text,flag,pair_0,pair_1,types",
        f"0,{2**60},'=1+1,true,1,2,i O b f",
    ]
    assert "which CSV cannot; write .parquet" in job.fail(name, "rows.parquet", status=2)
    message = job.fail(name, "rows.parquet", "-o", "out.npy", status=2)
    assert "'text' holds text, but out.npy needs numbers" in message


def test_a_csv_column_has_one_type_for_the_whole_data_set(job):
    (job.folder / "a.csv").write_text(
        "n;x;gap;zip;ok;words\n1;1;1;10;true;a b\n2;2;2;20;False;NA\n"
    )
    (job.folder / "b.csv").write_text("n;x;gap;zip;ok;words\n3;2,5;NA;007;True;c\n")
    found, _ = results(job, model(job, "return batch"), "a.csv", "b.csv", "--batch-size", 1)
    assert list(map(str, found.schema.types[1:4])) == ["int64", "double", "double"]
    assert found.drop(["row", "gap"]).to_pydict() == {
        "n": [1, 2, 3],
        "x": [1, 2, 2.5],
        "zip": ["10", "20", "007"],
        "ok": [True, False, True],
        "words": ["a b", "NA", "c"],
    }


def test_a_header_above_text_is_never_a_row(job):
    name = model(job, "return batch")
    pd.DataFrame({"text": ["a b", "c"], "lang": ["en", "de"]}).to_csv(job.folder / "a.csv")
    assert results(job, name, "a.csv")[0].drop("row").to_pydict() == {
        "text": ["a b", "c"],
        "lang": ["en", "de"],
    }
    (job.folder / "a.csv").write_text("text,2024\na,1\nb,7\n")
    assert "--header no or --header yes" in job.fail(name, "a.csv", status=2)


def test_a_bad_row_changes_no_other_s_shape_and_a_bad_batch_is_reported(job):
    check = "if set(row) & {1, 50} or len(row) > 90 and row[0] == 900: raise MemoryError"
    name = model(
        job, ROW, check, "return dict(n=row.squeeze(), lists=[[0] * (r % 3) for r in row])"
    )
    table, report = results(job, name, "rows.npy", "--batch-size", 100)
    good = np.delete(np.arange(1000), [1, 50]).tolist()
    assert table.drop_null()["n"].to_pylist() == good
    assert table.drop_null()["lists"].to_pylist() == [[0] * (row % 3) for row in good]
    assert "1 of the batches raised (MemoryError), and worked in parts" in report


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        (pd.DataFrame({"t": ["a", None]}), {"t": ["a", None]}),
        (pd.Series([1, 2]), {"output": [1, 2]}),
        (pl.DataFrame({"id": [2**60, 1], "x": [0.5, 1]}), {"id": [2**60, 1], "x": [0.5, 1]}),
        (pa.table({"id": [2**60, 1], "t": ["a", None]}), {"id": [2**60, 1], "t": ["a", None]}),
        ({"b": [b"a\0", b""], "v": [[1, 2], [3, 4]]}, {"b": [b"a\0", b""], "v": [[1, 2], [3, 4]]}),
        (np.array([1, 2], "m8[D]"), {"output": [timedelta(1), timedelta(2)]}),
        (answers.joined([{"a": [1]}, {"a": [2]}]), {"a": [1, 2]}),
    ],
)
def test_what_a_model_may_return(returned, expected):
    outputs = answers.first_outputs(returned, 2)
    records = records_of(outputs).empty(2)
    for place, array in enumerate([*answers.as_outputs(returned, 2, outputs), True]):
        records[records.dtype.names[place]] = array
    columns = nested_columns(records, outputs)
    assert {e.name: c.to_pylist() for e, c in zip(outputs, columns, strict=True)} == expected


def test_whole_numbers_that_a_float_would_round_are_refused():
    with pytest.raises(Refusal, match="has no one type"):
        answers.first_outputs([2**63 + 1, -1], 2)


def test_rows_that_raise_get_null_and_are_named(job):
    check = 'if set(row) & {0, 700, 701}: raise KeyError("bad \\x1b")'
    name = model(job, ROW, 'batch["data"] += 1', check, 'return {"v": batch["data"], "n": row}')
    table, report = results(job, name, "rows.npy", "--batch-size", 64, ranks=2)
    good = np.delete(np.arange(1000), [0, 700, 701])
    assert table.drop_null()["n"].to_pylist() == good.tolist()
    assert table.drop_null()["v"].to_pylist() == (ROWS[good] + 1).tolist()
    assert "3 rows got no answer Rejected row 0: KeyError: 'bad \\x1b'" in report
    assert re.findall(r"row (\d+):", report) == ["0", "700", "701"]


@pytest.mark.parametrize(
    ("condition", "status", "ending"),
    [
        ("True", 2, "failed on all of its first 256 rows"),
        ("row[-1] > 600", 1, "failed on 256 rows on end, up to row 856"),
        ("row[0] == 960 or os.environ.get('BROKEN')", 1, "now fails on row 0 too"),
    ],
)
def test_a_model_that_keeps_failing_stops_every_rank(job, condition, status, ending):
    name = model(job, ROW, f"if {condition}:", "    os.environ['BROKEN'] = '1'", "    1 / 0", TOTAL)
    lines = failure(job, name, "rows.npy", "--batch-size", 64, status=status, ranks=2).splitlines()
    assert lines[0] == "mpiinfer: Traceback (most recent call last):"
    assert lines[1].endswith('m.py", line 8, in f')
    assert lines[-2] == "ZeroDivisionError: division by zero"
    assert ending in lines[-1]


@pytest.mark.parametrize(
    ("line", "words", "message"),
    [
        ("return row[1:]", "", "rows 0 to 99: its output 'output' has 99 rows, for a batch of 100"),
        ("return row if row[0] < 500 else row / 2", "", "holds float64, but at first held int64"),
        ("return {f'y{row[0]}': row}", "", "it returned y100, but at first y0"),
        ("return row", "--precision fp32", "its own code sets its precision"),
        pytest.param("pass", "", "is a NoneType", marks=EXHAUSTIVE),
        pytest.param("return row * 1j", "", "holds complex128", marks=EXHAUSTIVE),
        pytest.param("return (", "", "m.py, line 6:", marks=EXHAUSTIVE),
        pytest.param("return row", "--jacobian", "needs a dense network", marks=EXHAUSTIVE),
        pytest.param("return dict(a=row, b=row)", "--top 1", "has 2 outputs", marks=EXHAUSTIVE),
    ],
)
def test_a_mistake_gets_one_message(job, line, words, message):
    name = model(job, ROW, line)
    assert message in job.fail(name, "rows.npy", "--batch-size", 100, *words.split(), status=2)


def test_code_runs_only_in_a_job_and_a_wrong_name_is_explained(job):
    name = model(job, TOTAL, top="raise SystemExit('it ran')")
    assert "its code has not been run" in job.run("inspect", name)
    assert "as in m.py:NAME; it has f" in job.fail("m.py", "rows.npy", status=2)
    assert "SystemExit: it ran" in failure(job, name, "rows.npy", status=2)
    model(job, TOTAL)
    assert "no such function or class; choose among f" in job.fail("m.py:g", "rows.npy", status=2)


def test_resume_refuses_other_code_or_other_weights(job):
    def set_weight(value):
        (job.folder / "weight").write_text(str(value))

    stop = "if row[0] == 900 and 'STOP' in os.environ: raise SystemExit"
    scores = "return np.tile([[1, WEIGHT]], 15) * row[:, None]"
    top = "import time\nWEIGHT = float(open('weight').read())"
    name = model(job, ROW, stop, "time.sleep(0.03)", "if row[0]: import helper", scores, top=top)
    (helper := job.folder / "helper.py").write_text("")
    words = name, "rows.npy", "--batch-size", 100, "--resume"
    set_weight(2)
    assert "rows are kept for --resume" in failure(job, *words, status=1, env={"STOP": ""})
    helper.write_text("CHANGED = True")
    assert "the model changed since" in failure(job, *words, status=2)
    helper.write_text("")
    set_weight(2.01)
    assert "other answers than before" in failure(job, *words, status=2)
    set_weight(2 + 1e-9)
    job.run(*words, ranks=2)
    assert job.record()["resumed_rows"] >= 100
    np.testing.assert_allclose(
        pd.read_csv(job.folder / "results.csv").output_1, 2 * np.arange(1000)
    )
    assert "nothing to resume" in job.run(*words)
    set_weight(3)
    assert "other answers than before" in job.fail(*words, status=2)


@pytest.mark.parametrize("timing", [(), (3,)])
def test_it_is_computed_twice_on_request(job, timing):
    words = "rows.npy", *timing, "--verify", "all"
    assert "Checksum   verified" in job.run(model(job, TOTAL), *words)
    random = model(job, 'return np.random.rand(len(batch["data"]))')
    assert "that the model is not random" in job.fail(random, *words, status=1)


def test_timing_computes_every_inference(job):
    name = model(job, 'open(f"log{os.getpid()}", "a").write("." * len(batch["data"]))', TOTAL)
    job.run(name, "rows.npy", "--seconds", 0.2, "--batch-size", 64, "-o", "out.npy", ranks=2)
    computed = sum(path.stat().st_size for path in job.folder.glob("log*"))
    assert computed > job.record("out.timing.json")["inferences"] > 1000
    np.testing.assert_array_equal(np.load(job.folder / "out.npy")[:, 0], ROWS.sum(axis=(1, 2)))


def test_scores_can_be_ranked_and_graded_into_parts(job):
    name = model(job, ROW, "return np.eye(3)[row % 3]")
    (job.folder / "names.txt").write_text("a\nb\nc\n")
    np.save(job.folder / "truth.npy", np.zeros(1000, int))
    words = "--top", 1, "--labels", "names.txt", "--truth", "truth.npy", "-o", "parts/"
    assert "33.40%" in job.run(name, "rows.npy", *words, "--batch-size", 100, ranks=2)
    assert pq.read_table(job.folder / "parts")["label"].to_pylist() == [*"abc" * 333, "a"]


def test_a_grid_gives_its_variables_and_takes_the_outputs(job):
    save_grid(dataset := state(), job.folder / "state.nc")
    name = model(
        job, 'return {"warm": batch["t"] + batch["z"][:, None], "z2": batch["data"][:, 3]}'
    )
    words = "state.nc:t,z", "--feature-dims", "lev", "--output-dims", "lev", "--batch-size", 7
    job.run(name, *words, "-o", "out.nc", ranks=2)
    with xr.open_dataset(job.folder / "out.nc") as found:
        np.testing.assert_array_equal(found.warm, dataset.t + dataset.z)
        np.testing.assert_array_equal(found.z2[0], dataset.z)


def test_each_file_is_a_row_in_natural_order(job):
    (photos := job.folder / "photos/b").mkdir(parents=True)
    names = ["_DSC1.JPG", "a9.jpg", "A10.jpg", "b/1.jpg", "broken.jpg", "gone.jpg", "pipe"]
    for shade, name in enumerate(names[:4]):
        Image.new("L", (8, 8), 10 * shade).save(job.folder / "photos" / name)
    (photos.parent / ".DS_Store").touch()
    (photos.parent / "broken.jpg").write_bytes(b"no photo")
    (photos.parent / "gone.jpg").symlink_to("nowhere")
    (photos / "up").symlink_to("..")
    os.mkfifo(photos.parent / "pipe")
    shades = 'return [np.mean(Image.open(io.BytesIO(each))) for each in batch["bytes"]]'
    name = model(job, shades, top="import io\nfrom PIL import Image")
    table, report = results(job, name, "photos", "--row-per-file", "--batch-size", 2, ranks=2)
    assert table["path"].to_pylist() == [f"photos/{each}" for each in names]
    assert table["output"].to_pylist() == [0, 10, 20, 30, None, None, None]
    assert "row 4: UnidentifiedImageError" in report
    assert "row 5: photos/gone.jpg cannot be read (No such file or directory)" in report
    table, _ = results(job, name, "photos/[aA]*.jpg", "--row-per-file")
    assert table["output"].to_pylist() == [10, 20]
    words = name, "photos", "--row-per-file"
    assert "one of the job's inputs" in failure(job, *words, "-o", "photos/out.csv", status=2)
    with (photos / "film").open("wb") as file:
        file.truncate(2**28 + 1)
    assert "film: larger than a row's limit of 256 MiB" in failure(job, *words, status=2)


def test_the_manual_s_example(job):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-code.md").read_text(), re.DOTALL)[1]
    (job.folder / "lengths.py").write_text(code)
    (job.folder / "texts.jsonl").write_text('{"id": 7, "text": "abc"}')
    table, _ = results(job, "lengths.py:Lengths", "texts.jsonl", "--keep", "id", ranks=2)
    assert table.to_pylist() == [{"row": 0, "id": 7, "length": 6}]


def test_the_embedding_recipe(job):
    save_tiny_embedder(job.folder / "tiny")
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS[5:], rng.integers(1, 9))) for _ in range(150)]
    lines = [{"id": f"{n:03}", "text": text} for n, text in enumerate(texts)] + [{"id": "none"}]
    (job.folder / "texts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    words = f"{ROOT}/examples/embed.py:Embed", "texts.jsonl", "--keep", "id"
    table, _ = results(
        job, *words, ranks=2, env={"EMBED_MODEL": "tiny", "TRANSFORMERS_VERBOSITY": "error"}
    )
    *found, last = table["embedding"].to_pylist()
    assert (table["id"].to_pylist(), last) == ([line["id"] for line in lines], None)
    assert table.schema.field("embedding").type.value_type == pa.float32()
    np.testing.assert_allclose(found, list(map(exact_embedding, texts)), atol=1e-6)
    message = job.fail("tiny/onnx/model.onnx", *words[1:], status=2)
    assert "the column 'text' holds text; tokenise that in a Python model" in message
