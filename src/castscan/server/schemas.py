"""Request options and response models. The names of the response classes are published in the OpenAPI schema."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from castscan.structures.record import Record


class InspectOptions(BaseModel):
    min_score: float | None = Field(
        None, ge=0, le=1, description="Report defects with at least this score. Never changes the verdict."
    )
    name: str | None = Field(None, max_length=1000, description="The record's `file`.")
    part_id: str | None = Field(None, max_length=1000, description="Stored with the verdict.")


class Health(BaseModel):
    """The server's status and model."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    status: Literal["ok", "failing"]
    """`failing` while the database is locked or missing, and from a failed write until the next that succeeds."""
    error: str | None
    model: str
    """Changes with the weights, the runtime or the threshold."""
    trained_weights: str | None
    """Identical for every export of one training run."""
    detector: str
    runtime: str
    device: str
    hardware: str
    classes: list[str]
    synthetic: bool
    """Trained on synthetic images."""
    threshold: float
    """A part is rejected at or above this score."""
    escape_bound: float | None
    """With 95% confidence, at most this fraction of defective parts passes."""
    statement: str
    """What the threshold supports, in a sentence."""
    max_upload_bytes: int
    in_flight: int
    logging: bool
    """Whether verdicts are stored in a database."""


QUERY_PARAMETERS = {
    "parameters": [
        {"name": name, "in": "query", "required": False, "description": field["description"], "schema": field}
        for name, field in InspectOptions.model_json_schema()["properties"].items()
    ]
}
_BINARY_SCHEMA = {"type": "string", "format": "binary"}
IMAGE_REQUEST_BODY = {
    "requestBody": {
        "required": True,
        "content": {
            "application/octet-stream": {"schema": _BINARY_SCHEMA},
            "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _BINARY_SCHEMA}}},
        },
    }
}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status_code: {"model": Record, "description": description}
    for status_code, description in {
        400: "A parameter or the form is invalid.",
        401: "The token is missing or invalid.",
        403: "No token is configured, and the Host is not loopback or the request is cross-origin.",
        408: "The upload stalled.",
        409: "The image has the same pixels as another part's.",
        413: "The upload exceeds the size limit.",
        422: "The image cannot be decoded.",
        500: "The model failed, or the verdict could not be stored.",
        503: "The queue is full. Send the image again.",
    }.items()
}
