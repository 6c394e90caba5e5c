"""Read a file that a camera may be writing, and classify changes to it by its metadata."""

import errno
import io
import os
import signal
import sys
from functools import cache
from typing import NamedTuple, Self

from castscan.images import check_readable


class FileSignature(NamedTuple):
    """Metadata that changes whenever the file's content may have changed."""

    size: int
    mtime_ns: int
    inode: int
    ctime_ns: int

    @classmethod
    def from_stat(cls, stat_result: os.stat_result) -> Self:
        return cls(stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ino, stat_result.st_ctime_ns)

    @property
    def write_id(self) -> tuple[int, int, int]:
        """The fields that a rename or a permission change preserves."""
        return self[:3]


class Snapshot(NamedTuple):
    content: bytes
    signature: FileSignature
    is_closed: bool  # no process had the file open for writing; False if that is not known
    is_touched: bool  # its modification time was last set by `touch`, not by a write


def read_snapshot(path: str) -> Snapshot:
    """Raise BlockingIOError while the file is being written, ImageError if it is not a regular file, or OSError."""
    stat_result = os.stat(path)
    check_readable(stat_result.st_mode, stat_result.st_size, path)
    with io.FileIO(path, opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0))) as file:
        is_closed = _acquire_read_lease(file, path)
        stat_result = os.fstat(file.fileno())
        content = file.readall()
        if (
            FileSignature.from_stat(os.fstat(file.fileno())) != FileSignature.from_stat(stat_result)
            or len(content) != stat_result.st_size
        ):
            raise BlockingIOError(errno.EAGAIN, "it is still being written")
    # `touch` sets the access time too, or sets a time other than the present. A write does neither.
    is_backdated = sys.platform != "win32" and stat_result.st_mtime_ns != stat_result.st_ctime_ns
    return Snapshot(
        content,
        FileSignature.from_stat(stat_result),
        is_closed,
        is_backdated or stat_result.st_atime_ns == stat_result.st_mtime_ns,
    )


def is_continuation(previous_content: bytes, new_content: bytes) -> bool:
    """Return whether `new_content` extends `previous_content`, by appending or by filling preallocated zeros."""
    return new_content.startswith(previous_content.rstrip(b"\0"))


def _acquire_read_lease(file: io.FileIO, path: str) -> bool:
    """Linux refuses the lease while a process has the file open for writing, and delays new writers until it closes.

    Return False where leases are not available: on other systems, on a network share, or for another user's file.
    """
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        # A writer that arrives during the lease raises a signal, and the default, SIGIO, would terminate this process.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        if _is_on_local_disk(os.path.dirname(path)):
            raise BlockingIOError(errno.EAGAIN, "it is still being written") from None
        return False
    except OSError:
        return False
    return True


@cache
def _is_on_local_disk(directory: str) -> bool:
    """Exclude network file systems, which can refuse a lease even when the file has no writer."""
    import psutil

    real_path = os.path.realpath(directory) + "/"
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if real_path.startswith(mount.mountpoint.rstrip("/") + "/")
    ]
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return mount is not None and not mount.fstype.startswith(("nfs", "cifs", "smb"))
