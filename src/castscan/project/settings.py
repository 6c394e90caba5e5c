"""Apply presets and `KEY=VALUE` overrides to `params.yaml`, preserving its comments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import CommentedMap

from castscan.errors import CastscanError
from castscan.params.reading import parse_yaml, read_yaml

PRESETS_DIRECTORY = Path(__file__).with_name("presets")


def list_preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS_DIRECTORY.glob("*.yaml"))


def read_preset(name: str) -> dict[str, Any]:
    if name not in list_preset_names():
        raise CastscanError(f"There is no preset `{name}`. The presets are {', '.join(list_preset_names())}.")
    return read_yaml(PRESETS_DIRECTORY / f"{name}.yaml") or {}


def parse_override(text: str) -> dict[str, Any]:
    """Parse `a.b=1` into `{"a": {"b": 1}}`."""
    key, separator, value_text = text.partition("=")
    segments = key.strip().lstrip("+").split(".")  # accepts the `++key` syntax of `dvc exp run -S`
    if not separator or not all(segments):
        raise CastscanError(f"--set takes KEY=VALUE, such as pinpoint.steps=2000, but got `{text}`.")
    value = parse_yaml(value_text.strip(), f"--set {key}")
    for segment in reversed(segments):
        value = {segment: value}
    return value


def merge_params(params: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    """Update `params` in place: merge mappings recursively, and replace any other value."""
    for key, value in overrides.items():
        if isinstance(value, Mapping) and value and isinstance(params.get(key), dict):
            merge_params(params[key], value)
        elif key not in params and params and isinstance(params, CommentedMap):
            # ruamel attaches the section's trailing blank line to the last key.
            params.insert(len(params) - 1, key, value)
        else:
            params[key] = value
