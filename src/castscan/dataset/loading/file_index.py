"""The index of a dataset's files. The readers open no file that is not in it."""

import os
from dataclasses import dataclass
from pathlib import Path
from posixpath import splitext

from castscan.dataset.diagnostics import Diagnostics
from castscan.errors import CastscanError
from castscan.text import escape_unprintable

MAX_FILE_COUNT = 2_000_000
MAX_DEPTH = 32
_IGNORED_NAMES = frozenset({"__macosx", "$recycle.bin", "system volume information", "@eadir", "__pycache__"})


@dataclass(frozen=True)
class FileIndex:
    root: Path
    files: tuple[str, ...]  # sorted, with forward slashes

    def filter_by_suffix(self, *suffixes: str) -> list[str]:
        return [file for file in self.files if splitext(file)[1].lower() in suffixes]


def build_file_index(root: Path, diagnostics: Diagnostics) -> FileIndex:
    if not root.is_dir():
        reason = "is a file; unpack it, or specify its parent directory" if root.exists() else "does not exist"
        raise CastscanError(f"Expected a directory of images and labels, but {root} {reason}.")
    resolved_root = root.resolve()
    files: list[str] = []
    pending_directories = [""]
    while pending_directories:
        directory = pending_directories.pop()
        try:
            with os.scandir(root / directory) as iterator:
                entries = list(iterator)
        except OSError as error:
            diagnostics.add_error(directory, f"cannot be listed: {error.strerror}", "Grant read permission on it.")
            continue
        for entry in entries:
            name = directory + entry.name
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _IGNORED_NAMES:
                continue
            if any("\ud800" <= character <= "\udfff" for character in name if not name.isascii()):
                diagnostics.add_error(
                    escape_unprintable(name), "the name is not UTF-8", "Rename it, or unpack the archive again."
                )
            elif entry.is_symlink() and (message := _get_symlink_error(Path(entry.path), resolved_root)):
                diagnostics.add_error(name, message, "Replace the link with a copy (`cp -rL` copies link targets).")
            elif entry.is_file():
                files.append(name)
            elif entry.is_dir(follow_symlinks=False):  # following an internal symlink would list its files twice
                if name.count("/") < MAX_DEPTH:
                    pending_directories.append(name + "/")
                else:
                    diagnostics.add_error(
                        name, f"nested deeper than the limit of {MAX_DEPTH} directories", "Move it closer to the root."
                    )
        if len(files) > MAX_FILE_COUNT:
            raise CastscanError(
                f"{root} exceeds the limit of {MAX_FILE_COUNT:,} files. Specify a directory with only the dataset."
            )
    return FileIndex(root, tuple(sorted(files)))


def _get_symlink_error(link: Path, resolved_root: Path) -> str | None:
    target = Path(os.path.realpath(link))
    if not target.is_relative_to(resolved_root):
        return "a symbolic link whose target is outside the dataset"
    return None if target.exists() else "a symbolic link whose target does not exist"
