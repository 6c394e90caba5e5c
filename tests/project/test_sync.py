import subprocess

import pytest

from castscan.errors import CastscanError
from castscan.project.sync import SyncResult, copy_changed_files, get_saved_origin


def read_text_files(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in directory.rglob("*") if path.is_file()}


def write_or_delete_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).unlink() if text is None else (directory / name).write_text(text)


@pytest.fixture
def synced_directories(tmp_path):
    origin, project_root = tmp_path / "their images", tmp_path / "project"
    subprocess.run(["git", "init", "--quiet", project_root], check=True)
    write_or_delete_files(origin, {"Prüfung/a.txt": "first", "keep.txt": "first"})
    copy_changed_files(origin, project_root, "source")
    return origin, project_root, project_root / "data/raw/source"


FILE_NAME = "Prüfung/a.txt"


@pytest.mark.parametrize(
    ("origin_text", "project_text", "expected_text", "expected_result"),
    [
        ("first", "first", "first", SyncResult()),
        ("theirs", "first", "theirs", SyncResult(updated=[FILE_NAME])),
        ("first", "ours", "ours", SyncResult()),
        ("same", "same", "same", SyncResult()),
        ("theirs", "ours", "ours", SyncResult(conflicts=[FILE_NAME])),
        (None, "first", "first", SyncResult(deleted_in_origin=[FILE_NAME])),
        ("first", None, None, SyncResult()),
        ("theirs", None, None, SyncResult(conflicts=[FILE_NAME])),
    ],
)
def test_three_way_comparison_of_edits(synced_directories, origin_text, project_text, expected_text, expected_result):
    origin, project_root, destination = synced_directories
    write_or_delete_files(origin, {FILE_NAME: origin_text})
    write_or_delete_files(destination, {FILE_NAME: project_text})
    original_files = read_text_files(origin)
    assert copy_changed_files(origin, project_root, "source") == expected_result
    assert read_text_files(destination).get(FILE_NAME) == expected_text
    assert read_text_files(origin) == original_files


def test_conflict_persists_until_resolved(synced_directories):
    origin, project_root, destination = synced_directories
    write_or_delete_files(origin, {"new.txt": "theirs", "more/b.txt": "b", "blocked/c.txt": "c"})
    write_or_delete_files(destination, {"new.txt": "ours", "blocked": "a file"})
    conflicts = ["blocked/c.txt", "new.txt"]
    assert copy_changed_files(origin, project_root, "source") == SyncResult(added=["more/b.txt"], conflicts=conflicts)
    assert copy_changed_files(origin, project_root, "source") == SyncResult(conflicts=conflicts)
    assert copy_changed_files(origin, project_root, "source", keep_ours=True) == SyncResult()
    assert copy_changed_files(origin, project_root, "source") == SyncResult()
    assert read_text_files(destination)["new.txt"] == "ours"
    assert get_saved_origin(project_root, "source") == origin


def test_internal_symlinks_are_copied_and_tool_metadata_is_excluded(synced_directories):
    origin, project_root, destination = synced_directories
    write_or_delete_files(origin, {".git/HEAD": "x", ".dvcignore": "*", "old.dvc": "x"})
    (origin / "alias.txt").symlink_to("keep.txt")
    (origin / "Prüfung/loop").symlink_to(origin)
    assert copy_changed_files(origin, project_root, "source") == SyncResult(added=["alias.txt"])
    assert not (destination / "alias.txt").is_symlink()


def test_symlink_to_outside_origin_is_rejected(synced_directories):
    origin, project_root, destination = synced_directories
    (origin / "out").symlink_to(project_root / ".git/config")
    with pytest.raises(CastscanError, match="no target inside"):
        copy_changed_files(origin, project_root, "source")
    assert not (destination / "out").exists()
