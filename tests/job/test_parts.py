"""`-o DIR/`: a folder of Parquet parts."""

import random

import pyarrow.parquet as pq
import pytest

from tests.support import faults
from tests.support.commands import calling
from tests.support.networks import assert_right, random_network, random_rows
from tests.support.tables import save

pd, pl = map(pytest.importorskip, ("pandas", "polars"))  # an offline GPU machine may lack them
NETWORK, ROWS = random_network((5, 20, 3)), random_rows(600, 5)
IDS = [f"u{number}" for number in range(len(ROWS))]


@pytest.fixture
def words(job):
    model, _ = job.files(NETWORK, ROWS)
    rows = save(job.folder / "rows.parquet", ROWS, id=IDS)
    return model, rows, "--keep", "id", "--emit", "scores", "-o", "out/"


def assert_whole(job):
    for read in (lambda path: pq.read_table(path).to_pandas(), pd.read_parquet, pl.read_parquet):
        table = read(job.folder / "out")
        assert (list(table["row"]), list(table["id"])) == (list(range(len(ROWS))), IDS)
        assert_right(NETWORK, ROWS, scores=table[["0", "1", "2"]].to_numpy())
    assert not list(job.folder.glob(".*"))


def interrupt(job, words, **launch):
    assert job.finish(job.start(*words, "--resume", **launch)).returncode != 0
    job.assert_no_process_is_left()


def test_each_rank_writes_its_own_and_earlier_results_make_way(job, words):
    (job.folder / "out").mkdir()
    job.run(*words, ranks=7, program=calling(faults.writing.forbid_sending_results))
    assert_whole(job)
    assert "out is complete" in job.run(*words, "--resume")
    job.run(*words[:2], 3, *words[2:], ranks=2)
    assert_whole(job)
    assert [path.name for path in job.folder.glob("out/*.parquet")] == ["part-000.parquet"]
    assert job.record("out.timing.json")["iterations"] == 3


def test_no_other_folder_is_replaced(job, words):
    job.run(*words)
    (part,) = job.folder.glob("out/*.parquet")
    assert "one of the job's inputs" in job.fail(words[0], "out", "-o", "out/", status=2)
    assert "among the results" in job.fail(*words, "--report", "out/a.json", status=2)
    (job.folder / "theirs").mkdir()
    (job.folder / "theirs" / part.name).write_bytes(part.read_bytes())
    (job.folder / "out" / "notes.txt").touch()
    for name in ("out/", "theirs/", "./", "rows.parquet/"):
        assert "is not replaced" in job.fail(
            *words, "-o", name, "--report", "/dev/stdout", status=2
        )


def test_a_folder_that_comes_during_the_job_is_kept_and_so_is_the_work(job, words):
    process = job.start(*words, program=calling(faults.writing.pause_after_100_rows))
    job.wait_for("paused", process)
    (job.folder / "out").mkdir()
    (job.folder / "out" / "notes.txt").touch()
    (job.folder / "go").touch()
    assert "600 of 600 rows are kept" in job.finish(process).stderr
    (job.folder / "out").rename(job.folder / "theirs")
    job.run(*words, "--resume")
    assert_whole(job)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (1, 2))]
)
def test_kills_at_random_points_on_any_rank_count(job, words, seed):
    rng = random.Random(seed)
    for ranks in (3, 2, None):
        rank, number = rng.randrange(ranks or 1), rng.randint(2, 4) + (0 if ranks else 2)
        interrupt(
            job, words, ranks=ranks, program=calling(faults.writing.kill_at_a_part, number, rank)
        )
        assert not (job.folder / "out").exists()
    gone, damaged, *others = sorted(job.folder.glob(".out.*/pieces/*"))
    gone.unlink()
    damaged.write_bytes(damaged.read_bytes().replace(b"u", b"v", 1))
    kept = sum(pq.read_metadata(path).num_rows for path in others)
    job.run(*words, "--resume", ranks=rng.randint(2, 4))
    assert_whole(job)
    assert 0 < job.record("out.timing.json")["resumed_rows"] <= kept


@pytest.mark.exhaustive
def test_a_kill_at_each_rename_and_removal(job, words):
    for number in range(1, 9):
        job.run(*words, "--emit", "labels")
        interrupt(
            job, words, program=calling(faults.writing.kill_at_step, number, only_final_steps=True)
        )
        if (job.folder / "out").exists():
            assert len(pq.read_table(job.folder / "out")) == len(ROWS)
        job.run(*words, "--resume")
        assert_whole(job)


def test_one_file_does_not_resume_a_folder_of_its_name(job, words):
    interrupt(job, (*words, "-o", "a.parquet/"), program=calling(faults.writing.kill_at_a_part, 3))
    assert "changed since" in job.fail(*words, "-o", "a.parquet", "--resume", status=2)
