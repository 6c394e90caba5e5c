"""A file is never inspected from only a subset of its content."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from support.datasets import PIT, encode_image, generate_surface

from castscan.images import ImageError, convert_array_to_image, read_image

NORMAL, DEFECTIVE = generate_surface(width=320, height=256), generate_surface(width=320, height=256, defects=[PIT])
IMAGE_FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP"]


def downscale_image(pixels, factor=4, method=Image.Resampling.BICUBIC):
    return np.asarray(Image.fromarray(pixels).resize([side // factor for side in pixels.shape[::-1]], method))


def encode_pages(first_page, *other_pages, image_format="TIFF"):
    return encode_image(
        first_page, image_format, save_all=True, append_images=[Image.fromarray(page) for page in other_pages]
    )


def encode_tiff(*pages):
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        for pixels, options in pages:
            writer.write(pixels, **options)
    return buffer.getvalue()


def encode_png_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


GAIN_MAP = encode_image(255 - NORMAL, "JPEG", xmp=b'<rdf:Description hdrgm:Version="1.0" hdrgm:GainMapMax="2"/>')
MULTI_IMAGE_FILES = {
    "page after a thumbnail": encode_pages(NORMAL, downscale_image(NORMAL), DEFECTIVE),
    "smaller page of another part": encode_pages(NORMAL, downscale_image(DEFECTIVE, 2)),
    "thumbnail first": encode_pages(downscale_image(DEFECTIVE), DEFECTIVE),
    "child IFD": encode_tiff((NORMAL, {"subifds": 1}), (DEFECTIVE, {})),
    "ImageJ stack": encode_tiff((NORMAL, {"description": "ImageJ=1.54\nimages=2\n", "metadata": None})),
    "multi-picture JPEG": encode_pages(NORMAL, DEFECTIVE, image_format="MPO"),
    "JPEG after a gain map": encode_image(NORMAL, "JPEG") + GAIN_MAP + encode_image(DEFECTIVE, "JPEG"),
    "JPEG after padding": encode_image(NORMAL, "JPEG") + bytes(100) + encode_image(DEFECTIVE, "JPEG"),
    "truncated second JPEG": encode_image(NORMAL, "JPEG") + encode_image(DEFECTIVE, "JPEG")[:60],
    **{f"two {name} files": encode_image(NORMAL, name) + encode_image(DEFECTIVE, name) for name in IMAGE_FORMATS},
}
SINGLE_IMAGE_FILES = {
    **{
        f"{method.name} thumbnail": encode_pages(DEFECTIVE, downscale_image(DEFECTIVE, 4, method))
        for method in Image.Resampling
    },
    "declared preview": encode_tiff((DEFECTIVE, {}), (np.zeros((16, 16), np.uint8), {"subfiletype": 1})),
    "pyramid": encode_tiff((DEFECTIVE, {"subifds": 1}), (downscale_image(DEFECTIVE), {"subfiletype": 1})),
    "tiles": encode_tiff((DEFECTIVE, {"tile": (64, 48), "compression": "zlib"})),
    "JPEG-compressed TIFF": encode_image(DEFECTIVE, "TIFF", compression="jpeg", quality=95),
    "JPEG with a preview": encode_pages(DEFECTIVE, downscale_image(DEFECTIVE), image_format="MPO"),
    "JPEG with a gain map": encode_image(DEFECTIVE, "JPEG") + GAIN_MAP,
    "JPEG with a video": encode_image(DEFECTIVE, "JPEG") + np.random.default_rng(0).bytes(10**5) + b"\xff\xd8\xff\x01",
    "zeroed scan parameters": encode_image(DEFECTIVE, "JPEG").replace(
        b"\x01\x01\x00\x00\x3f\x00", b"\x01\x01\x00\0\0\0", 1
    ),
    "CMYK JPEG": (Image.fromarray(DEFECTIVE).convert("CMYK").save(buffer := io.BytesIO(), "JPEG"), buffer.getvalue())[
        1
    ],
}


@pytest.mark.parametrize("case", MULTI_IMAGE_FILES)
@pytest.mark.parametrize("scale", [1, 0.25])
def test_file_with_additional_image_is_rejected(case, scale):
    with pytest.raises(ImageError, match=r"save each|cut off"):
        read_image(MULTI_IMAGE_FILES[case], scale=scale, gray=True)


@pytest.mark.parametrize("case", SINGLE_IMAGE_FILES)
def test_single_image_file_decodes_main_image(case):
    assert np.abs(read_image(SINGLE_IMAGE_FILES[case], gray=True).pixels - DEFECTIVE.astype(float)).mean() < 3
    assert read_image(SINGLE_IMAGE_FILES[case], scale=0.25).width == 320


@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        ("JPEG", {"restart_marker_rows": 1}),
        ("JPEG", {"restart_marker_blocks": 4}),
        ("JPEG", {}),
        ("JPEG", {"progressive": True}),
        *((name, {}) for name in IMAGE_FORMATS[1:]),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_file_with_dropped_packet_is_rejected(image_format, options):
    content = (
        encode_image(DEFECTIVE, image_format, quality=95, **options)
        if image_format == "JPEG"
        else encode_image(DEFECTIVE, image_format)
    )
    for offset in range(700, len(content) - 1500, len(content) // 40):
        with pytest.raises(ImageError):
            read_image(content[:offset] + content[offset + 1460 :], scale=0.5, gray=True)


def test_png_with_missing_rows_or_wrong_checksum_is_rejected():
    header = encode_image(NORMAL)[:33]
    rows = np.pad(NORMAL, ((0, 0), (1, 0)))
    complete_png, truncated_png = (
        header
        + encode_png_chunk(b"IDAT", zlib.compress(rows[:row_count].tobytes(), 0))
        + encode_png_chunk(b"IEND", b"")
        for row_count in (256, 100)
    )
    assert np.array_equal(read_image(complete_png).pixels, NORMAL)
    for content in (truncated_png, complete_png[:5000] + bytes(300) + complete_png[5300:]):
        with pytest.raises(ImageError, match="damaged"):
            read_image(content)


def test_tiff_with_corrupt_jpeg_strip_is_rejected():
    content = encode_image(DEFECTIVE, "TIFF", compression="jpeg", quality=95)
    with pytest.raises(ImageError, match="damaged"):
        read_image(content[:3000] + b"\xff\xd9" + content[3002:])


@pytest.mark.parametrize("scale", [1, 0.5, 0.25, 0.125])
def test_jpeg_pixels_match_opencv(scale):
    content = encode_image(np.dstack([DEFECTIVE, NORMAL, 255 - NORMAL])[:251, :317], "JPEG")
    flags = {1: 0, 0.5: 16, 0.25: 32, 0.125: 64}[scale]
    assert np.array_equal(
        read_image(content, scale=scale, gray=True).pixels, cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    )


def test_side_over_limit_is_rejected_from_header():
    header = encode_image(NORMAL)[:8] + encode_png_chunk(b"IHDR", struct.pack(">II5B", 20_000_000, 1, 8, 0, 0, 0, 0))
    with pytest.raises(ImageError, match="100,000 pixels per side"):
        read_image(header + encode_png_chunk(b"IDAT", b""))
    with pytest.raises(ImageError, match="100,000 pixels per side"):
        convert_array_to_image(np.zeros((100_001, 1), np.uint8))
