import errno

import pytest

from mpiinfer.resume.journal import Journal, Piece, PieceFile


@pytest.fixture
def journal(tmp_path):
    """Of rows 4 and 5, 0 and 1, and 8 and 9."""
    journal = Journal.begin(tmp_path / "results.csv", {"the model": "m"})
    file = PieceFile(journal.pieces_path, is_appended=True, create=True)
    for start in (4, 0, 8):
        piece, payload = Piece(start, 2, 1, 0, 0), b"rows from %d" % start
        journal.add(file.write(piece._replace(crc=piece.crc_with(payload)), payload, None))
    file.close()
    yield journal
    journal.close()


def taken_over(folder):
    (journal,) = Journal.beside(folder / "results.csv")
    file = PieceFile(journal.pieces_path, is_appended=True, create=False)
    journal.take_over(file)
    journal.close()
    file.close()
    return [piece.start for piece in journal.pieces()]


def test_it_is_locked_while_its_job_runs(tmp_path, journal):
    assert (journal.missing(11), journal.total().invalid) == ([(2, 4), (6, 8), (10, 11)], 3)
    for is_running in (True, False):
        (other,) = Journal.beside(tmp_path / "results.csv")
        assert (other.is_in_use, other.is_locked, other.rows) == (is_running, not is_running, 6)
        other.close()
        journal.close()
    assert Journal.beside(tmp_path / "results.npy") == []


def test_a_file_system_with_no_locks(tmp_path, journal, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    (other,) = Journal.beside(tmp_path / "results.csv")
    assert (other.is_in_use, other.is_locked) == (False, False)
    other.close()


def test_a_journal_cut_anywhere_keeps_its_whole_lines(tmp_path, journal):
    journal.close()
    path = journal.folder / "journal"
    whole = path.read_bytes()
    for end in range(len(whole) + 1):
        path.write_bytes(whole[:end])
        assert taken_over(tmp_path) == sorted([4, 0, 8][: max(0, whole[:end].count(b"\n") - 1)])
        assert path.read_bytes() == whole[: whole.rfind(b"\n", 0, end) + 1]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("pieces", b"from 4", b"from 5"), ("journal", b'"start": 4', b'"start": 2')],
)
def test_a_damaged_piece_is_dropped(tmp_path, journal, name, old, new):
    journal.close()
    path = journal.folder / name
    path.write_bytes(path.read_bytes().replace(old, new))
    assert taken_over(tmp_path) == [0, 8]


def test_forgotten_rows_stay_forgotten(tmp_path, journal):
    journal.forget([(3, 8)])
    journal.close()
    assert taken_over(tmp_path) == [0, 8]
