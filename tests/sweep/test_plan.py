import csv
import io
import shlex

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mpiinfer.errors import InputError
from mpiinfer.sweep.folder import Files
from mpiinfer.sweep.plan import Experiment, read_plan

CLEAN = [("one", ["env", "a b"]), ("two", ["env", "--gpus", "0,1"])]
printable = st.text(st.characters(exclude_categories=["C", "Zl", "Zp"]), min_size=1, max_size=12)


def plan_of(folder, text):
    (folder / "plan.csv").write_bytes(text.encode())
    return [(each.label, each.words) for each in read_plan(folder / "plan.csv", print)]


@pytest.mark.parametrize(
    "text",
    [
        "one,env 'a b'\ntwo,\"env --gpus 0,1\"",
        '\ufeffLabel,Command\r\none,"env ""a b"""\r\n,\r\ntwo,"env --gpus 0,1",,\r\n',
        'label , command\n\n# a remark, or two\n one , env "a b"\ntwo, "env --gpus 0,1" \n',
        "run,command,notes\none,env 'a b',1st\ntwo,\"env --gpus 0,1\",2nd\n",
        "one;env 'a b'\ntwo;env --gpus 0,1\n",
        "sep=;\nMy runs, May;\n;\nLABEL;COMMAND\none;env 'a b'\ntwo;env --gpus 0,1\n",
        "\tcommand\tnotes\tname\n\tenv 'a b'\tfirst\tone\n\tenv --gpus 0,1\t\ttwo\n",
        "label,command\rone,env 'a b'\rlabel,command\rtwo,\"env --gpus 0,1\"\r",
    ],
)
def test_a_plan_as_people_save_it(tmp_path, text):
    assert plan_of(tmp_path, text) == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,env\n\nb\n", "line 3: 'b' has no command"),
        ("a,env\n,env\n", "line 2: it has no label"),
        ("a,env --gpus 0,1\n", "line 1: it has too many cells; put double quotes"),
        ("label,command,notes\na,env --gpus 0,1,\n", "line 2: it has too many cells"),
        ("label,command,notes\na,env 100,000\n", "line 2: '000' may be the next column"),
        ("label,command,notes\na,env --keep id,name\n", "line 2: 'name' may be the next column"),
        ("a,env\nb,env 'open\n", r"line 2: its command cannot be split \(no closing quotation"),
        ('a,"env\nb,env"\n', "line 1: its cells cannot be read"),
        ("a,env\nA,env\n", "line 2: line 1 has that label too"),
        ("a,env\nlabel,command\nb,env\n", "line 1: a command above the header on line 2"),
        ("a,env \0\n", "line 1: it holds a NUL"),
        ("a" * 201 + ",env\n", "line 1: its label is past the limit"),
        ("label,command\n# none yet\n", "holds no experiment"),
        ("", "holds no experiment"),
    ],
)
def test_a_malformed_row_is_named_by_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=f"plan.csv.*{message}"):
        plan_of(tmp_path, text)


def test_a_row_behind_a_hash_is_skipped_aloud(tmp_path, capsys):
    text = '"# first, a remark",\n#1,env\n"#2",env\n'
    assert plan_of(tmp_path, text) == [("#2", ["env"])]
    assert capsys.readouterr().out.endswith("begin with # (line 2)\n")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(printable, st.lists(printable, min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_reads_back_and_its_files_stay_in_the_folder(
    tmp_path, label, words, separator
):
    label, text = f"x{label}x", io.StringIO()
    rows = [("label", "command"), (label, shlex.join(words))]
    csv.writer(text, delimiter=separator).writerows(rows)
    assert plan_of(tmp_path, text.getvalue()) == [(label, words)]
    assert Files(tmp_path, Experiment(2, f"../{label}", words)).log.parent == tmp_path
