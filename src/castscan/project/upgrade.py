"""`castscan upgrade`: migrate a project to the installed version."""

from pathlib import Path

from castscan.errors import CastscanError
from castscan.params import Params
from castscan.params.reading import read_yaml, validate_params
from castscan.project.git import run_git
from castscan.project.template import PIPELINE_FILES, write_pipeline, write_yaml
from castscan.version import get_template_directory, get_version


def upgrade_project(project_root: Path) -> str:
    """Replace the pipeline, and add the sections of `params.yaml` that it needs. Return the version."""
    params = read_yaml(project_root / "params.yaml")
    if validate_params(Params, params, "params.yaml").castscan is None:
        raise CastscanError(
            f"{project_root} was not created by `castscan init`: params.yaml has no `castscan` version."
        )
    if modified_files := run_git(project_root, "status", "--porcelain", "--", *PIPELINE_FILES):
        raise CastscanError(f"Commit these first, because an upgrade replaces them:\n{modified_files}")
    for section, values in read_yaml(get_template_directory() / "params.yaml").items():
        params.setdefault(section, values)
    params["castscan"] = get_version()
    write_pipeline(project_root)
    write_yaml(project_root / "params.yaml", params)
    return get_version()
