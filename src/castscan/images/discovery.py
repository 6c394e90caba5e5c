"""Find the image files under a directory."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

from castscan.images import IMAGE_SUFFIXES
from castscan.images.headers import SIGNATURE, SIGNATURE_LENGTH

# Cameras also write these formats. They are listed so that each file gets a record, and no part is skipped silently.
UNSUPPORTED_IMAGE_SUFFIXES = frozenset(
    {".arw", ".avif", ".cr2", ".cr3", ".dng", ".gif", ".heic", ".heif", ".jp2", ".jxl", ".nef", ".pgm", ".ppm"}
)
_ALL_IMAGE_SUFFIXES = tuple(IMAGE_SUFFIXES | UNSUPPORTED_IMAGE_SUFFIXES)


def iter_image_paths(directory: str | Path, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield image paths recursively, skipping hidden files. An unreadable directory is yielded like an image."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # a symlink cycle
        return
    try:
        with os.scandir(directory) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        yield os.fspath(directory)
        return
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from iter_image_paths(entry.path, ancestors | {real_path})
        elif has_image_suffix(entry.name) or (entry.is_file() and has_image_signature(entry.path)):
            yield entry.path


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_ALL_IMAGE_SUFFIXES)


def has_image_signature(path: str) -> bool:
    """Check the magic bytes of `path`, because cameras also write images named `b` or `a.jpg.1`."""
    try:
        with io.FileIO(path) as file:
            return bool(SIGNATURE.match(file.read(SIGNATURE_LENGTH)))
    except OSError:
        return False
