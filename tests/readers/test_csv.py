import csv
import io

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpiinfer import InputError
from mpiinfer.readers.csv import layout, parser, reader, rows
from tests.support.tables import opened, read

CLEAN = [[1.5, -2, 3], [4, 5.25, 6]]


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "rows.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(opened(tmp_path / "rows.csv", **options))

    return load


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c\n1.5,-2,3\n4,5.25,6\n",
        "1.5,-2,3\n4,5.25,6",
        "\ufeff1.5,-2,3\r\n4,5.25,6\r\n",
        "\ufeffa;b;c\r\n1.5;-2;3\r\n4;5.25;6\r\n",
        "a;b;c\n1,5;-2;3\n4;5,25;6\n",
        "a\tb\tc\n1.5\t-2\t3\n4\t5.25\t6\n",
        "a|b|c\n1.5|-2|3\n4|5.25|6\n",
        "a,b,c\r1.5,-2,3\r4,5.25,6\r",
        "a,b,c\r\r\n1.5,-2,3\r\r\n4,5.25,6\r\r\n",
        "\n\na,b,c\n\n1.5,-2,3\n  \n\r\n4,5.25,6\n\n,,\n,,\n",
        "a, b, c\n 1.5, -2, 3 \n+4, 525E-2, 6.\n",
        '"a","b","c"\n"1.5","-2","3"\n"4","5.25","6"\n',
        ",a,b,c\n0,1.5,-2,3\n1,4,5.25,6\n",
        "Unnamed: 0,a,b,c\n0,1.5,-2,3\n1,4,5.25,6\n",
        ",2023,2024,2025\n0,1.5,-2,3\n1,4,5.25,6\n",
        ",0,1,2\n0,1.5,-2,3\n1,4,5.25,6\n",
        "0,1,2\n1.5,-2.0,3.0\n4.0,5.25,6.0\n",
        '"a" "b" "c"\n"1" 1.5 -2 3\n"2" 4 5.25 6\n',
        "# a b c\n1.5e0 -2 3\n4 5.25 6\n",
        "a,b,c,\n1.5,-2,3,\n4,5.25,6,\n",
        "a,b,c\n1.5,-2,3,\n4,5.25,6,\n",
        "1.5,-2,3,,\n4,5.25,6,,\n",
        ",,a,b,c\nu,0,1.5,-2,3\nu,1,4,5.25,6\n",
        "Run 7, of May\n\na,b,c\n1.5,-2,3\n4,5.25,6\n",
        "Measured,,\n2024,,\n,,\na,b,c\n1.5,-2,3\n4,5.25,6\n",
        "sep=;\na;b;c\n1.5;-2;3\n4;5.25;6\n",
        "Measured\n1.5,-2,3\n4,5.25,6\n",
        "    1.5000    -2.0000     3.0000\n    4.0000     5.2500     6.0000  \r\n",
        "a    b     c\n1.5  -2    3\n4    5.25  6",
        "      a     b  c\n0   1.5    -2  3\n1     4  5.25  6\n",
        "# nx = 3\n#\n1.5 -2 3\n # step 2, of 3\n4 5.25 6\n# end\n",
        "# x, y, z\n# made 2024, 5, 7\na,b,c\n1.5,-2,3\n#7,8,9\n4,5.25,6\n",
        "#a,b,c\n1.5,-2,3\n# 1;2;3;4\n4,5.25,6\n",
        pytest.param("# 1 2\n" * 500 + "1.5,-2,3\n4,5.25,6\n", id="many comments"),
        "10%,50%,90%\n1.5,-2,3\n4,5.25,6\n",
        "01.02.2024;02.02.2024;03.02.2024\n1.5;-2;3\n4;5.25;6\n",
        '"(0, 1)",1_1,[2]\n1.5,-2,3\n4,5.25,6\n',
        "400nm,410nm,420nm\n1.5,-2,3\n4,5.25,6\n",
        "2024-01-01,2024-01-02,2024-01-03\n1.5,-2,3\n4,5.25,6\n",
        '"a\n(m)",NA,c\n1.5,-2,3\n4,5.25,6\n',
    ],
)
@pytest.mark.parametrize("many_columns", [1, 100])
def test_how_it_was_saved_changes_nothing(load, monkeypatch, text, many_columns):
    monkeypatch.setattr(parser, "MANY_COLUMNS", many_columns)
    assert load(text) == (CLEAN,)


@pytest.mark.parametrize("suffix", ["dat", "data", "tab", "TXT"])
def test_other_endings(tmp_path, suffix):
    (tmp_path / f"rows.{suffix}").write_text("1.5 -2 3\n4 5.25 6\n")
    assert read(opened(tmp_path / f"rows.{suffix}")) == (CLEAN,)


def test_a_missing_value_is_never_a_zero(load):
    found = load('a,b,c\n,1,2\n1,NA,2\n1,2,""\n"","",""\nnan, ,1e39\n')[0]
    assert found == [[None, 1, 2], [1, None, 2], [1, 2, None], [None] * 3, [None, None, 1e999]]
    assert load(",,1\nNA,NA,NA\n1,2,3\n1,2,3\n")[0][:2] == [[None, None, 1], [None] * 3]


def test_columns_by_name_and_kept_text(load):
    text = 'ID,c,note,A,b\n007,3,"x,\n""y""",1.5,-2\n,6,5" disk,4,5.25\n'
    found = load(text, columns=("a", "B ", "c"), keep=("note", "id", "c"))
    assert found == (CLEAN, ['x,\n"y"', '5" disk'], ["007", ""], ["3", "6"])
    assert load("id,p1,p2,p3\nu,1.5,-2,3\nv,4,5.25,6\n", columns=("p*",)) == (CLEAN,)
    assert load("u,1.5,-2,3\nv,4,5.25,6\n", keep=("column1",)) == (CLEAN, ["u", "v"])
    assert load("id,400,402,404\nu,1.5,-2,3\nv,4,5.25,6\n", keep=("id",))[0] == CLEAN
    assert load("a,b,c\nTrue,0, NA\n false,1,0\n") == ([[1, 0, None], [0, 1, 0]],)


def test_no_row_is_taken_for_a_header_and_no_header_for_a_row(load):
    holed = "0,1,2,3,4,5,6,7\n" + "0.5,0.5,,0.5,0.5,0.5,0.5,0.5\n" * 4
    assert len(load(holed, width=8)[0]) == 4
    with pytest.raises(InputError, match=r"400, 402, .* or the names"):
        load("400,402,404,406,408\n0.5,0.5,0.5,0.5,0.5\n", width=5)
    with pytest.raises(InputError, match="the header may be line 1 or line 2"):
        load("# features\n1.5,-2,3\n4,5.25,6\n", header="yes")
    assert load("400,410,420\n1.5,-2,3,,\n4,5.25,6,,\n", header="yes") == (CLEAN,)
    assert load("c,b,a\n3,-2,1.5,,\n6,5.25,4,,\n", columns=tuple("abc")) == (CLEAN,)
    found = load("t,,,\nu,1.5,-2,3\nv,4,5.25,6\n", keep=("column1",))
    assert found == ([[None] * 3, *CLEAN], ["t", "u", "v"])


@pytest.mark.parametrize("text", ["3|4|5|6|7|8", "1;2;3;4;5", "bought 2 of 3 for 10 at 9 or 8"])
def test_a_column_of_text_does_not_decide_the_separator(load, text):
    rows = f"note,a,b,c\n{text},1.5,-2,3\n{text},4,5.25,6\n"
    assert load(rows, keep=("note",)) == (CLEAN, [text] * 2)


def test_options_settle_what_is_ambiguous(load):
    assert load("400,402,404\n1.5,-2,3\n4,5.25,6\n", header="yes") == (CLEAN,)
    assert load("0,1,2\n1.5,-2,3\n", header="no")[0] == [[0, 1, 2], CLEAN[0]]
    assert load("0,1,2\n3,4,5\n")[0] == [[0, 1, 2], [3, 4, 5]]
    gap = "a,b,c\n1.5,-2,3\n,,\n\n4,5.25,6\n"
    assert load(gap, empty_rows="skip") == (CLEAN,)
    assert load(gap, empty_rows="invalid") == ([CLEAN[0], [None] * 3, CLEAN[1]],)
    assert load("x\n1\n\n2\n", width=1, empty_rows="invalid") == ([[1], [None], [2]],)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "holds no rows"),
        ("a,b,c\n\n", "holds no rows"),
        ("a,b\n1,2\n", r"has 2 features a row \(a, b\), but the model takes 3"),
        ("id,a,b,c\n1,2,3,4\n", r"has 4 features.*--columns.*--keep"),
        (",a,b\n0,1,2\n", r"has 2 features.*an index"),
        ("a,b,c\n1,2,3\n\n1,x,3\n", r"line 4, column 'b': 'x' is not a number"),
        ("x,2,3\n1,2,3\n", r"line 1, column 'column1': 'x'.*--header yes"),
        ("a,b,c\nm,s,kg\n1,2,3\n1,2,3\n", r"line 2, column 'a': 'm'"),
        ("a,b,c\n1,2,3\na,b,c\n1,2,3\n", r"line 3, column 'a': 'a'"),
        ("a,b,c\n1,2,3\n1,2\n1,2,3\n1,2,3\n", "line 3: has 2 cells, but other rows have 3"),
        ("1\n1,2,3\n1,2,3\n", "line 1: has 1 cell,"),
        ("a,b,c\n1,2,3\n1,2,3\n1,2,3\n1,2", "line 5: has 2 cells"),
        ("a,b,c\n1,2,3\n1,2", "line 3: has 2 cells"),
        ('a,b,c\n1,"2,5",3\n', r"line 2, column 'b': '2,5' is not a number"),
        ("a;b;c\n1;2,500;3\n", "line 2: '2,500' may be a fraction or thousands"),
        ("a;b;c\n1;2,5;3\n1;2.5;3\n", r"line 3, column 'b': '2.5'.*-1234,5"),
        ('a,b,c\n1,2,3\n1,2,3\n1,2,"3\n1,2,3\n', "line 4: a quote is never closed"),
        ("a,b,c\n1,2,3\n,,\n1,2,3\n", "line 3: all its cells are empty.*--empty-rows"),
        ("0,1,2\n7,7,7\n", "line 1: its numbers .*--header"),
        ("a,b,c\n0.5,2,3,1\n0.7,5,6,0\n", "line 1: the header has 3 cells, but the rows have 4"),
        ("#DIV/0!,#REF!,#DIV/0!\n1,2,3\n1,2,3\n", "line 1, column 'column1': '#DIV/0!'"),
        (",v,v,w\nt,1,2,3\na,1.5,2.5,3.5\n", "line 1: it repeats a name"),
        ("k,2023,2024,2025\na,1.5,2.0,3.0\n", "line 1: its numbers .2023"),
        ("1,,\nerr,err,err\n1,2,3\n1,2,3\n", "line 2, column 'column1': 'err'"),
        pytest.param("1,2,3,\n" * 300 + "1,2,5,3\n", "line 301: '3' lies past", id="late value"),
        ("a,b,c\n1,2,3\r1,2,3\n1,2,3\n", "line 2: its line ends are mixed"),
        ("a,b,c\n1,2,3\n".encode("utf-16"), "not UTF-8.*--encoding utf-16"),
        ("1,2,3\n#N/A,2,3\n#WERT!,2,3\n", "line 3, column 'column1': '#WERT!'"),
        ("1,2,3\n1,2,3\n#ÜBERLAUF!,2,3\n", "line 3, column 'column1': '#ÜBERLAUF!'"),
        ("1,2,3\n1,2,3\n#N/A Invalid,2,3\n", "line 3, column 'column1': '#N/A Invalid'"),
        ("<0.01,ND,BDL\n1,2,3\n1,2,3\n", "line 1: '<0.01' is not a number"),
        ("  12.5-100.25-200.75\n  1.0  2.0  7.0\n 11.0  2.0  3.0\n", "line 1: has 1 cell"),
        ("1,2,3\n1,2,3\n#####,2,3\n", "line 3, column 'column1': '#####'"),
        ('1,2,3\n1,2,3\n# a,"b\n1,2,3\n# c"\n1,2,3\n1,2,3\n', "line 3: has 2 cells"),
        ("  1.5  2.0  3.0\n 11.5       3.0\n  1.5  2.0  3.0\n  1.5  2.0  3.0\n", "line 2: has 2 c"),
        ("é,b,c\n1,2,3\n".encode("latin-1"), "line 1: not UTF-8.*--encoding"),
    ],
)
@pytest.mark.parametrize("many_columns", [1, 100])
def test_a_flaw_is_named(load, monkeypatch, text, complaint, many_columns):
    monkeypatch.setattr(parser, "MANY_COLUMNS", many_columns)
    with pytest.raises(InputError, match=rf"rows\.csv[:,] .*{complaint}"):
        load(text)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"columns": ("a", "b", "z")}, "'z', which --columns names, is no column.*a, b, c, d, d"),
        ({"columns": ("a", "b", "a")}, "picks 'a' twice"),
        ({"columns": ("a", "b")}, "has 2 features.*correct --columns"),
        ({"keep": ("d",)}, "2 columns are named 'd'"),
    ],
)
def test_a_bad_choice_of_columns(load, options, complaint):
    with pytest.raises(InputError, match=complaint):
        load("a,b,c,d,d\n1,2,3,4,5.5\n", **options)


@given(
    st.lists(st.tuples(st.text('a,"\n\r 1', max_size=9), st.booleans()), min_size=1, max_size=12),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from(["csv", "csv.gz"]),
    st.data(),
)
def test_any_part_has_the_rows_that_were_written(
    tmp_path_factory, cells, newline, block, segment, suffix, data
):
    text = io.StringIO(f"note,x,y{newline}", newline="")
    text.seek(0, 2)
    for number, (cell, has_gap) in enumerate(cells):
        quoting = csv.QUOTE_NONNUMERIC if "\r" in cell else csv.QUOTE_MINIMAL
        csv.writer(text, lineterminator=newline, quoting=quoting).writerow([cell, number, 0.5])
        text.write(newline * has_gap)
    path = tmp_path_factory.getbasetemp() / f"any.{suffix}"
    with pa.output_stream(path) as file:
        file.write(text.getvalue().encode())
    start = data.draw(st.integers(0, len(cells) - 1))
    stop = data.draw(st.integers(start + 1, len(cells)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "BLOCK_BYTES", block)
        patch.setattr(reader, "SEGMENT_BYTES", segment)
        patch.setattr(parser, "MANY_COLUMNS", data.draw(st.sampled_from([1, 100])))
        inputs = opened(path, width=2, keep=("note",))
        values, notes = read(inputs, start, stop, (3, 2))
    assert inputs.count == len(cells)
    assert values == [[number, 0.5] for number in range(start, stop)]
    assert notes == [cell for cell, _ in cells[start:stop]]


def test_a_line_is_counted_across_blocks_and_quoted_line_ends(load, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_BYTES", 20)
    monkeypatch.setattr(reader, "SEGMENT_BYTES", 50)
    with pytest.raises(InputError, match="line 902, column 'c': 'x'"):
        load("n,a,b,c\n" + '"one\ntwo",1,2,3\n\n' * 300 + "n,1,2,x\n", keep=("n",))


@pytest.mark.parametrize(
    "cell",
    ["<0.01", ">5", "1.0D+00", "-2.5d-3", "1.0-100", "$5", "(3)", "5%", "\u22121", "-", "****"],
)
def test_a_first_row_of_near_numbers_is_no_header(load, cell):
    for text, width in ((f"{cell}\n2.5\n3.5\n", 1), (f"{cell},NA,<1\n1,2,3\n4,5,6\n", 3)):
        with pytest.raises(InputError, match="line 1"):
            load(text, width=width)
        assert len(load(text, width=width, header="yes")[0]) == 2
    with pytest.raises(InputError, match="line 1"):  # nor is it a title
        load("<0.01,,\n1,2,3\n4,5,6\n")


def test_a_line_that_starts_with_a_hash_and_could_be_a_row_needs_the_option(load):
    for header in ("id,a,b,c\n", "# run 7\nid,a,b,c\n", "#id,a,b,c\n"):
        text = f"{header}#12,1.5,-2,3\n# a comment\n13,4,5.25,6\n"
        assert load(text, keep=("*id",), comments="no") == (CLEAN, ["#12", "13"])
        assert load(text, keep=("*id",), comments="yes") == (CLEAN[1:], ["13"])
    for text in ("id a b c\nu 1.5 -2 3\n# 4 5.25 6\n", "id,a,b,c\nu,1.5,-2,3\n# v,4,5.25,6\n"):
        with pytest.raises(InputError, match=r"line 3: it starts with #.*--comments yes"):
            load(text, keep=("id",))
        assert load(text, keep=("id",), comments="no")[0] == CLEAN
    assert load("A title\n#id,a,b,c\n#1,1.5,-2,3\n#2,4,5.25,6\n", keep=("#id",))[0] == CLEAN
    assert load("id a b c\nu 1.5 -2 3\n# just some words\nv 4 5.25 6\n", keep=("id",))[0] == CLEAN
    found = load("#f00,1.5,-2,3\nred,4,5.25,6\n", keep=("column1",), comments="no")
    assert found == (CLEAN, ["#f00", "red"])
    with pytest.raises(InputError, match="line 3: has 2 cells"):
        load("id,a,b,c\n#1,1,2,3\n#2,1\n#3,1,2,3\n#4,1,2,3\n", keep=("id",))


@pytest.mark.parametrize(
    ("first", "below"),
    [
        ("400.5,410.5,420.5", "0.5,0.25,0.875"),
        ("2021,2019,2020", "5,90,3"),
        ("7,2,30", "0.5,0.25,0.875"),
        ("0.0,1.0,2.0", "0.5,0.25,0.875"),
        ("0,1,2,3,4,5,6,7", "0,1,5,3,6,4,2,7"),
        ("400.1,402.3,404.4,407,409,412.5,415,419", "0.5,0.1,0.7,0.2,0.4,0.3,0.9,0.6"),
    ],
)
def test_numbers_that_may_be_names_need_the_option(load, first, below):
    text, width = f"{first}\n{below}\n{below}\n", first.count(",") + 1
    with pytest.raises(InputError, match=r"line 1: its numbers .*--header"):
        load(text, width=width)
    assert [len(load(text, width=width, header=word)[0]) for word in ("yes", "no")] == [2, 3]


@pytest.mark.parametrize(
    ("quotes", "cells", "meant"),
    [
        ("none", ['"Big nail', "nut", 'pipe 12"'], None),
        ("backslash", [r'"pipe 12\""', "nut", r'"3\", or 4"'], ['pipe 12"', "nut", '3", or 4']),
        ("backslash", ["nut", r'"a \"b\" c"', "nut"], ["nut", 'a "b" c', "nut"]),
    ],
)
@pytest.mark.parametrize("is_last", [False, True])
def test_quotes_never_swallow_rows(load, quotes, cells, meant, is_last):
    lines = [["note", *"abc"], *([cell, "1.5", "-2", "3"] for cell in cells)]
    text = "".join(",".join(line[is_last:] + line[:is_last]) + "\n" for line in lines)
    with pytest.raises(InputError, match=r"line [123]: .*--quotes"):
        load(text, keep=("note",))
    assert load(text, keep=("note",), quotes=quotes) == (CLEAN[:1] * 3, meant or cells)


def test_quoted_text_with_commas_line_ends_and_backslashes_needs_no_option(load):
    notes = ["a, b, c, d\ne, f, g, h", "C:\\", '{"a": "x\\"y"}']
    csv.writer(text := io.StringIO()).writerows([["n", *"abc"], *([n, *CLEAN[0]] for n in notes)])
    assert load(text.getvalue().replace("C:\\", '"C:\\"'), keep=("n",))[1] == notes


def test_a_header_in_a_comment_names_the_columns(load):
    text = "# run 7\n#  c  b  a\n# ---\n 3 -2   1.5\n 6 5.25 4\n"
    assert load(text, columns=tuple("abc")) == (CLEAN,)


def test_padding_and_gaps_between_spaces(load):
    assert load('"x  y"   1.5 -2 3\n"z"  4  5.25 6\n', keep=("column1",)) == (CLEAN, ["x  y", "z"])
    assert load("1 2 3\n1  3\n1 2 3\n1  3\n")[0] == [[1, 2, 3], [1, None, 3]] * 2
    assert load("a b c\n1  3\n 2 3\n1  3\n")[0] == [[1, None, 3], [None, 2, 3], [1, None, 3]]
    with pytest.raises(InputError, match="may be padding, or a missing value"):
        load("1  3 4\n" * 4, width=2, columns=("column1", "column3"))
    assert load("-1 2 3\n" * 300 + " 1 2 3\n")[0][-2:] == [[-1, 2, 3], [1, 2, 3]]


@pytest.mark.parametrize("ending", ["gz", "bz2", "zst"])
def test_compressed_shards(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(rows, "BLOCK_BYTES", 50)
    expected = [[n, 0.5, -n] for n in range(300)]
    for number in range(3):
        lines = [f"{a},{b},{c}\n".encode() for a, b, c in expected[100 * number :][:100]]
        members = []  # as pigz and cat make them
        for part in ([b"a,b,c\n", *lines[:30]], lines[30:]):
            with pa.output_stream(path := tmp_path / f"{number}.csv.{ending}") as file:
                file.write(b"".join(part))
            members.append(path.read_bytes())
        path.write_bytes(b"".join(members))
    assert read(opened(tmp_path), 77, 251, (9, 3)) == (expected[77:251],)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InputError, match=rf"2\.csv\.{ending}: not a whole"):
        opened(tmp_path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "gbk"])
def test_a_named_encoding(load, encoding):
    text = "id;T °C;b;c\r\né;1,5;-2;3\r\nü;4;5,25;6\r\n".encode(encoding)
    found = load(text, encoding=encoding, keep=("id",), columns=("t °c", "b", "c"))
    assert found == (CLEAN, ["é", "ü"])
    with pytest.raises(InputError, match=r"not ascii text, near .*--encoding"):
        load(text, encoding="ascii")
    with pytest.raises(InputError, match="leave --encoding out"):
        load("\ufeff1,2,3\n", encoding=encoding)


def test_too_many_cells_in_a_line(load):
    with pytest.raises(InputError, match=r"line 1: has 524,289 cells, past the limit"):
        load("1," * layout.MAX_COLUMNS + "1\n")
