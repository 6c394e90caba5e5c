"""The files that a project copies from castscan: the pipeline and its stage scripts."""

import io
import shutil
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, RoundTripRepresenter

from castscan.files import write_atomically
from castscan.params.reading import read_yaml
from castscan.version import get_template_directory

PIPELINE_FILES = ("dvc.yaml", "stages")


def write_pipeline(project_root: Path) -> None:
    """Write `dvc.yaml` and `stages/`, with a dependency on castscan's version instead of its source files."""
    template_directory = get_template_directory()
    (project_root / "stages").mkdir(exist_ok=True)
    for script in (template_directory / "stages").glob("*.py"):
        shutil.copyfile(script, project_root / "stages" / script.name)

    pipeline = read_yaml(template_directory / "dvc.yaml")
    del pipeline["vars"]
    for entry in pipeline["stages"].values():
        stage = entry.get("do", entry)
        stage["cmd"] = stage["cmd"].replace("${python}", "python")
        tracked_params = stage.setdefault("params", [])
        if {"params.yaml": None} not in tracked_params:
            tracked_params.insert(0, "castscan")
        stage["deps"] = [str(path) for path in stage.pop("deps") if not path.startswith("src/")]
    write_yaml(project_root / "dvc.yaml", pipeline)


class _Representer(RoundTripRepresenter):
    yaml_representers = RoundTripRepresenter.yaml_representers | {
        type(None): lambda self, _: self.represent_scalar("tag:yaml.org,2002:null", "null")
    }


def write_yaml(path: Path, content: Any) -> None:
    yaml = YAML()
    yaml.Representer = _Representer
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width = 120
    text = io.StringIO()
    yaml.dump(content, text)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text.getvalue(), encoding="utf-8")
