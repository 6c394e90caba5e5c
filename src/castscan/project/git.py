"""The git commands that a project needs."""

import shutil
import subprocess
from pathlib import Path

from castscan.errors import CastscanError


def run_git(project_root: Path, *arguments: str, check: bool = True) -> str:
    if not shutil.which("git"):
        raise CastscanError("git is not installed. A project keeps its history in git, so install it and try again.")
    result = subprocess.run(["git", *arguments], cwd=project_root, capture_output=True, text=True)
    if check and result.returncode:
        raise CastscanError(f"`git {' '.join(arguments)}` failed in {project_root}: {result.stderr.strip()}")
    return result.stdout.strip()


def has_git_author(project_root: Path) -> bool:
    return bool(run_git(project_root, "var", "GIT_AUTHOR_IDENT", check=False))


def commit_all(project_root: Path, message: str) -> None:
    author_options = (
        [] if has_git_author(project_root) else ["-c", "user.name=castscan", "-c", "user.email=castscan@localhost"]
    )
    run_git(project_root, "add", "--all")
    run_git(project_root, *author_options, "commit", "--quiet", "--message", message)


def find_project_root() -> Path:
    """Return the root of the project that contains the working directory."""
    working_directory = Path.cwd()
    for directory in (working_directory, *working_directory.parents):
        if (directory / "dvc.yaml").is_file() and (directory / "params.yaml").is_file():
            return directory
    raise CastscanError(f"{working_directory} is not in a project. Go to the directory that `castscan init` created.")
