"""Field types that the model card's sections share."""

from typing import Annotated, Any

from pydantic import Field

type Fraction = Annotated[float, Field(ge=0, le=1)]


def declare_format_2_field(**constraints: Any) -> Any:
    """Declare an optional field that is not serialized while None: a format 1 model's id hashes its serialization."""
    return Field(None, exclude_if=lambda value: value is None, **constraints)
