"""`castscan init`, `sync`, `upgrade` and `install-detectron2`."""

import os
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from castscan.errors import CastscanError

MAX_LISTED_FILE_COUNT = 10


def run_init(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
    source_directory: Annotated[
        Path | None, typer.Option("--data", help="Your labeled images. Without it, the synthetic demo.")
    ] = None,
    target_directory: Annotated[
        Path | None, typer.Option("--target", help="Images of a second part type, for transfer learning.")
    ] = None,
    preset: Annotated[
        str | None, typer.Option(help="quick (the default with --data), thorough, turbocharger or diecast.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a parameter. May be repeated.")
    ] = None,
) -> None:
    """Create a git and DVC project, ready for `dvc repro`."""
    require_training_extra()
    from castscan.project.create import create_project
    from castscan.project.git import has_git_author
    from castscan.project.sync import RAW_DIRECTORY

    datasets = _collect_datasets(source_directory, target_directory)
    remote_directory = create_project(directory, datasets, preset, overrides or [])
    activation_commands, command_prefix = _get_activation_instructions()
    print(
        f"Created and committed the project {directory}. `dvc push` stores its data and models in {remote_directory}."
    )
    for name, origin in datasets.items():
        print(
            f"From now on, edit the images and labels in {directory / RAW_DIRECTORY / name}. It is a copy: "
            f"later changes to {origin} are copied only by `castscan sync`."
        )
    if not has_git_author(directory):
        print("git has no author identity. Set `user.name` and `user.email` with `git config` before you commit.")
    print(
        "\nNext:", *activation_commands, f"cd {shlex.quote(str(directory))}", f"{command_prefix}dvc repro", sep="\n    "
    )
    print("Then open reports/index.html, and try an image:")
    print(f"    {command_prefix}castscan predict models/release IMAGE")


def run_sync(
    source_directory: Annotated[
        Path | None, typer.Option("--data", help="The source dataset's original directory, if it has moved.")
    ] = None,
    target_directory: Annotated[Path | None, typer.Option("--target", help="The same for the target dataset.")] = None,
    keep_ours: Annotated[
        bool, typer.Option("--keep-ours", help="Resolve conflicts by keeping the project's files.")
    ] = False,
) -> None:
    """Copy later changes from the directories that `init` copied. Deletes nothing, and reports conflicts."""
    from castscan.project.git import find_project_root
    from castscan.project.sync import RAW_DIRECTORY, copy_changed_files, get_saved_origin

    project_root = find_project_root()
    copied_names = [name for name in ("source", "target") if (project_root / RAW_DIRECTORY / f"{name}.dvc").exists()]
    origins = _collect_datasets(source_directory, target_directory) or {
        name: path for name in copied_names if (path := get_saved_origin(project_root, name))
    }
    if not copied_names or set(origins) - set(copied_names):
        raise CastscanError("Only a dataset that `castscan init` copied, with --data or --target, can be synced.")
    if not origins:
        raise CastscanError(
            "This clone has no record of the dataset's original directory. Specify it with --data PATH."
        )
    if missing_names := [name for name in origins if not (project_root / RAW_DIRECTORY / name).is_dir()]:
        raise CastscanError(f"{RAW_DIRECTORY / missing_names[0]} is missing. Run `dvc pull` first.")

    conflict_count = 0
    for name, origin in origins.items():
        result = copy_changed_files(origin, project_root, name, keep_ours)
        print(f"{origin} -> {RAW_DIRECTORY / name}: {len(result.added)} added, {len(result.updated)} updated")
        _print_files("added", result.added, MAX_LISTED_FILE_COUNT)
        _print_files("updated", result.updated, MAX_LISTED_FILE_COUNT)
        _print_files("deleted there, kept here", result.deleted_in_origin, MAX_LISTED_FILE_COUNT)
        _print_files("CONFLICT, changed on both sides", result.conflicts, None)
        conflict_count += len(result.conflicts)
    if conflict_count:
        raise CastscanError(
            f"{conflict_count} conflicting {'file was' if conflict_count == 1 else 'files were'} not modified in the "
            "project. Copy or merge the changes that you need, then run `castscan sync --keep-ours`."
        )


def run_upgrade(
    check_only: Annotated[bool, typer.Option("--check", help="Change nothing; fail if an upgrade is needed.")] = False,
) -> None:
    """Upgrade this project to the installed version of castscan."""
    require_training_extra()
    from castscan.params.reading import read_yaml
    from castscan.project.git import find_project_root
    from castscan.version import check_version

    if check_only:
        check_version(read_yaml(find_project_root() / "params.yaml").get("castscan"))
        return
    from castscan.project.upgrade import upgrade_project

    version = upgrade_project(find_project_root())
    print(f"The project now runs with castscan {version}. See `git diff`, then run `dvc repro` and commit.")


def run_install_detectron2() -> None:
    """Install detectron2, which Faster R-CNN needs and PyPI lacks, into this environment."""
    require_training_extra()
    if find_spec("detectron2"):
        print("detectron2 is already installed.")
        return
    from castscan.project import detectron2

    print(f"Installed detectron2 from conda-forge into {detectron2.install_detectron2()}.")


def _collect_datasets(source_directory: Path | None, target_directory: Path | None) -> dict[str, Path]:
    return {
        name: path.expanduser() for name, path in (("source", source_directory), ("target", target_directory)) if path
    }


def _print_files(label: str, names: list[str], max_count: int | None) -> None:
    for name in names[:max_count]:
        print(f"  {label}: {name}")
    if max_count and len(names) > max_count:
        print(f"  {label}: {len(names) - max_count} more")


def require_training_extra() -> None:
    if not find_spec("dvc"):
        raise CastscanError('This install only runs models. For projects, run `pip install ".[train]"` in the clone.')


def _get_activation_instructions() -> tuple[list[str], str]:
    """Return the setup commands and the command prefix that make `dvc` and the stages use this environment."""
    if run_script := os.environ.get("CASTSCAN_RUN"):
        return [], f"{shlex.quote(run_script)} "
    bin_directory = Path(sys.executable).parent
    if Path(shutil.which("python") or ".").parent == bin_directory:
        return [], ""
    if (bin_directory / "activate").exists():
        return [f"source {shlex.quote(str(bin_directory / 'activate'))}"], ""
    return [f'export PATH={shlex.quote(str(bin_directory))}:"$PATH"'], ""
