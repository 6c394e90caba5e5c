"""Parse `params.yaml` with DVC's parser and YAML version, so that both read the same values."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.scalarfloat import ScalarFloat

from castscan.errors import CastscanError
from castscan.params.error_messages import Location, describe_errors, format_location, get_fields_by_key

MAX_BYTES = 200_000
MAX_VALUE_COUNT = 50_000


def read_yaml(path: Path) -> Any:
    """Return the parsed content, which retains comments and line numbers."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CastscanError(f"{path} exceeds the size limit of {MAX_BYTES:,} bytes for a parameters file.")
        return parse_yaml(path.read_text(encoding="utf-8-sig"), str(path))
    except FileNotFoundError:
        raise CastscanError(f"{path} does not exist. Go to the project directory, or run `castscan init`.") from None
    except UnicodeDecodeError:
        raise CastscanError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def parse_yaml(text: str, source_name: str) -> Any:
    try:
        return YAML().load(text)
    except RecursionError:
        raise CastscanError(f"{source_name} is nested too deeply.") from None
    except (YAMLError, ValueError) as error:
        position = getattr(error, "problem_mark", None)
        if position is None:
            raise CastscanError(f"{source_name} is not valid YAML: {error}") from None
        line = [*text.split("\n"), ""][position.line]
        hint = "Indent with spaces, not tabs." if "\t" in line else "Check the indentation, colons and quotes."
        message = str(getattr(error, "problem", "")).split(" with value")[0]
        if "duplicate key" in message:
            hint = "Remove one of the two."
        elif "\N{NO-BREAK SPACE}" in text:
            line_number = text[: text.index("\N{NO-BREAK SPACE}")].count("\n") + 1
            hint = f"Line {line_number} has a no-break space, which is common in pasted text: type a plain space there."
        raise CastscanError(f"{source_name}, line {position.line + 1}: {message}. {hint}\n    {line.strip()}") from None


def validate_params[Model: BaseModel](
    model: type[Model], content: Any, source_name: str, report_line_numbers: bool = True
) -> Model:
    """Validate `content` against `model`, or raise one CastscanError that lists every error."""
    if not isinstance(content, dict):
        raise CastscanError(f"{source_name} must hold `key: value` lines; it {'does not' if content else 'is empty'}.")
    if sum(1 for _ in islice(_iter_values(content), MAX_VALUE_COUNT)) == MAX_VALUE_COUNT:
        raise CastscanError(f"{source_name} holds over {MAX_VALUE_COUNT:,} values, or a recursive YAML alias.")
    try:
        # Only aliases are accepted, because DVC tracks and overrides a parameter by its literal key.
        validated = model.model_validate(_fill_empty_sections(_to_builtin_types(content), model), by_name=False)
        errors = list(_find_coercion_errors(content, validated, ()))
    except ValidationError as error:
        errors = describe_errors(error, model)
    if errors:
        numbered_errors = [
            (_find_line_number(content, location) if report_line_numbers else 0, message)
            for location, message in errors
        ]
        raise CastscanError(
            "\n".join(
                f"{source_name}{f', line {line_number}' if line_number else ''}: {text}"
                for line_number, text in sorted(numbered_errors)
            )
        )
    return validated


def _iter_values(content: Any) -> Iterator[Any]:
    stack = [content]
    while stack:
        yield (value := stack.pop())
        stack += value.values() if isinstance(value, dict) else value if isinstance(value, list) else []


def _to_builtin_types(content: Any) -> Any:
    """Replace ruamel's round-trip types, which carry comments and formatting."""
    if isinstance(content, dict):
        return {_to_builtin_types(key): _to_builtin_types(value) for key, value in content.items()}
    if isinstance(content, list):
        return [_to_builtin_types(item) for item in content]
    return next((builtin(content) for builtin in (bool, int, float, str) if isinstance(content, builtin)), content)


def _fill_empty_sections(content: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    """Replace null with an empty section or list: YAML parses a key with nothing under it as null."""
    for key, field in get_fields_by_key(model).items():
        if key in content and content[key] is None and isinstance(field.default, BaseModel | dict | list):
            content[key] = [] if isinstance(field.default, list) else {}
        elif isinstance(field.default, BaseModel) and isinstance(content.get(key), dict):
            _fill_empty_sections(content[key], type(field.default))
    return content


def _find_coercion_errors(raw: Any, validated: Any, location: Location) -> Iterator[tuple[Location, str]]:
    """Yield an error for each `raw` value that pydantic silently coerced to a probably unintended one."""
    if isinstance(validated, BaseModel):
        validated = {
            field.alias or name: getattr(validated, name) for name, field in type(validated).model_fields.items()
        }
    if isinstance(raw, dict) and isinstance(validated, dict):
        for key, value in validated.items():
            yield from _find_coercion_errors(raw.get(key), value, (*location, key))
    elif isinstance(raw, list) and isinstance(validated, list | tuple):
        for index, (raw_item, validated_item) in enumerate(zip(raw, validated, strict=False)):
            yield from _find_coercion_errors(raw_item, validated_item, (*location, index))
    elif isinstance(raw, bool) and type(validated) in (int, float):
        yield location, f"`{format_location(location)}` is {str(raw).lower()}: expected a number."
    elif isinstance(raw, ScalarFloat) and type(validated) is int and validated and _has_three_decimals(raw):
        yield (
            location,
            f"`{format_location(location)}` is {raw:.3f}: write {validated} or {validated * 1000}, without the point.",
        )


def _has_three_decimals(number: ScalarFloat) -> bool:
    formatting = vars(number)
    return bool(formatting["_exp"] is None and formatting["_width"] - formatting["_prec"] == len(".000"))


def _find_line_number(content: Any, location: Location) -> int:
    line_number = 0
    for segment in location:
        try:
            line_number = content.lc.data[segment][0] + 1
            content = content[segment]
        except AttributeError, KeyError, TypeError:
            break
    return line_number
