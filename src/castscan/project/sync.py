"""Copy a dataset directory into a project, and later copy the files that have changed in it.

Each file gets a three-way comparison: the origin's version, the project's, and the last copied one. Nothing is deleted.
"""

import json
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import quote, unquote

from castscan.errors import CastscanError
from castscan.files import compute_file_digest, write_atomically, write_json
from castscan.project.git import run_git

RAW_DIRECTORY = Path("data/raw")
# Tool metadata. DVC would apply its own files, and then omit images or reject the directory.
EXCLUDED_PATTERNS = (
    ".git",
    ".gitignore",
    ".dvc",
    ".dvcignore",
    "*.dvc",
    "dvc.yaml",
    "dvc.lock",
    ".DS_Store",
    "Thumbs.db",
)


@dataclass
class SyncResult:
    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    deleted_in_origin: list[str] = field(default_factory=list)


def get_saved_origin(project_root: Path, dataset_name: str) -> Path | None:
    origin = run_git(project_root, "config", "--local", "--get", f"castscan.{dataset_name}", check=False)
    return Path(unquote(origin)) if origin else None


def check_origin(origin: Path, project_root: Path) -> None:
    if not origin.is_dir():
        reason = "is a file" if origin.exists() else "does not exist"
        raise CastscanError(f"{origin} {reason}. Specify the directory that contains the images and their labels.")
    if project_root.resolve().is_relative_to(origin.resolve()):
        raise CastscanError(f"The project {project_root} is inside the dataset {origin}. Use separate directories.")


def copy_changed_files(origin: Path, project_root: Path, dataset_name: str, keep_ours: bool = False) -> SyncResult:
    """Copy the files that are new or changed only in `origin`. `keep_ours` resolves conflicts for the project."""
    check_origin(origin, project_root)
    origin, destination = origin.resolve(), project_root / RAW_DIRECTORY / dataset_name
    if origin.is_relative_to(destination.resolve()):
        raise CastscanError(f"{origin} is the project's own copy. Specify the directory that it was copied from.")
    names = sorted(_iter_relative_paths(origin, origin, ()))
    if not names:
        raise CastscanError(f"{origin} contains no files. Specify the directory with the images and their labels.")
    state_path = destination.with_suffix(".copied.json")
    base_digests = _read_base_digests(state_path)
    with ThreadPoolExecutor() as pool:
        origin_digests = dict(zip(names, pool.map(_compute_digest, (origin / name for name in names)), strict=True))

    result = SyncResult(
        deleted_in_origin=[
            name for name in base_digests if name not in origin_digests and (destination / name).exists()
        ]
    )
    for name, origin_digest in origin_digests.items():
        if origin_digest == base_digests.get(name):
            continue
        project_digest = _compute_digest(destination / name)
        if project_digest != origin_digest and project_digest == base_digests.get(name):
            with write_atomically(destination / name) as temporary_path:
                shutil.copyfile(origin / name, temporary_path)
            (result.updated if project_digest else result.added).append(name)
        elif project_digest != origin_digest and not keep_ours:
            result.conflicts.append(name)
            continue
        base_digests[name] = origin_digest
    write_json(state_path, dict(sorted(base_digests.items())))
    # The path is specific to this clone. It is percent-encoded: `dvc exp run --temp` fails on a non-ASCII git config.
    run_git(project_root, "config", "--local", f"castscan.{dataset_name}", quote(str(origin)))
    return result


def _read_base_digests(path: Path) -> dict[str, str | None]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise CastscanError(f"{path} is corrupt ({error}). Restore it with git, or delete it.") from None


def _iter_relative_paths(directory: Path, root: Path, ancestors: tuple[Path, ...]) -> Iterator[str]:
    for entry in os.scandir(directory):
        path = Path(entry.path)
        if any(fnmatch(entry.name, pattern) for pattern in EXCLUDED_PATTERNS):
            continue
        if any(0xD800 <= ord(character) <= 0xDFFF for character in entry.name):
            raise CastscanError(f"The name of {entry.path!a} is not UTF-8, so DVC cannot store it. Rename it.")
        if entry.is_symlink():
            if not path.exists() or not path.resolve().is_relative_to(root):
                raise CastscanError(
                    f"{path} is a symbolic link with no target inside {root}. Replace it with the file."
                )
            if path.resolve() in (*ancestors, directory.resolve()):
                continue
        if entry.is_dir():
            yield from _iter_relative_paths(path, root, (*ancestors, directory.resolve()))
        elif entry.is_file():
            yield path.relative_to(root).as_posix()


def _compute_digest(path: Path) -> str | None:
    try:
        return compute_file_digest(path)[:32]
    except FileNotFoundError:
        return None
    except IsADirectoryError, NotADirectoryError:
        return "file/directory conflict"  # equals no digest
