"""Copy each version of each image file to the spool as soon as it is complete. Nothing here decodes an image."""

import hashlib
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from castscan.images import ImageError
from castscan.images.discovery import has_image_signature, has_image_suffix
from castscan.station.watcher.journal import JournalEntry
from castscan.station.watcher.snapshots import FileSignature, Snapshot, is_continuation, read_snapshot
from castscan.station.watcher.spool import Capture, Spool

DEBOUNCE_SECONDS = 0.1  # how long a file must stay unchanged, where open writers cannot be detected
CLOCK_RESOLUTION_SECONDS = 2.5  # FAT timestamps have 2 s resolution, so a faster rewrite keeps the signature
LOST_FILE_ERROR = "the file was removed or overwritten before it could be inspected"

_MAX_CLOCK_SKEW_SECONDS = 600  # a file that is older than this by its server's clock is not read again
_TEMPORARY_SUFFIXES = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", "~")


@dataclass
class _PendingFile:
    """A file that has changed and has no capture yet."""

    first_seen_time: float
    signature: FileSignature
    snapshot: Snapshot | None = None  # spooled once it is unchanged for DEBOUNCE_SECONDS
    snapshot_time: float = 0
    is_reported: bool = False


class Collector:
    """Thread-safe."""

    def __init__(
        self, directory: str, spool: Spool, entries: Iterable[JournalEntry], timeout_seconds: float, database_name: str
    ) -> None:
        # Closing a second descriptor of an SQLite file would release this process's locks on it.
        self._database_name = database_name
        self._directory, self._spool, self._timeout_seconds = directory, spool, timeout_seconds
        self._captured_entries = {entry.name: entry for entry in entries}
        self._pending_files: dict[str, _PendingFile] = {}
        # Files that were found in bulk are read only when the spool is empty.
        self._backlog: OrderedDict[str, FileSignature] = OrderedDict()
        self._backlog_names: dict[tuple[int, int, int], str] = {}  # by write id
        newest_entries = sorted(self._captured_entries.values(), key=lambda entry: entry.signature.ctime_ns)[-10:]
        self._reread_times = {entry.name: 0.0 for entry in newest_entries if entry.digest}
        self._lock = threading.RLock()

    def find_changed_names(self, signatures: Mapping[str, FileSignature]) -> list[str]:
        """Return the names whose signature is new, oldest first."""
        names = [
            name
            for name, signature in signatures.items()
            if signature != self._backlog.get(name)
            and signature != getattr(self._captured_entries.get(name), "signature", None)
        ]
        return sorted(names, key=lambda name: signatures[name].mtime_ns)

    def check_missing_files(self, signatures: Mapping[str, FileSignature], scan_start_names: Iterable[str]) -> None:
        for name in scan_start_names:
            if name not in signatures:
                self.check_file(name)

    def get_captured_names(self) -> list[str]:
        with self._lock:
            return list(self._captured_entries)

    def add_to_backlog(self, name: str, signature: FileSignature) -> None:
        with self._lock:
            if (
                name in self._backlog
                or name in self._pending_files
                or os.path.basename(name).startswith(self._database_name)
            ):
                self.check_file(name)
            else:
                self._backlog.pop(self._backlog_names.get(signature.write_id, ""), None)  # it was renamed
                self._backlog[name], self._backlog_names[signature.write_id] = signature, name

    def capture_from_backlog(self) -> bool:
        """Return False if the backlog is empty."""
        with self._lock:
            if not self._backlog:
                return False
            self.check_file(next(iter(self._backlog)), is_from_backlog=True)
            return True

    def check_pending_files(self) -> None:
        now = time.monotonic()
        with self._lock:
            names = [name for name, pending_file in self._pending_files.items() if not pending_file.is_reported]
            for name, reread_time in self._reread_times.items():  # in order of time
                if reread_time > now:
                    break
                names.append(name)
            for name in names:
                self._reread_times.pop(name, None)
        for name in names:
            self.check_file(name)

    def check_file(self, name: str, *, was_created: bool = False, is_from_backlog: bool = False) -> None:
        """Capture `name` if it is a new, complete image.

        With `was_created` or `is_from_backlog`, a missing file is reported as a lost image.
        """
        path = os.path.join(self._directory, name)
        if os.path.basename(name).startswith(self._database_name) and not has_image_suffix(name):
            return None
        with self._lock:
            try:
                signature = FileSignature.from_stat(os.stat(path))
            except FileNotFoundError, NotADirectoryError:
                return self._handle_missing_file(name, was_created, is_from_backlog)
            except OSError:
                signature = FileSignature(0, 0, 0, 0)  # reading it fails too, and is retried
            is_stable = self._backlog.get(name) == signature
            self._remove_from_backlog(name, signature)
            entry = self._captured_entries.get(name)
            if entry == (name, signature, None):
                return None
            is_known_image = has_image_suffix(name) or name in self._pending_files or (entry and entry.digest)
            if not (is_known_image or (signature.size and has_image_signature(path))):
                self._captured_entries[name] = JournalEntry(name, signature, None)
                return None
            return self._read_file(name, path, signature, was_created, is_stable)

    def _read_file(self, name: str, path: str, signature: FileSignature, was_created: bool, is_stable: bool) -> None:
        now = time.monotonic()
        try:
            if name.lower().endswith(_TEMPORARY_SUFFIXES):
                raise OSError(0, "it has a temporary name, and was not renamed")
            snapshot = read_snapshot(path)
        except FileNotFoundError:
            return self._handle_missing_file(name, was_created, is_from_backlog=False)
        except OSError as error:
            return self._defer_file(name, signature, error.strerror or str(error))
        except (ImageError, MemoryError) as error:
            self._pending_files.pop(name, None)
            self._captured_entries[name] = JournalEntry(name, signature, None)
            return self._spool.append(Capture(name, signature, error=getattr(error, "reason", "out of memory")))
        self._replace_pending_versions(name, snapshot)
        if not snapshot.content:
            return self._defer_file(name, signature, "the file is empty")
        pending_file = self._pending_files.setdefault(name, _PendingFile(now, snapshot.signature))
        if pending_file.snapshot is None:
            pending_file.snapshot, pending_file.signature = snapshot, snapshot.signature
            pending_file.snapshot_time = now
            pending_file.is_reported = False
        # A name without an image suffix may be about to be renamed, and a tail of zeros about to be filled.
        is_complete = snapshot.is_closed and has_image_suffix(name) and not snapshot.content.endswith(bytes(512))
        if is_complete or is_stable or now - pending_file.snapshot_time >= DEBOUNCE_SECONDS:
            self._spool_snapshot(name, self._pending_files.pop(name).snapshot or snapshot, was_created)
        return None

    def _replace_pending_versions(self, name: str, snapshot: Snapshot) -> None:
        """Drop the pending versions that `snapshot` continues, and spool or report the one that it overwrote."""
        for other_name, pending_file in list(self._pending_files.items()):
            previous_snapshot = pending_file.snapshot
            is_same_file = pending_file.signature.inode == snapshot.signature.inode
            if other_name != name:
                if previous_snapshot and is_same_file and is_continuation(previous_snapshot.content, snapshot.content):
                    del self._pending_files[other_name]  # renamed
            elif previous_snapshot is None:
                self._check_overwritten(name, pending_file, snapshot.signature)
            elif previous_snapshot.content == snapshot.content:
                # `snapshot_time` is kept: a frozen camera must not restart the debounce interval.
                if previous_snapshot.signature != snapshot.signature:
                    pending_file.snapshot, pending_file.signature = snapshot, snapshot.signature
            else:
                pending_file.snapshot = None
                if is_same_file and is_continuation(previous_snapshot.content, snapshot.content):
                    continue
                # An in-place overwrite may have been read midway, which is undetectable in BMP and TIFF.
                if (
                    is_same_file
                    and not previous_snapshot.is_closed
                    and len(previous_snapshot.content) == len(snapshot.content)
                ):
                    self._spool.append(Capture(name, error=LOST_FILE_ERROR))
                else:
                    self._spool_snapshot(name, previous_snapshot)

    def _check_overwritten(self, name: str, pending_file: _PendingFile, signature: FileSignature) -> None:
        """Report an unread version that was replaced by another file, or truncated."""
        previous_signature, pending_file.signature = pending_file.signature, signature
        is_lost = previous_signature.size and (
            signature.inode != previous_signature.inode or signature.size < previous_signature.size
        )
        if is_lost and not pending_file.is_reported and has_image_suffix(name):
            self._spool.append(Capture(name, error=LOST_FILE_ERROR))

    def _defer_file(self, name: str, signature: FileSignature, reason: str) -> None:
        """Retry a file that cannot be read yet. After the timeout, report it once and retry on each scan."""
        now = time.monotonic()
        pending_file = self._pending_files.setdefault(name, _PendingFile(now, signature))
        if pending_file.snapshot is None:
            self._check_overwritten(name, pending_file, signature)
        if now - pending_file.first_seen_time >= self._timeout_seconds and not pending_file.is_reported:
            pending_file.is_reported = True
            error = f"the file is not complete after {self._timeout_seconds:g} s: {reason}"
            self._spool.append(Capture(name, error=error))

    def _spool_snapshot(self, name: str, snapshot: Snapshot, was_created: bool = False) -> None:
        entry = JournalEntry(name, snapshot.signature, hashlib.sha256(snapshot.content).hexdigest())
        previous_entry, self._captured_entries[name] = self._captured_entries.get(name), entry
        if entry == previous_entry:
            return
        has_same_content = previous_entry is not None and (previous_entry.digest, previous_entry.signature.inode) == (
            entry.digest,
            entry.signature.inode,
        )
        is_touched = has_same_content and snapshot.is_touched and not was_created
        self._spool.append(
            Capture(name, snapshot.signature, snapshot.content, is_touched=is_touched, digest=entry.digest)
        )
        self._reread_times.pop(name, None)
        if time.time() - snapshot.signature.mtime_ns / 1e9 < _MAX_CLOCK_SKEW_SECONDS:
            self._reread_times[name] = time.monotonic() + CLOCK_RESOLUTION_SECONDS

    def _remove_from_backlog(self, name: str, signature: FileSignature) -> None:
        """Report the backlog's version of `name` as lost, unless the file with `signature` is that version."""
        old_name = self._backlog_names.pop(signature.write_id, "")
        if old_name == name or not os.path.lexists(os.path.join(self._directory, old_name)):
            self._backlog.pop(old_name, None)
        if previous_signature := self._backlog.pop(name, None):
            self._backlog_names.pop(previous_signature.write_id, None)
            if previous_signature.write_id != signature.write_id and has_image_suffix(name):
                self._spool.append(Capture(name, error=LOST_FILE_ERROR))

    def _handle_missing_file(self, name: str, was_created: bool, is_from_backlog: bool) -> None:
        pending_file, entry = self._pending_files.get(name), self._captured_entries.pop(name, None)
        if pending_file and pending_file.snapshot:
            if time.monotonic() - pending_file.snapshot_time >= DEBOUNCE_SECONDS:  # until then, it may reappear renamed
                self._spool_snapshot(name, self._pending_files.pop(name).snapshot or pending_file.snapshot)
            return
        self._pending_files.pop(name, None)
        if is_from_backlog and (signature := self._backlog.pop(name, None)):
            self._backlog_names.pop(signature.write_id, None)
        is_lost = not pending_file.is_reported if pending_file else is_from_backlog or (was_created and entry is None)
        if is_lost and has_image_suffix(name):
            self._spool.append(Capture(name, error=LOST_FILE_ERROR))
        elif entry and (entry.digest or has_image_suffix(name)):
            self._spool.append(Capture(name))  # removes its journal entry
