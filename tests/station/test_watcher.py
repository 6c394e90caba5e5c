import errno
import os
import shutil
import threading
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
from support.spot_model import DEFECT_BOX, detect_blobs, draw_part, encode_image, make_inspector, wait_until

from castscan.errors import CastscanError
from castscan.station.service import InspectionStation
from castscan.station.watcher import collector, monitor, snapshots, spool
from castscan.station.watcher.directory_watcher import DirectoryWatcher

NORMAL_IMAGE, DEFECTIVE_IMAGE = encode_image(draw_part(), "JPEG"), encode_image(draw_part(DEFECT_BOX), "JPEG")


class WatcherHarness:
    """A watcher whose scans the test triggers explicitly."""

    def __init__(self, directory, database):
        self.directory, self.database, self.records, self.watcher = directory, database, [], None
        directory.mkdir(exist_ok=True)
        self.restart()

    def restart(self, timeout_seconds=60, network=detect_blobs):
        self.close()
        self.station = InspectionStation(make_inspector(network), self.database)
        self.watcher = DirectoryWatcher(self.station, self.directory, self.add_record, None, timeout_seconds)

    def close(self):
        if self.watcher:
            self.watcher.close()
            self.station.close()

    def add_record(self, record, frame):
        self.records.append(record)

    def write_file(self, name, content):
        (path := self.directory / name).parent.mkdir(exist_ok=True)
        previous_mtime_ns = path.stat().st_mtime_ns if path.exists() else None
        path.write_bytes(content)
        while previous_mtime_ns is not None and path.stat().st_mtime_ns in (previous_mtime_ns, path.stat().st_atime_ns):
            path.write_bytes(content)  # repeat until the file system's clock advances
        return path

    def get_verdicts(self):
        return [(os.path.relpath(record["file"], self.directory), record["verdict"]) for record in self.records]

    def poll(self):
        self.records.clear()
        for _ in range(3):
            self.watcher._collector.check_pending_files()
            self.capture_files()
            self.inspect_captures()
        return self.get_verdicts()

    def inspect_captures(self):
        while self.watcher._process_next_capture():
            pass

    def capture_files(self):
        """Scan without inspecting, as when inspection is behind."""
        self.watcher._monitor.scan_all()

    @contextmanager
    def run_in_background(self):
        thread = threading.Thread(target=self.watcher.run)
        thread.start()
        try:
            yield
        finally:
            self.watcher.stop_event.set()
            thread.join()


@pytest.fixture
def harness(tmp_path, database, monkeypatch):
    monkeypatch.setattr(collector, "DEBOUNCE_SECONDS", 0)
    harness = WatcherHarness(tmp_path / "camera", database)
    yield harness
    harness.close()


@pytest.fixture
def leaseless_mode(harness, monkeypatch):
    """Simulate Windows or a network share. Files stay pending until the returned function ends the debounce."""
    monkeypatch.setattr(snapshots, "_acquire_read_lease", lambda *_: False)
    monkeypatch.setattr(collector, "DEBOUNCE_SECONDS", 60)
    return lambda: monkeypatch.setattr(collector, "DEBOUNCE_SECONDS", 0)


def test_restart_neither_skips_nor_repeats(harness, read_logged_rows):
    harness.write_file("a.jpg", NORMAL_IMAGE)
    harness.write_file("b.jpg.tmp", DEFECTIVE_IMAGE)
    harness.write_file("._a.jpg", b"resource fork")
    assert harness.poll() == [("a.jpg", "pass")]
    harness.close()
    harness.write_file("monday/b.JPG", DEFECTIVE_IMAGE)
    harness.restart()
    assert harness.poll() == [("monday/b.JPG", "reject")]
    harness.restart()
    assert harness.poll() == []
    assert read_logged_rows() == [("pass",), ("reject",)]


def test_captures_of_one_filename_survive_restart_in_order(harness):
    for seed in range(15):
        harness.write_file("latest.jpg", encode_image(draw_part(*[DEFECT_BOX] * (seed % 2), seed=seed), "JPEG"))
        harness.capture_files()
    harness.restart()
    assert harness.poll() == [("latest.jpg", "reject" if seed % 2 else "pass") for seed in range(15)]


@pytest.mark.parametrize("has_events", [True, False], ids=["local disk", "network share"])
@pytest.mark.parametrize("name_pattern", ["latest.jpg", "shift/{}.jpg"])
def test_every_image_is_captured_while_inspection_is_blocked(harness, monkeypatch, has_events, name_pattern):
    if not has_events:
        monkeypatch.setattr(monitor.watchfiles, "watch", Mock(side_effect=OSError("no events")))
    unblock_event, captures, append = threading.Event(), [], spool.Spool.append
    monkeypatch.setattr(
        spool.Spool,
        "append",
        lambda self, new_capture: (append(self, new_capture), captures.append(new_capture.content)),
    )
    harness.restart(network=lambda pixels: unblock_event.wait(60) and detect_blobs(pixels))
    with harness.run_in_background():
        try:
            for seed in range(10):
                path = harness.write_file(
                    name_pattern.format(seed), content := encode_image(draw_part(seed=seed), "JPEG")
                )
                wait_until(lambda content=content: content in captures)
                if "{}" in name_pattern:
                    path.unlink()
        finally:
            unblock_event.set()
        wait_until(lambda: len(harness.records) >= 10)
    assert harness.get_verdicts() == [(name_pattern.format(seed), "pass") for seed in range(10)]


def test_new_image_precedes_backlog_and_lost_backlog_file_is_error(harness, monkeypatch):
    monkeypatch.setattr(monitor, "_MAX_IMMEDIATE_COUNT", 1)
    for seed in range(4):
        os.utime(harness.write_file(f"{seed}.jpg", encode_image(draw_part(seed=seed), "JPEG")), (seed, seed))
    harness.capture_files()
    harness.write_file("new.jpg", DEFECTIVE_IMAGE)
    (harness.directory / "1.jpg").unlink()
    (harness.directory / "2.jpg").rename(harness.directory / "moved.jpg")
    verdicts = harness.poll()
    assert verdicts[:2] == [("3.jpg", "pass"), ("new.jpg", "reject")]
    assert sorted(verdicts[2:]) == [("0.jpg", "pass"), ("1.jpg", "error"), ("moved.jpg", "pass")]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "BMP", "TIFF"])
def test_partially_written_file_is_read_when_complete(harness, image_format):
    content = encode_image(draw_part((20, 60, 36, 72)), image_format)
    harness.write_file("a.jpg", content[: len(content) // 2])
    assert harness.poll() == []
    harness.write_file("a.jpg", content)
    assert harness.poll() == [("a.jpg", "reject")]


def test_overwritten_or_removed_partial_file_is_error(harness):
    harness.write_file("a.jpg", DEFECTIVE_IMAGE[:-30])
    harness.write_file("b.jpg", DEFECTIVE_IMAGE[:-40])
    assert harness.poll() == []
    harness.write_file("a.jpg", NORMAL_IMAGE)
    (harness.directory / "b.jpg").unlink()
    harness.write_file("c.jpg", DEFECTIVE_IMAGE)  # may get the inode of b.jpg
    assert sorted(harness.poll()) == [("a.jpg", "error"), ("a.jpg", "pass"), ("b.jpg", "error"), ("c.jpg", "reject")]


def test_preallocated_file_is_not_read_while_open(harness):
    content = encode_image(draw_part(), "BMP")
    with (harness.directory / "a.bmp").open("wb", buffering=0) as file:
        file.truncate(len(content))
        file.write(content[:3000])
        assert harness.poll() == []
        file.write(content[3000:])
    assert harness.poll() == [("a.bmp", "pass")]


def test_without_leases_only_final_version_of_preallocated_file_is_inspected(harness, leaseless_mode):
    content = encode_image(draw_part(), "BMP")
    for length in (3000, 5000, len(content)):
        harness.write_file("a.bmp", content[:length].ljust(len(content), b"\0"))
        assert harness.poll() == []
    leaseless_mode()  # ends the debounce
    assert harness.poll() == [("a.bmp", "pass")]


def test_without_leases_pending_images_survive_overwrite_rename_and_removal(harness, leaseless_mode):
    harness.write_file("a.jpg", NORMAL_IMAGE)
    harness.write_file("b.jpg", encode_image(draw_part(seed=1), "JPEG"))
    harness.write_file("c.jpg", encode_image(draw_part(seed=2), "JPEG"))
    harness.capture_files()
    harness.write_file("a.jpg", DEFECTIVE_IMAGE)
    (harness.directory / "b.jpg").rename(harness.directory / "d.jpg")
    (harness.directory / "c.jpg").unlink()
    harness.capture_files()
    leaseless_mode()  # ends the debounce
    assert sorted(harness.poll()) == [("a.jpg", "pass"), ("a.jpg", "reject"), ("c.jpg", "pass"), ("d.jpg", "pass")]


def test_without_leases_fast_frozen_camera_produces_records(harness, leaseless_mode, monkeypatch):
    monkeypatch.setattr(collector, "DEBOUNCE_SECONDS", 0.1)

    def write_and_poll():
        harness.write_file("latest.jpg", NORMAL_IMAGE)
        harness.capture_files()
        harness.inspect_captures()
        return len(harness.records) >= 2

    wait_until(write_and_poll)
    assert harness.get_verdicts()[:2] == [("latest.jpg", "pass"), ("latest.jpg", "error")]


def test_incomplete_file_times_out_once_and_is_inspected_when_complete(harness):
    harness.restart(timeout_seconds=0)
    harness.write_file("a.jpg", DEFECTIVE_IMAGE[:-30])
    assert harness.poll() == [("a.jpg", "error")]
    assert "not complete" in harness.records[0]["error"]
    harness.restart(timeout_seconds=0)
    assert harness.poll() == []
    harness.write_file("a.jpg", DEFECTIVE_IMAGE)
    assert harness.poll() == [("a.jpg", "reject")]


def test_failed_read_is_retried(harness, monkeypatch):
    def raise_permission_error(path):
        raise PermissionError(errno.EACCES, "in use by another process")

    harness.restart(timeout_seconds=0)
    harness.write_file("a.jpg", DEFECTIVE_IMAGE)
    with monkeypatch.context() as patch:
        patch.setattr(collector, "read_snapshot", raise_permission_error)
        assert harness.poll() == [("a.jpg", "error")]
    assert harness.poll() == [("a.jpg", "reject")]


def test_repeated_pixels_report_frozen_camera(harness, read_logged_rows):
    image_with_new_metadata = encode_image(draw_part(), "JPEG", comment="12:00:01")
    steps = [
        ("latest.jpg", NORMAL_IMAGE, "pass"),
        ("latest.jpg", image_with_new_metadata, "error"),
        ("latest.jpg", DEFECTIVE_IMAGE, "reject"),
    ]
    steps += [("latest.jpg", DEFECTIVE_IMAGE, "error"), ("next.jpg", NORMAL_IMAGE, "error")]
    for name, content, verdict in steps:
        harness.write_file(name, content)
        assert harness.poll() == [(name, verdict)]
        assert verdict != "error" or "frozen" in harness.records[0]["error"]
        harness.restart()
    assert read_logged_rows() == [(verdict,) for _, _, verdict in steps]


def test_new_content_is_detected_with_unchanged_size_and_mtime(harness):
    path = harness.write_file("latest.bmp", encode_image(draw_part(), "BMP"))
    assert harness.poll() == [("latest.bmp", "pass")]
    stat_result = path.stat()
    harness.write_file("latest.bmp", encode_image(draw_part(DEFECT_BOX), "BMP"))
    os.utime(path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    assert harness.poll() == [("latest.bmp", "reject")]


def test_touching_or_moving_inspected_file_produces_no_record(harness):
    path = harness.write_file("a.jpg", NORMAL_IMAGE)
    harness.poll()
    (harness.directory / "done").mkdir()
    for change_metadata in (path.touch, lambda: os.utime(path, (1, 2)), lambda: path.chmod(0o400)):
        change_metadata()
        assert harness.poll() == []
    path.rename(harness.directory / "done/a.jpg")
    assert harness.poll() == []


def test_image_is_recognized_by_content_and_other_files_are_ignored(harness):
    for name, content in {"b": NORMAL_IMAGE, "a.jpg.1": DEFECTIVE_IMAGE, "camera.log": b"BMW line started"}.items():
        harness.write_file(name, content)
    assert sorted(harness.poll()) == [("a.jpg.1", "reject"), ("b", "pass")]


def test_invalid_file_produces_one_error_record_and_watcher_continues(harness):
    def allocate_oversized_buffer(pixels):
        return detect_blobs(pixels) if pixels.shape[1] < 200 else bytearray(2**62)

    harness.restart(network=allocate_oversized_buffer)
    os.mkfifo(harness.directory / "pipe.jpg")
    harness.write_file("large.jpg", encode_image(draw_part(size=(300, 300)), "JPEG"))
    harness.write_file("a.jpg", DEFECTIVE_IMAGE)
    assert sorted(harness.poll()) == [("a.jpg", "reject"), ("large.jpg", "error"), ("pipe.jpg", "error")]
    harness.restart(network=allocate_oversized_buffer)
    assert harness.poll() == []


def test_image_that_terminates_process_twice_is_error(harness):
    def raise_system_exit(pixels):
        raise SystemExit

    harness.write_file("a.jpg", NORMAL_IMAGE)
    for _ in range(2):
        harness.restart(network=raise_system_exit)
        with pytest.raises(SystemExit):
            harness.poll()
    harness.restart(network=raise_system_exit)
    assert harness.poll() == [("a.jpg", "error")]


def test_full_disk_produces_error_records(harness, monkeypatch):
    monkeypatch.setattr(spool, "MIN_FREE_BYTES", 2**62)
    for content in (NORMAL_IMAGE, DEFECTIVE_IMAGE):
        harness.write_file("latest.jpg", content)
        harness.capture_files()
    assert harness.poll() == [("latest.jpg", "pass"), ("latest.jpg", "error")]


def test_database_inside_watched_directory_is_ignored(database):
    harness = WatcherHarness(database.path.parent, database)
    with harness.run_in_background():
        for record_count, content in enumerate((NORMAL_IMAGE, DEFECTIVE_IMAGE), 1):
            harness.write_file(f"{record_count}.jpg", content)
            wait_until(lambda record_count=record_count: len(harness.records) == record_count)
        wait_until(lambda: not harness.watcher._spool)
    harness.close()
    assert harness.get_verdicts() == [("1.jpg", "pass"), ("2.jpg", "reject")]


def test_missing_directory_produces_one_error_and_watcher_continues(harness):
    harness.write_file("a.jpg", NORMAL_IMAGE)
    harness.poll()
    moved_path = harness.directory.rename(harness.directory.with_name("moved"))
    assert harness.poll() == [(".", "error")]
    moved_path.rename(harness.directory)
    harness.write_file("b.jpg", DEFECTIVE_IMAGE)
    assert harness.poll() == [("b.jpg", "reject")]


def test_remounted_network_share_produces_no_duplicate_records(harness):
    path = harness.write_file("a.jpg", NORMAL_IMAGE)
    harness.poll()
    moved_path = path.rename(harness.directory.with_name("a.jpg"))
    harness.poll()
    moved_path.rename(path)
    assert harness.poll() == []


def test_storage_failure_produces_error_record_and_stops_watcher(harness):
    shutil.rmtree(harness.database.path.parent)
    harness.write_file("a.jpg", NORMAL_IMAGE)
    with pytest.raises(CastscanError, match="database"):
        harness.poll()
    assert [record["verdict"] for record in harness.records] == ["error"]


def test_second_watcher_of_same_directory_is_rejected(harness):
    with pytest.raises(CastscanError, match="Another castscan"):
        DirectoryWatcher(harness.station, harness.directory, print)
