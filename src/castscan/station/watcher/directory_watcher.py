"""Inspect the images that a camera writes to a directory. Capture runs on other threads, so inspection can lag."""

import hashlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from castscan.errors import CastscanError
from castscan.images import DamagedImageError, ImageError
from castscan.inference.frames import Frame
from castscan.inspector import Inspection
from castscan.station.duplicate_frames import FrameDigests, get_frame_digests
from castscan.station.service import InspectionStation, StorageError
from castscan.station.watcher.collector import Collector
from castscan.station.watcher.journal import Journal, JournalEntry
from castscan.station.watcher.monitor import DirectoryMonitor
from castscan.station.watcher.snapshots import is_continuation
from castscan.station.watcher.spool import Capture, Spool
from castscan.structures.record import Record

_IDLE_SLEEP_SECONDS = 0.005


class _IncompleteFile(NamedTuple):
    """A capture that fails to decode. Its writer may still continue it."""

    capture: Capture
    reason: str
    deadline: float


class DirectoryWatcher:
    """A file is journaled as processed only after `on_record` has its record, so a crash loses none."""

    def __init__(
        self,
        station: InspectionStation,
        directory: Path,
        on_record: Callable[[Record, Frame], None],
        min_score: float | None = None,
        timeout_seconds: float = 30,
    ) -> None:
        if not directory.is_dir():
            raise CastscanError(f"{directory} is not a directory, so it cannot be watched.")
        if station.database is None:
            raise ValueError("station.database is None, but the journal and the spool are stored beside it.")
        self._station, self._on_record = station, on_record
        self.database_path = database_path = station.database.path
        self._directory, self._min_score, self._timeout_seconds = os.fspath(directory), min_score, timeout_seconds
        directory_hash = hashlib.sha256(os.fsencode(directory.resolve())).hexdigest()[:8]
        self._journal = Journal(database_path.with_name(f"{database_path.name}.watch-{directory_hash}"))
        self._spool = Spool(database_path.with_name(f".{database_path.name}.queue-{directory_hash}"))
        self._incomplete_files: dict[str, _IncompleteFile] = {}
        self.stop_event = threading.Event()
        self._collector = Collector(
            self._directory, self._spool, self._journal.entries.values(), timeout_seconds, database_path.name
        )
        self._monitor = DirectoryMonitor(self._directory, self._collector, self._spool, self.stop_event)

    def close(self) -> None:
        self._journal.close()

    def run(self, on_ready: Callable[[], None] = lambda: None) -> None:
        """Run until `stop_event` is set. Captures that are still queued are inspected by the next run."""
        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(self._monitor.watch_events), pool.submit(self._monitor.poll_directory, on_ready)]
            try:
                while not self.stop_event.is_set() and not any(future.done() for future in futures):
                    if not self._process_next_capture():
                        time.sleep(_IDLE_SLEEP_SECONDS)
            finally:
                self.stop_event.set()
        for future in futures:
            future.result()
        for name in list(self._incomplete_files):
            self._spool.append(self._incomplete_files.pop(name).capture)

    def _process_next_capture(self) -> bool:
        """Return False if there was nothing to do."""
        for name in [name for name, file in self._incomplete_files.items() if file.deadline <= time.monotonic()]:
            self._report_incomplete_file(name, f"the file is not complete after {self._timeout_seconds:g} s")
        if not self._spool:
            return self._collector.capture_from_backlog()
        try:
            self._process_capture(self._spool.read_oldest())
        except CastscanError, OSError:  # a database or output failure does not count as an attempt for this image
            self._spool.reset_attempt_count()
            raise
        self._spool.remove_oldest()
        return True

    def _process_capture(self, capture: Capture) -> None:
        name, signature = capture.name, capture.signature
        if incomplete_file := self._incomplete_files.get(name):
            if capture.content and is_continuation(incomplete_file.capture.content, capture.content):
                del self._incomplete_files[name]
            else:
                self._report_incomplete_file(name, "the file was removed or overwritten before it was complete")
        if capture.error:
            self._report_error(name, capture.error)
        if signature is None:
            if not capture.error:
                self._journal.remove_entry(name)
        elif capture.error:
            self._journal.record_entry(JournalEntry(name, signature, None))
        else:
            entry = JournalEntry(name, signature, capture.digest)
            if capture.is_touched or self._journal.has_same_write(entry):
                self._journal.record_entry(entry)
            else:
                self._inspect_capture(capture, entry)

    def _inspect_capture(self, capture: Capture, entry: JournalEntry) -> None:
        path = self._get_path(capture.name)
        frame = Frame(capture.content, path, path)
        inspection = self._station.submit_image(
            frame, self._min_score, duplicate_lookup=partial(self._find_earlier_write, entry), may_be_incomplete=True
        ).result()
        if isinstance(inspection.error, DamagedImageError):
            deadline = time.monotonic() + self._timeout_seconds
            self._incomplete_files[capture.name] = _IncompleteFile(capture, inspection.error.reason, deadline)
            return
        self._report_inspection(inspection, frame)
        self._journal.record_entry(entry, get_frame_digests(inspection) or ())

    def _find_earlier_write(self, entry: JournalEntry, digests: FrameDigests) -> str | None:
        """Each write is a new part. Runs on the station's thread, while `_inspect_capture` waits."""
        previous_entry = next(filter(None, map(self._journal.find_latest_entry, digests)), None)
        if previous_entry is None:
            return None
        write_time = datetime.fromtimestamp(entry.signature.mtime_ns / 1e9, UTC).isoformat(timespec="milliseconds")
        return f"written at {write_time} with the same pixels as {previous_entry.name} before it"

    def _report_incomplete_file(self, name: str, prefix: str) -> None:
        capture, reason, _ = self._incomplete_files.pop(name)
        assert capture.signature is not None
        self._report_error(name, f"{prefix}: {reason}")
        self._journal.record_entry(JournalEntry(name, capture.signature, capture.digest))

    def _report_error(self, name: str, reason: str) -> None:
        path = self._get_path(name)
        frame = Frame(ImageError(reason, path), path, path)
        self._report_inspection(self._station.submit_image(frame).result(), frame)

    def _report_inspection(self, inspection: Inspection, frame: Frame) -> None:
        self._on_record(inspection.get_reported_record(), frame)
        if isinstance(inspection.error, StorageError):
            raise inspection.error

    def _get_path(self, name: str) -> str:
        return os.path.join(self._directory, name) if name else self._directory
