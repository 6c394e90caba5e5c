"""`castscan init`: create a git and DVC project."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import chdir
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from castscan.errors import CastscanError
from castscan.params import Params
from castscan.params.reading import read_yaml, validate_params
from castscan.params.section import DETECTORS
from castscan.project.git import commit_all, run_git
from castscan.project.settings import merge_params, parse_override, read_preset
from castscan.project.sync import RAW_DIRECTORY, check_origin, copy_changed_files
from castscan.project.template import write_pipeline, write_yaml
from castscan.version import get_template_directory, get_version

logger = logging.getLogger(__name__)

DEVELOPMENT_SECTION_HEADER = "\n# Development."
README_TEMPLATE = """\
# {name}

A castscan project: `dvc repro` trains a defect detector on the labeled images that `params.yaml` names.

| path | content |
|---|---|
| `data/raw/` | the images and labels to edit, if the project was created with `--data` |
| `params.yaml` | the parameters |
| `reports/index.html` | the results |
| `models/release` | the released model: `castscan predict models/release IMAGE` |

On a new machine, install castscan {version}, clone this repository and run `dvc pull`.
After a change, run `dvc repro`, `git add --all`, `git commit` and `dvc push`.
"""


def create_project(
    directory: Path, datasets: dict[str, Path], preset: str | None = None, overrides: Sequence[str] = ()
) -> Path:
    """Create and commit the project, or roll back on failure. Return the directory of its DVC remote."""
    directory = directory.resolve()
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise CastscanError(f"{directory} already exists and is not an empty directory. Specify a new one.")
    for origin in datasets.values():
        check_origin(origin, directory)
    params = build_project_params(list(datasets), preset, overrides)

    directory_existed = directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    remote_directory = _choose_remote_directory(directory)
    try:
        run_git(directory, "-c", "init.defaultBranch=main", "init", "--quiet")
        _write_project_files(directory, params)
        for name, origin in datasets.items():
            logger.info("Copying %s to %s", origin, directory / RAW_DIRECTORY / name)
            copy_changed_files(origin, directory, name)
        _initialize_dvc(directory, remote_directory, [RAW_DIRECTORY / name for name in datasets])
        commit_all(directory, "Start a castscan project")
    except BaseException:
        for created_path in directory.iterdir():
            shutil.rmtree(created_path) if created_path.is_dir() else created_path.unlink()
        if not directory_existed:
            directory.rmdir()
        raise
    return (directory / remote_directory).resolve()


def build_project_params(dataset_names: Sequence[str], preset: str | None, overrides: Sequence[str]) -> dict[str, Any]:
    """Apply `preset`, then `overrides`, to the template `params.yaml`. `dataset_names` are the user's datasets."""
    params = read_yaml(get_template_directory() / "params.yaml")
    if "source" in dataset_names:
        params["datasets"]["target"] = None
        preset = preset or "quick"
    merge_params(
        params,
        {"datasets": {name: (RAW_DIRECTORY / name).as_posix() for name in dataset_names}} if dataset_names else {},
    )
    if preset:
        merge_params(params, read_preset(preset))
    for override in overrides:
        merge_params(params, parse_override(override))
    validated = validate_params(Params, params, "--set", report_line_numbers=False)

    if not validated.datasets.target:
        _remove_target(params["datasets"])
    if validated.frcnn.enabled and not find_spec("detectron2"):
        params["frcnn"]["enabled"] = False
        logger.warning(
            "Faster R-CNN is disabled, because detectron2 is not installed. To use it, run "
            "`castscan install-detectron2`, and set `frcnn.enabled: true` in params.yaml."
        )
    _ensure_release_candidate(params)
    params.pop("castscan", None)
    params.insert(0, "castscan", get_version(), comment="the version that produced the results")
    return params


def _remove_target(datasets: Any) -> None:
    if datasets and "target" in datasets:
        del datasets["target"]
        datasets.yaml_add_eol_comment("# your labeled images; add `target` for a second part type\n\n", "source")


def _ensure_release_candidate(params: dict[str, Any]) -> None:
    validated = validate_params(Params, params, "--set", report_line_numbers=False)
    enabled_detectors = [name for name in DETECTORS if validated.get_recipe(name).enabled]
    if enabled_detectors and not validated.list_release_candidates():
        logger.warning("%s is disabled, so `release.detector` is set to `best`.", validated.release.detector)
        merge_params(params, {"release": {"detector": "best"}})
    # With a target dataset, the released model comes from the transfer stage.
    candidates = validated.list_release_candidates() or enabled_detectors
    if validated.datasets.target and candidates and not set(candidates) & set(validated.transfer.detectors):
        logger.warning("`transfer.detectors` is set to %s, so that the target has a model to release.", candidates)
        merge_params(params, {"transfer": {"detectors": candidates}})


def _write_project_files(directory: Path, params: dict[str, Any]) -> None:
    write_pipeline(directory)
    write_yaml(directory / "params.yaml", params)
    for name in (".gitignore", ".dvcignore"):
        text = (get_template_directory() / name).read_text(encoding="utf-8")
        (directory / name).write_text(text.split(DEVELOPMENT_SECTION_HEADER)[0], encoding="utf-8")
    (directory / "README.md").write_text(
        README_TEMPLATE.format(name=directory.name, version=get_version()), encoding="utf-8"
    )


def _choose_remote_directory(project_root: Path) -> Path:
    """Return a sibling of `project_root`: absolute if it is ASCII, so that any clone on the same host finds it."""
    name = f"{project_root.name.encode('ascii', 'ignore').decode() or 'castscan'}-storage"
    if not str(project_root).isascii():
        logger.warning(
            "DVC's config files support only ASCII. Under this path, `dvc exp run` cannot use --temp or --queue, "
            "and a clone may need the project's parent directory to find its remote. An ASCII path has neither limit."
        )
    return project_root.with_name(name) if str(project_root.parent).isascii() else Path("..", name)


def _initialize_dvc(project_root: Path, remote_directory: Path, dataset_directories: list[Path]) -> None:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.WARNING)  # suppresses the hint to run `git add`, which the caller does
    try:
        with chdir(project_root):
            with Repo.init(".") as repo, repo.config.edit() as config:
                config["core"].update(analytics=False, check_update=False, remote="storage")
                # With hard or symbolic links, editing a label file in place would also modify the cache.
                config["cache"]["type"] = "reflink,copy"
                config["remote"]["storage"] = {"url": str(remote_directory)}
            if dataset_directories:
                with Repo(".") as repo:
                    repo.add([str(path) for path in dataset_directories])
    except DvcException as error:
        raise CastscanError(f"DVC could not initialize {project_root}: {error}") from error
