"""No output destroys a file that the user did not name."""

import json
import re
import shlex
import subprocess

import pytest

from tests.support.commands import command, environment


def in_shell(job, words, redirection, **launch):
    script = f'"$@" {redirection}'
    arguments = ["bash", "-c", script, "-", *command(*words, **launch)]
    return subprocess.run(
        arguments, cwd=job.folder, env=environment(), capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize(
    ("name", "redirection", "ranks"),
    [
        ("/dev/stdout", ">> job.log", None),
        ("/dev/stdout", ">> job.log", 2),
        ("/dev/stderr", "2>> job.log", None),
        ("/proc/self/fd/7", "7>> job.log", None),
        ("link.json", "| cat >> job.log", None),
    ],
)
def test_a_record_that_goes_to_a_stream_is_added_to_it(job, files, name, redirection, ranks):
    (job.folder / "job.log").write_text("yesterday\n")
    (job.folder / "link.json").symlink_to("/dev/fd/1")
    done = in_shell(job, (*files, "--report", name, "--resume"), redirection, ranks=ranks)
    earlier, added = job.read("job.log").split(b"\n", 1)
    assert (done.returncode, earlier, json.loads(added)["inferences"]) == (0, b"yesterday", 10)
    assert "Total rate" in done.stdout + done.stderr
    assert not list(job.folder.glob(".*"))


def test_the_report_follows_the_record_in_a_log_of_both_streams(job, files):
    in_shell(job, (*files, "--report", "/dev/stdout"), "> job.log 2>&1")
    text = job.read("job.log").decode()
    record, end = json.JSONDecoder().raw_decode(text)
    assert (record["inferences"], text[end:].split()[0]) == (10, "Started")


@pytest.mark.parametrize(
    ("words", "redirection", "complaint"),
    [
        (["-o", "link.csv"], ">> job.log", "stands for an open stream"),
        (["--report", "/dev/stdin"], "< job.log", "not open for writing"),
        (["--report", "/dev/fd/77"], "", "not open for writing"),
    ],
)
def test_any_other_output_to_a_stream_is_refused(job, files, words, redirection, complaint):
    (job.folder / "job.log").write_text("yesterday\n")
    (job.folder / "link.csv").symlink_to("/dev/stdout")
    done = in_shell(job, (*files, *words), redirection)
    assert (done.returncode, job.read("job.log")) == (2, b"yesterday\n")
    assert complaint in done.stderr


def test_a_record_does_not_go_down_the_launcher_s_own_pipes(job, files):
    for number in range(3, 10):
        job.fail(*files, "--report", f"/dev/fd/{number}", status=2, ranks=1)


def test_a_page_does_not_replace_a_log(job, files):
    job.run(*files)
    (job.folder / "job.log").write_text("yesterday\n")
    (job.folder / "link.html").symlink_to("/dev/stdout")
    done = in_shell(job, ("report", ".", "--html", "link.html"), ">> job.log")
    assert (done.returncode, job.read("job.log")) == (2, b"yesterday\n")


def test_a_file_of_the_user_s_under_a_default_name_is_moved_aside(job, files):
    names = ("results.csv", "results.timing.json", "report.html", "results.csv.old")
    for name in names:
        (job.folder / name).write_text(f"my {name}")
    report = " ".join((job.run(*files) + job.run("report", ".", "--html")).split())
    for name, moved in zip(names, (".old2", ".old", ".old", ""), strict=True):
        assert job.read(name + moved) == f"my {name}".encode()
        assert (
            not moved or f"{name} was not as mpiinfer left it, so it is now {name}{moved}" in report
        )

    listing = set(job.folder.iterdir())
    (job.folder / "named.csv").write_text("to be replaced")
    job.run(*files, "--emit", "scores")
    job.run(*files, "-o", "named.csv", "--report", "results.timing.json")
    job.run("report", ".", "--html")
    assert set(job.folder.iterdir()) == listing | {job.folder / "named.csv"}


def test_a_table_that_only_begins_as_results_do_is_moved_aside(job, files):
    (job.folder / "results.csv").write_text("row,column,value\n0,0,1.5\n")
    for _ in range(2):
        job.run(*files, "--report", "elsewhere.json")
    assert job.read("results.csv.old") == b"row,column,value\n0,0,1.5\n"
    assert not (job.folder / "results.csv.old2").exists()


def test_results_that_were_edited_are_moved_aside(job, files):
    job.run(*files)
    edited = job.read() + b"10,checked\n"
    (job.folder / "results.csv").write_bytes(edited)
    job.run(*files)
    assert job.read("results.csv.old2") == edited


def test_a_sweep_keeps_the_user_s_files_in_its_folder(job):
    (job.folder / "plan.csv").write_text("build,false\n")
    for name in ("build.log", ".lock", ".new-ideas"):
        (job.folder / name).write_text("mine")
    for _ in range(2):
        assert job.finish(job.start("sweep", "plan.csv", "-o", ".")).returncode == 1
    assert [job.read(name) for name in ("build.log.old", ".lock", ".new-ideas")] == [b"mine"] * 3
    assert sorted(path.name for path in job.folder.glob("build*")) == ["build.log", "build.log.old"]


def test_a_sweep_that_runs_a_row_again_replaces_only_its_own_files(job, files):
    names = ["a.log", "a.log.old", "a.timing.json", "a.timing.json.old", "a.done"]
    (folder := job.folder / "runs").mkdir()
    for name in names:
        (folder / name).write_text(f'{{"schema": 1, "mine": "{name}"}}')
    counts = []
    for iterations in range(2, 5):
        (job.folder / "plan.csv").write_text(f"a,{shlex.join(command(*files, iterations))}\n")
        assert job.finish(job.start("sweep", "plan.csv", "-o", "runs")).returncode == 0
        counts.append(len(list(folder.iterdir())))
    texts = "".join(path.read_text() for path in folder.iterdir())
    assert sorted(re.findall('"mine": "(.*?)"', texts)) == sorted(names)
    assert counts[1] == counts[2]
