"""Error messages for invalid parameters, with the closest valid key or the allowed range."""

import difflib
import re
from collections.abc import Iterator, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

CONSTRAINT_TEMPLATES = {
    "gt": "above {}",
    "ge": "at least {}",
    "lt": "below {}",
    "le": "at most {}",
    "multiple_of": "a multiple of {}",
    "min_length": "length {} or more",
    "max_length": "length {} or less",
}
TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", str: "a string", NoneType: "null"}

type Location = tuple[str | int, ...]


def describe_errors(error: ValidationError, model: type[BaseModel]) -> list[tuple[Location, str]]:
    """Return one message per invalid location."""
    messages: dict[Location, str] = {}
    for detail in error.errors():
        location, section, field = _resolve_location(model, detail["loc"])
        key = format_location(location)
        if detail["type"] in ("extra_forbidden", "invalid_key"):
            messages[location] = f"unknown key `{key}`. {_suggest_key(location, section, model)}"
        elif detail["type"] == "value_error":
            messages[location] = ": ".join(filter(None, [key and f"`{key}`", str(detail["ctx"]["error"])]))
        elif detail["type"] == "missing":
            messages[location] = f"`{key}` is missing: expected {describe_allowed_values(field)}."
        else:
            actual = _format_value(detail["input"])
            verb = "holds" if any(isinstance(segment, int) for segment in detail["loc"][len(location) :]) else "is"
            messages.setdefault(
                location,
                f"`{key}` {verb} {actual}: expected {describe_allowed_values(field)}.{_suggest_fix(detail, field)}",
            )
    return list(messages.items())


def format_location(location: Sequence[str | int]) -> str:
    return ".".join(map(str, location))


def get_fields_by_key(model: type[BaseModel]) -> dict[str, FieldInfo]:
    """Return the fields by their keys in params.yaml, which are their aliases if they have any."""
    return {field.alias or name: field for name, field in model.model_fields.items()}


def describe_allowed_values(field: FieldInfo) -> str:
    constraints = [
        template.format(f"{getattr(constraint, attribute):.10g}")
        for constraint in field.metadata
        for attribute, template in CONSTRAINT_TEMPLATES.items()
        if getattr(constraint, attribute, None) is not None
    ]
    first, *others = (_describe_type(member) for member in _get_union_members(field.annotation))
    if constraints:
        container, separator, items = first.partition(", each")
        first = f"{container} ({', '.join(constraints)}){separator}{items}"
    return (", or " if "," in first and not first.endswith(")") else " or ").join([first, *others])


def iter_sections(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yield the section types in `annotation`: the type itself, or the item type of a list or a mapping."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from iter_sections(argument)


def _get_union_members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _describe_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments)) if len(arguments) > 1 else str(arguments[0])
    if origin is Annotated or origin in (Union, UnionType):
        return describe_allowed_values(FieldInfo.from_annotation(annotation))
    if origin is tuple and ... not in arguments:
        return f"a list of {len(arguments)}, each {_describe_type(arguments[0])}"
    if origin in (list, tuple):
        return f"a list, each item {_describe_type(arguments[0])}"
    if origin is dict:
        return f"`name: value` pairs, each value {_describe_type(arguments[1])}"
    return TYPE_DESCRIPTIONS.get(annotation) or ("`key: value` pairs" if any(iter_sections(annotation)) else "a string")


def _resolve_location(model: type[BaseModel], error_location: Location) -> tuple[Location, type[BaseModel], FieldInfo]:
    """Truncate pydantic's `error_location` after its last params.yaml key, and return it with its section and field."""
    parent_section, field = model, FieldInfo.from_annotation(model)
    for depth, segment in enumerate(error_location):
        field_type = _get_union_members(field.annotation)[0]
        if get_origin(field_type) in (list, dict) and (item_section := next(iter_sections(field_type), None)):
            field = FieldInfo.from_annotation(item_section)
        elif section := next(iter_sections(field_type), None):
            parent_section = section
            if segment not in get_fields_by_key(section):
                return error_location[: depth + 1], parent_section, field
            field = get_fields_by_key(section)[str(segment)]
        else:
            return error_location[:depth], parent_section, field
    return error_location, parent_section, field


def _iter_dotted_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for key, field in get_fields_by_key(model).items():
        yield prefix + key
        if get_origin(field.annotation) is None:
            for section in iter_sections(field.annotation):
                yield from _iter_dotted_keys(section, f"{prefix}{key}.")


def _suggest_key(location: Location, section: type[BaseModel], root_model: type[BaseModel]) -> str:
    unknown_key = str(location[-1])
    dotted_keys = list(_iter_dotted_keys(root_model))
    if unknown_key in dotted_keys and "." in unknown_key:
        return "Write it as a section, with the key indented on the next line."
    exact_matches = [key for key in dotted_keys if key.rpartition(".")[2] == unknown_key]
    close_matches = difflib.get_close_matches(
        unknown_key.lower(), get_fields_by_key(section), 1, 0.8 if exact_matches else 0.5
    )
    if close_matches:
        return f"Did you mean `{format_location([*location[:-1], close_matches[0]])}`?"
    if exact_matches:
        return f"Check its section and indentation: there is {', '.join(f'`{key}`' for key in exact_matches)}."
    return f"The valid keys are {', '.join(get_fields_by_key(section))}."


def _format_value(value: Any) -> str:
    text = "empty" if value is None else str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _suggest_fix(detail: ErrorDetails, field: FieldInfo) -> str:
    value, error_type = detail["input"], detail["type"]
    if error_type == "string_type" and isinstance(value, int | float):
        return " Put it in quotes."
    if not isinstance(value, str):
        return ""
    if value.lower() in ("none", "nil", "auto", "") and NoneType in _get_union_members(field.annotation):
        return " Write null to leave it unset."
    if error_type in ("float_parsing", "int_parsing") and (percent := re.fullmatch(r"(\d+(?:\.\d+)?)\s*%", value)):
        return f" Write {value} as {float(percent[1]) / 100:g}."
    if error_type in ("float_parsing", "int_parsing") and re.search(r"\d", value):
        return " Write only digits, with a point for decimals, and no commas or units."
    if error_type == "model_type" and re.search(r"\w[:=]\S| = ", value):
        return " Each key needs a colon and then a space."
    if error_type == "list_type":
        return f" Write it as [{value}]."
    choices = re.findall(r"'(\w+)'", str(detail.get("ctx", {}).get("expected", "")))
    close_matches = difflib.get_close_matches(value.lower(), choices, 1)
    return f" Did you mean {close_matches[0]}?" if close_matches else ""
