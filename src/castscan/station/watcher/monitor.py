"""Notify the collector of files that may have changed, from file system events and, for network shares, scans."""

import logging
import os
import stat
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import watchfiles

from castscan.station.watcher.collector import Collector
from castscan.station.watcher.snapshots import FileSignature
from castscan.station.watcher.spool import Capture, Spool

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.02
_SCAN_DUTY_CYCLE = 0.02  # the fraction of time spent on full scans, however many old files there are
_MIN_SCAN_INTERVAL_SECONDS = 0.1
_EVENT_ACTIVITY_WINDOW_SECONDS = 10  # for this long after an event, the directory is assumed to be local
_EVENT_START_TIMEOUT_SECONDS = 10
_RECENT_FILE_COUNT = 32
_MAX_IMMEDIATE_COUNT = 200  # of the files that one scan finds; the older ones join the backlog


class DirectoryMonitor:
    def __init__(self, directory: str, collector: Collector, spool: Spool, stop_event: threading.Event) -> None:
        self._directory, self._collector, self._spool, self._stop_event = directory, collector, spool, stop_event
        self._listings: dict[str, tuple[int, set[str]]] = {}  # each directory's modification time and entries
        self._recent_names: deque[str] = deque(maxlen=_RECENT_FILE_COUNT)
        self._unlistable_directories: set[str] = set()
        self._last_event_time = -float("inf")
        self._next_scan_time = 0.0
        self._events_started = threading.Event()  # also set if they are not available

    def watch_events(self) -> None:
        """Run until stopped."""
        while not self._stop_event.is_set():
            try:
                self._handle_events()
            except (OSError, RuntimeError) as error:  # the directory is missing, or the watch limit is reached
                logger.debug(
                    "File system events are unavailable for %s; falling back to scanning: %s", self._directory, error
                )
                self._events_started.set()
                self._stop_event.wait(1)

    def poll_directory(self, on_ready: Callable[[], None]) -> None:
        """Run until stopped. From `on_ready` on, no new file is missed."""
        self._events_started.wait(_EVENT_START_TIMEOUT_SECONDS)  # else both scan and events could miss a file
        self._run_scheduled_scan()
        on_ready()
        while not self._stop_event.wait(POLL_SECONDS):
            self._collector.check_pending_files()
            if time.monotonic() >= self._next_scan_time:
                self._run_scheduled_scan()
            elif time.monotonic() - self._last_event_time > _EVENT_ACTIVITY_WINDOW_SECONDS:
                self.scan_changes()

    def _run_scheduled_scan(self) -> None:
        start_time = time.monotonic()
        self.scan_all()
        self._next_scan_time = start_time + max(
            _MIN_SCAN_INTERVAL_SECONDS, (time.monotonic() - start_time) / _SCAN_DUTY_CYCLE
        )

    def scan_all(self) -> None:
        """Compare every file's signature with its last capture."""
        captured_names = self._collector.get_captured_names()
        signatures: dict[str, FileSignature] = {}
        self._listings = {}
        self._scan_directory("", signatures)
        if "" not in self._unlistable_directories:
            self._check_changed_files(signatures)
            self._collector.check_missing_files(signatures, captured_names)

    def scan_changes(self) -> None:
        """Check only the recent files, and the new entries of directories that have changed."""
        signatures: dict[str, FileSignature] = {}
        for name in self._recent_names:
            with suppress(OSError):
                signatures[name] = FileSignature.from_stat(os.stat(os.path.join(self._directory, name)))
        self._check_changed_files(signatures)
        signatures = {}
        for directory, (mtime_ns, _) in list(self._listings.items()):
            with suppress(OSError):
                if os.stat(os.path.join(self._directory, directory)).st_mtime_ns != mtime_ns:
                    self._scan_directory(directory, signatures)
        self._check_changed_files(signatures)

    def _handle_events(self) -> None:
        """Return when the directory has been replaced, since the events of the old one have ended."""
        root, inode = os.path.realpath(self._directory), os.stat(self._directory).st_ino
        options = {"step": 1, "debounce": 5, "rust_timeout": 50, "yield_on_timeout": True, "force_polling": False}
        for changes in watchfiles.watch(root, watch_filter=None, stop_event=self._stop_event, **options):  # type: ignore[arg-type]
            self._events_started.set()
            created_paths = {path for change, path in changes if change == watchfiles.Change.added}
            for path in sorted({path for _, path in changes}):
                name = path[len(root) :].lstrip(os.sep)
                if not name and (watchfiles.Change.deleted, path) in changes:
                    return
                if name.startswith(".") or f"{os.sep}." in name:
                    continue
                self._last_event_time = time.monotonic()
                if not os.path.isdir(path):
                    self._collector.check_file(name, was_created=path in created_paths)
                elif path in created_paths:  # it may have been filled before its events began
                    signatures: dict[str, FileSignature] = {}
                    self._scan_directory(name, signatures, listings={})
                    self._check_changed_files(signatures)
            if not changes and os.stat(self._directory).st_ino != inode:
                return

    def _scan_directory(
        self,
        directory: str,
        signatures: dict[str, FileSignature],
        listings: dict[str, tuple[int, set[str]]] | None = None,
        ancestors: frozenset[str] = frozenset(),
    ) -> None:
        """Add to `signatures` the files under `directory` that its last listing lacks."""
        listings = self._listings if listings is None else listings
        path = os.path.join(self._directory, directory)
        if (real_path := os.path.realpath(path)) in ancestors:  # symlink cycle
            return
        try:
            mtime_ns, entries = os.stat(path).st_mtime_ns, set(os.listdir(path))
        except OSError as error:
            if directory not in self._unlistable_directories and not (
                directory and isinstance(error, FileNotFoundError)
            ):
                self._unlistable_directories.add(directory)
                self._spool.append(
                    Capture(directory, error="the directory is missing or cannot be listed; waiting for it")
                )
            return
        self._unlistable_directories.discard(directory)
        new_entries = entries - listings[directory][1] if directory in listings else entries
        listings[directory] = mtime_ns, entries
        for entry in new_entries:
            if entry.startswith("."):
                continue
            name = os.path.join(directory, entry)
            with suppress(OSError):
                stat_result = os.stat(os.path.join(self._directory, name))
                if stat.S_ISDIR(stat_result.st_mode):
                    self._scan_directory(name, signatures, listings, ancestors | {real_path})
                else:
                    signatures[name] = FileSignature.from_stat(stat_result)

    def _check_changed_files(self, signatures: dict[str, FileSignature]) -> None:
        names = self._collector.find_changed_names(signatures)
        for name in names[-_MAX_IMMEDIATE_COUNT:]:
            self._collector.check_file(name)
        for name in names[:-_MAX_IMMEDIATE_COUNT]:
            self._collector.add_to_backlog(name, signatures[name])
        recent_names = dict.fromkeys([*names[::-1][:_RECENT_FILE_COUNT], *self._recent_names])
        self._recent_names = deque(list(recent_names)[:_RECENT_FILE_COUNT])
