"""The version that a project pins: the release number, and a hash of the code as its local label."""

import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import yaml

from castscan.errors import CastscanError

_PACKAGE_DIRECTORY = Path(__file__).parent
_PACKAGE_PREFIX = "src/castscan"
_PACKAGED_TEMPLATE_PATH = "project/files/"
_PACKAGED_TEMPLATE_DIRECTORY = _PACKAGE_DIRECTORY / _PACKAGED_TEMPLATE_PATH
_SOURCE_SUFFIXES = {".py", ".yaml", ".html", ".css", ".js"}


def get_template_directory() -> Path:
    """Return the directory with `dvc.yaml`, `params.yaml` and `stages/`: a wheel's copies, or a clone's originals."""
    return _PACKAGED_TEMPLATE_DIRECTORY if _PACKAGED_TEMPLATE_DIRECTORY.is_dir() else _PACKAGE_DIRECTORY.parents[1]


@cache
def get_version() -> str:
    """Return e.g. `0.2.0+1a2b3c4d5e6f`, which is the same for a clone and for a wheel built from it."""
    return f"{version('castscan')}+{_hash_sources([_PACKAGE_PREFIX, 'stages', 'dvc.yaml'])[:12]}"


def compute_stage_source_digest(stage_name: str) -> str:
    """Hash the source files that castscan's own `dvc.yaml` lists for the stage."""
    stage = yaml.safe_load((get_template_directory() / "dvc.yaml").read_bytes())["stages"][stage_name]
    return _hash_sources(path for path in stage["deps"] if path.startswith(_PACKAGE_PREFIX))


def _hash_sources(repository_paths: Iterable[str]) -> str:
    """Hash the source files at or under `repository_paths`, wherever the installation keeps them."""
    digest = hashlib.sha256()
    for repository_path in repository_paths:
        is_in_package = repository_path.startswith(_PACKAGE_PREFIX)
        base = _PACKAGE_DIRECTORY if is_in_package else get_template_directory()
        root = base / repository_path.removeprefix(_PACKAGE_PREFIX).lstrip("/")
        files = {path.relative_to(base).as_posix(): path for path in (root, *root.rglob("[!.]*"))}
        for name, path in sorted(files.items()):
            if path.suffix in _SOURCE_SUFFIXES and not name.startswith(_PACKAGED_TEMPLATE_PATH):
                # Text mode, so that a checkout with CRLF line endings has the same hash.
                digest.update(f"{name}\0{path.read_text(encoding='utf-8')}\0".encode())
    return digest.hexdigest()


def check_version(project_version: str | None) -> None:
    """`project_version` is `castscan` in params.yaml; None in castscan's own repository, which tracks its source."""
    if project_version is not None and project_version != get_version():
        raise CastscanError(
            f"This project runs with castscan {project_version}, but {get_version()} is installed. Install "
            f"{project_version} to keep its results, or run `castscan upgrade` and `dvc repro` to regenerate them."
        )
