import pytest

from mpiinfer.errors import InputError
from mpiinfer.results.files import check_outputs, move_into_place


def test_a_link_and_the_permissions_survive(tmp_path):
    target, link = tmp_path / "target.csv", tmp_path / "link.csv"
    target.touch(0o600)
    link.symlink_to(target)
    (tmp_path / "staged").write_text("new")
    move_into_place(tmp_path / "staged", link)
    assert (link.is_symlink(), target.read_text()) == (True, "new")
    assert target.stat().st_mode & 0o777 == 0o600


def test_another_users_file_in_a_sticky_folder_is_refused_before_the_work(tmp_path, monkeypatch):
    results = tmp_path / "results.csv"
    results.touch()
    monkeypatch.setattr("os.geteuid", lambda: results.stat().st_uid + 1)
    check_outputs(results, tmp_path / "report.json")
    tmp_path.chmod(0o1777)
    with pytest.raises(InputError, match="another user's"):
        check_outputs(results, tmp_path / "report.json")
