"""A persistent on-disk queue of images that are captured and not yet inspected."""

import hashlib
import json
import shutil
from collections import deque
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from castscan.station.watcher.snapshots import FileSignature

MIN_FREE_BYTES = 500 * 10**6  # reserved for the database
_MAX_ATTEMPT_COUNT = 2


class Capture(NamedTuple):
    """One version of a file, or the error that explains its loss."""

    name: str  # relative to the watched directory
    signature: FileSignature | None = None
    content: bytes = b""
    error: str | None = None
    is_touched: bool = False  # only the timestamps changed since the last capture of this name
    digest: str | None = None  # of `content`


class Spool:
    """A file per capture: a JSON line, then the content. Any thread may append, and one may consume."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        directory.mkdir(exist_ok=True)
        paths = sorted(directory.glob("[0-9]*.[0-9]"))  # SEQUENCE_NUMBER.ATTEMPT_COUNT
        self._queue: deque[Path | Capture] = deque(paths)
        # Not stored on disk, where a power failure can truncate the content.
        self._digests: dict[str, str | None] = {}  # by sequence number
        self._sequence_numbers = count(int(paths[-1].stem) + 1 if paths else 0)

    def __len__(self) -> int:
        return len(self._queue)

    def append(self, capture: Capture) -> None:
        path = self._directory / f"{next(self._sequence_numbers):012}.0"
        try:
            if shutil.disk_usage(self._directory).free - len(capture.content) < MIN_FREE_BYTES:
                raise OSError(f"less than {MIN_FREE_BYTES // 10**6} MB are free")
            header = json.dumps([capture.name, capture.signature, None, capture.error, capture.is_touched]).encode()
            path.write_bytes(header + b"\n" + capture.content)
            self._digests[path.stem] = capture.digest
            self._queue.append(path)
        except OSError as error:
            with suppress(OSError):
                path.unlink()
            # One image is kept in memory, so a full disk loses images only while the queue is not empty.
            error_message = capture.error or f"it could not be queued in {self._directory}: {error}"
            self._queue.append(capture._replace(content=b"", error=error_message) if self._queue else capture)

    def read_oldest(self) -> Capture:
        """Return the oldest capture. It stays queued until `remove_oldest`."""
        path = self._queue[0]
        if isinstance(path, Capture):
            return path
        attempt_count, digest = int(path.suffix[1:]), self._digests.pop(path.stem, None)
        try:
            self._queue[0] = path = path.replace(path.with_suffix(f".{min(attempt_count + 1, 9)}"))
            with path.open("rb") as file:
                name, signature, _, error, is_touched = json.loads(file.readline())
                capture = Capture(name, signature and FileSignature(*signature), b"", error, is_touched)
                if attempt_count >= _MAX_ATTEMPT_COUNT:
                    return capture._replace(error=error or "the process terminated twice while inspecting it")
                try:
                    content = file.read()
                except MemoryError:
                    return capture._replace(error="out of memory")
                return capture._replace(content=content, digest=digest or hashlib.sha256(content).hexdigest())
        except (OSError, ValueError) as error:  # a power failure can leave an empty file
            return Capture("", error=f"a queued image was lost: {path} cannot be read ({error})")

    def remove_oldest(self) -> None:
        if isinstance(path := self._queue.popleft(), Path):
            path.unlink(missing_ok=True)

    def reset_attempt_count(self) -> None:
        """Call before a clean exit that leaves the oldest capture queued."""
        if isinstance(path := self._queue[0], Path):
            with suppress(OSError):
                self._queue[0] = path.replace(path.with_suffix(".0"))
