"""Determine whether DVC manages a path, without importing DVC."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from castscan.errors import CastscanError


def find_enclosing_dvc_output(path: Path) -> Path | None:
    """Return the stage output or `dvc add`ed path that is `path` or contains it."""
    path = path.resolve()
    candidates = (path, *path.parents)
    for candidate in candidates[:-1]:
        if candidate.with_name(f"{candidate.name}.dvc").is_file():
            return candidate
    for directory in path.parents:
        # dvc.lock has the interpolated paths of the last run; dvc.yaml also has those of stages that never ran.
        for output in (*_iter_stage_outputs(directory / "dvc.lock"), *_iter_stage_outputs(directory / "dvc.yaml")):
            pattern = "[^/]+".join(map(re.escape, re.split(r"\$\{[^}]*\}", output.as_posix())))
            if enclosing_output := next(
                (candidate for candidate in candidates if re.fullmatch(pattern, candidate.as_posix())), None
            ):
                return enclosing_output
    return None


def _iter_stage_outputs(pipeline_file: Path) -> Iterator[Path]:
    if not pipeline_file.is_file():
        return
    try:
        content = yaml.load(pipeline_file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}
        for entry in content.get("stages", {}).values():
            stage = entry.get("do", entry)
            for output in (*stage.get("outs", ()), *stage.get("metrics", ()), *stage.get("plots", ())):
                yield (pipeline_file.parent / stage.get("wdir", ".") / _get_output_path(output)).resolve()
    except (OSError, yaml.YAMLError, AttributeError, TypeError) as error:
        raise CastscanError(
            f"Cannot determine the DVC outputs, because {pipeline_file} cannot be read: {error}"
        ) from error


def _get_output_path(output: str | dict[str, Any]) -> str:
    """Accept a path, a `{path: options}` mapping or, in dvc.lock, a mapping with a `path` key."""
    return output if isinstance(output, str) else str(output.get("path") or next(iter(output)))
