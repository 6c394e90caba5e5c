"""Encode images as data URIs, so that the report is a single file."""

import base64
import io
from pathlib import Path

import PIL.Image


def encode_data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def encode_jpeg_uri(image: PIL.Image.Image) -> str:
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=85, subsampling=0)
    return encode_data_uri(buffer.getvalue(), "image/jpeg")


def encode_image_file(path: Path, max_size: int = 1400) -> str | None:
    if not path.is_file():
        return None
    with PIL.Image.open(path) as image:
        image.thumbnail((max_size, max_size))
        return encode_jpeg_uri(image)
