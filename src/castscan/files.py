"""Atomic writes and file digests."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.stem}.partial{path.suffix}")
    _remove_path(temporary_path)
    try:
        yield temporary_path
        if temporary_path.is_dir():
            _remove_path(path)
        temporary_path.replace(path)
    finally:
        _remove_path(temporary_path)


def write_json(path: Path, content: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(
            json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8"
        )


def copy_directory(source: Path, destination: Path) -> None:
    """Copy the contents but not the permissions, since DVC may have made the originals read-only."""
    shutil.copytree(source, destination, copy_function=shutil.copyfile)


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
