import json
import random
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path, PureWindowsPath

import pytest

from castscan.errors import CastscanError
from castscan.storage.database import Database, build_uri, open_read_only, read_record
from castscan.storage.rows import build_rows
from castscan.structures.record import Defect, Record, build_error_record

DEFECT = {"class": "hole", "score": 0.9, "box": [1, 2, 5, 6], "outline": [[1, 2], [5, 2], [3, 6]], "length_mm": 0.4}
DEFECT |= {"outlined_by": "learned", "box_stands_in": False, "area": 8, "length": 4, "width": 4, "diameter": 3.2}
RECORD = {"file": "a.jpg", "verdict": "reject", "score": 0.9, "defects": [DEFECT] * 3, "sha256": "aa", "model": "m1"}
WRITER_SCRIPT = """
import json, sys
from pathlib import Path
from castscan.storage.database import Database

record, path, start, stop = json.loads(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:])
print("ready", flush=True)
input()
with Database(path) as database:
    for index in range(start, stop):
        database.add_record(record | {"sha256": str(index)})
        print(index, flush=True)
"""


def read_rows(path, query="SELECT * FROM inspections"):
    with open_read_only(path) as connection:
        return [dict(row) for row in connection.execute(query)]


def start_writers(path, *ranges):
    command = [sys.executable, "-c", WRITER_SCRIPT, json.dumps(RECORD), str(path)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = [subprocess.Popen([*command, str(start), str(stop)], **pipes) for start, stop in ranges]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    return writers


def test_all_verdict_types_are_stored_with_timestamp_and_defects(tmp_path):
    path, start_time = tmp_path / "new directory" / "line #1?.db", datetime.now(UTC).replace(microsecond=0)
    with Database(path) as database:
        database.add_record(RECORD | {"part_id": "007"})
        database.add_record(RECORD | {"verdict": "pass", "sha256": "bb", "defects": [], "file": "caf\udce9.jpg"})
        database.add_record(build_error_record("gone.jpg", "no such file", "m1"))
    reject_row, pass_row, error_row = read_rows(path)
    assert (reject_row["part_id"], reject_row["sha256"], reject_row["model"], reject_row["score"]) == (
        "007",
        "aa",
        "m1",
        0.9,
    )
    assert start_time <= datetime.fromisoformat(reject_row["time"]) <= datetime.now(UTC)
    assert (pass_row["verdict"], pass_row["file"]) == ("pass", "caf\\udce9.jpg")
    assert (error_row["verdict"], error_row["error"]) == ("error", "no such file")
    defects = read_rows(path, "SELECT * FROM defects")
    assert [defect["inspection"] for defect in defects] == [reject_row["id"]] * 3
    assert (json.loads(defects[0]["outline"]), defects[0]["length_mm"], defects[0]["y2"]) == (DEFECT["outline"], 0.4, 6)


def generate_defect(rng):
    defect = {
        "class": rng.choice(["hole", "气孔", "007"]),
        "score": rng.random(),
        "box": [rng.random() for _ in range(4)],
    }
    defect["outline"] = [[rng.uniform(0, 500), rng.uniform(0, 500)] for _ in range(rng.randint(3, 9))]
    defect |= {"outlined_by": rng.choice(["learned", "box"]), "box_stands_in": rng.random() < 0.5}
    size_keys = ["area", "length", "width", "diameter"]
    size_keys += rng.choice([[], ["area_mm2", "length_mm", "width_mm", "diameter_mm"]])
    return defect | {key: rng.choice([0.0, rng.uniform(0, 99)]) for key in size_keys}


def generate_record(rng):
    name, digest, part_id = rng.choice(["a.jpg", "Guß 1.png", ""]), rng.randbytes(32).hex(), rng.choice([None, "007"])
    if rng.random() < 0.2:
        return build_error_record(name, "cut off", "m1", rng.choice([None, digest]), part_id)
    record = {"file": name, "verdict": rng.choice(["pass", "reject"]), "score": rng.choice([0.0, rng.random()])}
    record |= {"sha256": digest, "model": "m1", "width": rng.randint(1, 5000), "height": rng.randint(1, 5000)}
    record["defects"] = [generate_defect(rng) for _ in range(rng.randint(0, 3))]
    return record | rng.choice([{}, {"reason": "blurred"}]) | ({"part_id": part_id} if part_id else {})


def test_records_round_trip_through_rows(tmp_path):
    rng = random.Random(0)
    records = [generate_record(rng) for _ in range(200)]
    # A new field fails here until it has a column, or is listed as having none.
    assert {key for record in records for key in record} == Record.__annotations__.keys() - {"suspicion"}
    assert {key for record in records for defect in record["defects"] for key in defect} == set(Defect.__annotations__)
    with Database(tmp_path / "a.db") as database:
        assert database.add_rows([build_rows(record) for record in records]) == len(records)
    with open_read_only(tmp_path / "a.db") as connection:
        restored_records = [read_record(connection, index + 1) for index in range(len(records))]
    assert json.dumps(restored_records, sort_keys=True) == json.dumps(records, sort_keys=True)  # 1 == True in Python


@pytest.mark.parametrize(
    ("overrides", "is_new"),
    [
        ({}, False),
        ({"file": "renamed.jpg"}, False),
        ({"model": "m2"}, True),
        ({"sha256": "bb"}, True),
        ({"part_id": "another part"}, True),
        ({"verdict": "error", "error": "the camera is frozen"}, True),
    ],
)
def test_only_new_image_model_part_or_error_adds_row(tmp_path, overrides, is_new):
    for record, is_added in [(RECORD, True), (RECORD | overrides, is_new), (RECORD | overrides, False)]:
        with Database(tmp_path / "a.db") as database:
            assert database.add_record(record) is is_added
    assert len(read_rows(tmp_path / "a.db")) == 1 + is_new
    assert len(read_rows(tmp_path / "a.db", "SELECT * FROM defects")) == 3 * (1 + is_new)


def test_error_row_does_not_suppress_later_verdict(tmp_path):
    with Database(tmp_path / "a.db") as database:
        database.add_record(RECORD | {"verdict": "error", "error": "out of memory", "defects": []})
        assert database.add_record(RECORD)


def test_record_is_stored_atomically(tmp_path):
    with Database(tmp_path / "a.db") as database:
        with pytest.raises(CastscanError):
            database.add_record(RECORD | {"defects": [DEFECT, DEFECT | {"score": None}]})
        assert read_rows(tmp_path / "a.db") == []
        assert database.add_record(RECORD)


def test_two_processes_create_and_write_database_concurrently(tmp_path):
    for writer in start_writers(tmp_path / "a.db", (0, 150), (100, 250)):
        writer.communicate()
        assert writer.returncode == 0
    assert sorted(int(row["sha256"]) for row in read_rows(tmp_path / "a.db")) == list(range(250))
    assert len(read_rows(tmp_path / "a.db", "SELECT * FROM defects")) == 750


def test_threads_write_concurrently_while_reader_holds_snapshot(tmp_path):
    with (
        Database(tmp_path / "a.db") as database,
        open_read_only(tmp_path / "a.db") as reader,
        ThreadPoolExecutor(4) as pool,
    ):
        assert sum(pool.map(database.add_record, [RECORD | {"sha256": str(index % 40)} for index in range(80)])) == 40
        assert reader.execute("SELECT * FROM inspections").fetchall() == []
    assert len(read_rows(tmp_path / "a.db")) == 40


def test_sigkill_preserves_acknowledged_records_and_leaves_no_partial_record(tmp_path):
    path, acknowledged_digests = tmp_path / "a.db", set()
    for attempt in range(3):
        (writer,) = start_writers(path, (attempt * 10**6, (attempt + 1) * 10**6))
        acknowledged_digests |= {writer.stdout.readline().strip() for _ in range(20 + attempt)}
        writer.kill()
        writer.communicate()
    stored_rows = read_rows(
        path, "SELECT sha256, (SELECT count(*) FROM defects WHERE inspection = i.id) n FROM inspections i"
    )
    assert acknowledged_digests <= {row["sha256"] for row in stored_rows}
    assert {row["n"] for row in stored_rows} == {3}
    assert read_rows(path, "PRAGMA integrity_check") == [{"integrity_check": "ok"}]


def test_write_to_deleted_database_raises(tmp_path):
    with Database(tmp_path / "a.db") as database:
        (tmp_path / "a.db").unlink()
        with pytest.raises(CastscanError, match="deleted"):
            database.add_record(RECORD)


@pytest.mark.parametrize("file_type", ["text", "foreign", "newer"])
def test_incompatible_file_is_rejected_and_unmodified(tmp_path, file_type):
    path = tmp_path / "a.db"
    if file_type == "text":
        path.write_text("a shift's notes\n" * 50)
    else:
        if file_type == "newer":
            Database(path).close()
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA user_version = 99" if file_type == "newer" else "CREATE TABLE orders (id)")
    original_content = path.read_bytes()
    with pytest.raises(CastscanError, match="Upgrade" if file_type == "newer" else "not a"):
        Database(path)
    assert path.read_bytes() == original_content


@pytest.fixture
def project_directory(tmp_path):
    (tmp_path / "dvc.yaml").write_text(
        """
        stages:
          postprocess: {cmd: x, outs: [results/postprocess], metrics: [{metrics/kept: {cache: false}}]}
          ingest: {foreach: [a], do: {cmd: x, wdir: data, outs: ["prepared/${item}/ingest"]}}
        """
    )
    (tmp_path / "dvc.lock").write_text("stages: {old: {outs: [{path: models/release, md5: x}]}}")
    (tmp_path / "raw.dvc").write_text("outs: [{path: raw}]")
    (tmp_path / "results/postprocess").mkdir(parents=True)
    (tmp_path / "link").symlink_to("results/postprocess")
    return tmp_path


@pytest.mark.parametrize(
    "directory", ["results/postprocess/deep", "metrics/kept", "data/prepared/a/ingest", "models/release", "raw", "link"]
)
def test_path_inside_dvc_output_is_rejected(project_directory, directory):
    with pytest.raises(CastscanError, match="DVC output"):
        Database(project_directory / directory / "a.db")
    assert not (project_directory / directory / "a.db").exists()


@pytest.mark.parametrize("directory", [".", "results", "results/postprocessed", "data/prepared/a"])
def test_path_outside_dvc_outputs_is_accepted(project_directory, directory):
    with Database(project_directory / directory / "a.db") as database:
        assert database.add_record(RECORD)


def test_url_is_rejected_without_creating_directories_or_leaking_password(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CastscanError, match="not a postgresql:// URL") as exception_info:
        Database(Path("postgresql://line:secret@server/verdicts"))
    assert "secret" not in str(exception_info.value)
    assert not list(tmp_path.iterdir())


def test_uri_of_windows_path_has_empty_authority(tmp_path):
    assert build_uri(PureWindowsPath(r"C:\line 3\a.db"), "ro") == "file:///C:/line%203/a.db?mode=ro"
    assert build_uri(PureWindowsPath(r"\\server\share\a.db"), "ro") == "file:////server/share/a.db?mode=ro"
    Database(tmp_path / "a.db").close()
    with closing(sqlite3.connect(build_uri(PureWindowsPath(f"/{tmp_path}/a.db"), "ro"), uri=True)) as connection:
        assert connection.execute("SELECT count(*) FROM inspections").fetchone() == (0,)
