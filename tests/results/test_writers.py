import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpiinfer import InputError
from mpiinfer.results import parquet
from mpiinfer.results.base import Batch, ResultColumns
from mpiinfer.results.csv import CsvWriter
from mpiinfer.rows.arrays import LABELS, ResultSpec


def written(writer_type, results, labels, numbers=None, size=2, **kept):
    kept = {name: pa.array(values) for name, values in kept.items()}
    scores = ResultSpec("scores", results.shape[1:], results.dtype)
    wanted, types = LABELS if results.ndim == 1 else scores, [c.type for c in kept.values()]
    writer = writer_type(
        ResultColumns(len(results), wanted, tuple(labels), numbers, tuple(kept), types)
    )
    batches = (
        Batch(at, results[at : at + size], [column[at : at + size] for column in kept.values()])
        for at in range(0, len(results), size)
    )
    file = io.BytesIO()
    writer.join(file, (bytes(writer.encode(batch)) for batch in batches))
    return file.getvalue()


def as_csv(*arguments, **kept):
    return written(CsvWriter, *arguments, **kept).decode()


def test_both_forms_of_labels():
    labels = np.int32([1, -1, 0])
    assert as_csv(labels, "Aa", [3, 9, 10**20]) == f"image_number, guess\n3, a\n9, \n{10**20}, A\n"
    assert as_csv(labels, "Aa") == "row,label\n0,a\n1,\n2,A\n"


@pytest.mark.parametrize("numbers", [None, range(1, 8)])
def test_labels_stay_text(numbers):
    labels = ["=1+1", "@a", "-b", "-1", "a,=b", 'say "hi"', "é;=c"]
    lines = list(csv.reader(io.StringIO(as_csv(np.arange(7, dtype="i4"), labels, numbers))))
    assert [label.strip() for _, label in lines[1:]] == ["'=1+1", "'@a", "'-b", *labels[3:]]


def test_kept_columns_stay_text_and_keep_their_names_apart():
    ids = ["=cmd|'/c calc'!A1", "+1+1", "\t=1", "-1e-5", None, 'a\n"b"']
    text = as_csv(np.zeros(6, "i4"), "A", label=ids, row=[-1, 2, 3, 4, 5, None])
    header, *lines = csv.reader(io.StringIO(text))
    assert header == ["row", "input_label", "input_row", "label"]
    assert [line[1] for line in lines] == [*(f"'{id}" for id in ids[:3]), "-1e-5", "", ids[5]]
    assert [line[2] for line in lines] == ["-1", "2", "3", "4", "5", ""]
    with pytest.raises(InputError, match=r"holds list.*write \.parquet"):
        as_csv(np.zeros(1, "i4"), "A", id=[[1]])


@given(st.lists(st.floats(width=32), min_size=2, max_size=2))
def test_scores_read_back_exactly(values):
    header, line = as_csv(np.float32([values]), ["=x", "y"]).splitlines()
    assert header == "row,'=x,y"
    np.testing.assert_array_equal(np.float32(line.split(",")), np.float32([0, *values]))


def test_scores_are_spelled_as_printf_spells_them():
    anywhere = np.random.default_rng(0).integers(2**32, size=50_000, dtype=np.uint32).view("f4")
    edges = np.float32([*10.0 ** np.arange(-45, 39), *2.0 ** np.arange(-149, 128), 0, -0.0])
    scores = np.r_[anywhere, edges, np.nextafter(edges, 0), np.float32(np.arange(2000) / 1024)]
    line = as_csv(scores[None], ["y"] * len(scores)).splitlines()[1]
    assert line.split(",")[1:] == [f"{score:.9g}" for score in scores.tolist()]


def test_parquet_has_the_columns_of_csv_however_the_pieces_fell(monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_BYTES", 100)
    labels, ids = np.int32([1, -1, 0, 0, 1, 1, 0]), [7, None, 9, 1, 2, 3, 4]
    (file,) = {written(parquet.ParquetWriter, labels, "Aa", size=n, id=ids) for n in (1, 2, 7)}
    assert pq.ParquetFile(pa.BufferReader(file)).num_row_groups == 3
    expected = {"row": list(range(7)), "id": ids, "label": ["a", None, *"AAaaA"]}
    assert pq.ParquetFile(pa.BufferReader(file)).read().to_pydict() == expected
    file = written(parquet.ParquetWriter, np.float32([[1, 2], [3, 4], [5, 6]]), "pq", [4, 5, 9])
    expected = {"image_number": [4, 5, 9], "p": [1, 3, 5], "q": [2, 4, 6]}
    assert pq.ParquetFile(pa.BufferReader(file)).read().to_pydict() == expected


@pytest.mark.parametrize("wrap", [str, lambda text: [{"text": text}], lambda text: text.encode()])
def test_long_cells_below_empty_ones_make_no_large_row_group(monkeypatch, wrap):
    monkeypatch.setattr(parquet, "GROUP_BYTES", 10_000)
    notes = [None] * 50 + [wrap("x" * 1000)] * 50
    labels = np.zeros(100, "i4")
    (file,) = {written(parquet.ParquetWriter, labels, "A", size=n, note=notes) for n in (7, 100)}
    file = pq.ParquetFile(pa.BufferReader(file))
    assert file.read()["note"].to_pylist() == notes
    assert file.num_row_groups >= 5


def test_pieces_of_the_first_release_with_a_column_for_each_score_are_joined():
    table, stream = pa.table({"row": [0], "p": np.float32([1]), "q": np.float32([2])}), io.BytesIO()
    with pa.ipc.new_stream(stream, table.schema) as pieces:
        pieces.write_table(table)
    writer = parquet.ParquetWriter(
        ResultColumns(1, ResultSpec("scores", (2,), np.dtype("f4")), "pq")
    )
    writer.join(file := io.BytesIO(), [stream.getvalue()])
    assert pq.read_table(file) == table
