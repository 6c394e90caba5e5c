"""Regenerate docs/parameters.md from the params schema: `./run python -m scripts.parameters_page`."""

import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from castscan.params import Params
from castscan.params.error_messages import describe_allowed_values, get_fields_by_key, iter_sections
from castscan.params.recipe import Recipe
from castscan.params.section import DETECTORS

PAGE_PATH = Path(__file__).parents[1] / "docs/parameters.md"
INTRODUCTION = """\
# Parameters

This page lists every key of `params.yaml`. A key that the file omits takes the default below, and a
[preset](training.md#presets) writes other values into the file. Keep each section's heading, even with nothing under
it, because DVC looks for it.

Each stage validates the whole file before it starts, and reports every error with its line:

```
error: params.yaml, line 37: unknown key `pinpoint.step`. Did you mean `pinpoint.steps`?
params.yaml, line 23: `split.val` is '20%': expected a number (above 0, below 1). Write 20% as 0.2.
```

| To set a key | Command |
|---|---|
| in a new project | `castscan init DIR --set pinpoint.steps=2000` |
| for one experiment | `dvc exp run -S pinpoint.steps=2000` |
| for one experiment, if `params.yaml` lacks the key | `dvc exp run -S ++pinpoint.decay=0.05` |

`./run python -m scripts.parameters_page` writes this page from `src/castscan/params/`.
"""


def render_table(title: str, fields: dict[str, FieldInfo]) -> Iterator[str]:
    yield f"\n## {title}\n\n| Key | Default | Allowed | Meaning |\n|---|---|---|---|"
    for key, field in fields.items():
        description = " ".join((field.description or "As for every detector.").split())
        yield f"| `{key}` | {format_default(field)} | {describe_allowed_values(field)} | {description} |"


def format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "none: it is required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, str):  # JSON would double a regular expression's backslashes
        return f"`{value}`"
    if isinstance(value, list):
        value = [item.model_dump(exclude_defaults=True) if isinstance(item, BaseModel) else item for item in value]
    return "`" + json.dumps(to_jsonable_python(value), ensure_ascii=False).replace('"', "") + "`"


def render_section(title: str, fields: dict[str, FieldInfo]) -> Iterator[str]:
    yield from render_table(title, fields)
    for key, field in fields.items():
        for subsection in iter_sections(field.annotation):
            yield from render_section(f"{title}: `{key}`", get_fields_by_key(subsection))


def render_page() -> str:
    root_fields = get_fields_by_key(Params)
    field_types = {name: type(field.default) for name, field in root_fields.items()}
    scalar_fields = {
        name: root_fields[name] for name, field_type in field_types.items() if not issubclass(field_type, BaseModel)
    }
    lines = list(render_table("Top level", scalar_fields))
    recipe_fields = get_fields_by_key(Recipe)
    for name, field_type in field_types.items():
        if name == next(key for key in field_types if key in DETECTORS):
            lines += render_section("Every detector", recipe_fields)
        if name in DETECTORS:  # the detector's own keys, and the inherited ones whose default it overrides
            detector_fields = {
                key: field
                for key, field in get_fields_by_key(field_type).items()
                if key not in recipe_fields or field.default != recipe_fields[key].default
            }
            lines += render_table(f"`{name}`", detector_fields)
        elif name not in scalar_fields:
            lines += render_section(f"`{name}`", get_fields_by_key(field_type))
    return INTRODUCTION + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
