import errno
from pathlib import Path

import pytest

from onnxferry import OutputError
from onnxferry.io.files import check_output_folder, replacing_folder


def only_ours(folder):
    return [file.name for file in folder.iterdir()] == ["ours"]


def write(path, text="new", then=lambda: None):
    with replacing_folder(path, only_ours) as draft:
        (draft / "ours").write_text(text)
        then()


def contents(root):
    return {str(file.relative_to(root)): file.is_file() and file.read_text() for file in root.rglob("*")}


@pytest.fixture
def earlier(tmp_path):
    write(tmp_path / "out", "old")
    return tmp_path / "out"


def test_a_new_folder_appears_only_at_the_end(tmp_path):
    seen = []
    write(tmp_path / "résultat 1", then=lambda: seen.append((tmp_path / "résultat 1").exists()))
    assert seen == [False]
    assert contents(tmp_path) == {"résultat 1": False, "résultat 1/ours": "new"}


def test_an_empty_folder_is_replaced(tmp_path):
    (tmp_path / "out").mkdir()
    write(tmp_path / "out")
    assert contents(tmp_path) == {"out": False, "out/ours": "new"}


def test_an_earlier_output_is_replaced(tmp_path, earlier):
    write(earlier)
    assert contents(tmp_path) == {"out": False, "out/ours": "new"}


def test_a_link_leads_to_the_new_folder(tmp_path, earlier):
    (tmp_path / "link").symlink_to(earlier)
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (earlier / "ours").read_text() == "new"


def test_a_folder_with_other_files_is_refused(tmp_path, earlier):
    (earlier / "results").write_text("precious")
    with pytest.raises(OutputError, match="would be lost"):
        write(earlier)
    assert contents(tmp_path) == {"out": False, "out/ours": "old", "out/results": "precious"}


def test_files_that_arrive_meanwhile_are_kept(tmp_path, earlier):
    with pytest.raises(OutputError, match="would be lost"):
        write(earlier, then=lambda: (earlier / "results").write_text("precious"))
    assert contents(tmp_path) == {"out": False, "out/ours": "old", "out/results": "precious"}


@pytest.mark.parametrize(
    ("error", "seen"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), OutputError)]
)
def test_a_failure_leaves_the_earlier_output(tmp_path, earlier, error, seen):
    def fail():
        raise error

    with pytest.raises(seen):
        write(earlier, then=fail)
    assert contents(tmp_path) == {"out": False, "out/ours": "old"}


def test_a_failed_move_puts_the_earlier_output_back(tmp_path, earlier, monkeypatch):
    rename = Path.rename

    def refuse_the_draft(source, target):
        if (source / "ours").read_text() == "new":
            raise OSError(errno.EIO, "Input/output error")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", refuse_the_draft)
    with pytest.raises(OutputError, match="Nothing was changed"):
        write(earlier)
    assert contents(tmp_path) == {"out": False, "out/ours": "old"}


@pytest.mark.parametrize(
    ("path", "inputs", "cause"),
    [
        ("missing/out", [], "does not exist"),
        ("ours", [], "not a folder"),
        (".", [], "the current folder"),
        ("..", [], "the current folder"),
        (".", ["ours"], "an input"),
    ],
)
def test_the_early_check_says_why(earlier, monkeypatch, path, inputs, cause):
    monkeypatch.chdir(earlier)
    with pytest.raises(OutputError, match=cause):
        check_output_folder(Path(path), only_ours, map(Path, inputs))
