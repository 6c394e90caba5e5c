import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from support.datasets import PIT, encode_image, generate_surface

from castscan.images import ImageError, convert_array_to_image, read_image

GRAY = generate_surface(defects=[PIT])
COLOR = np.dstack([GRAY, GRAY // 2, 255 - GRAY])
IMAGE_FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP"]


def compute_mean_absolute_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(float) - expected).mean()


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
def test_format_decodes_to_rgb_and_grayscale(image_format):
    content = (
        encode_image(COLOR, image_format, quality=100, subsampling=0, lossless=True)
        if image_format != "TIFF"
        else encode_image(COLOR, image_format)
    )
    assert compute_mean_absolute_error(read_image(content).pixels, COLOR) < 1
    assert (
        compute_mean_absolute_error(read_image(content, gray=True).pixels, cv2.cvtColor(COLOR, cv2.COLOR_RGB2GRAY)) < 1
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_orientation_matches_pillow(image_format, orientation):
    content = encode_image(GRAY, image_format, orientation)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("L"))
    image = read_image(content, gray=True)
    assert np.array_equal(image.pixels, expected)
    assert (image.height, image.width, image.orientation) == (*expected.shape, orientation)
    assert image.pixels.shape == ((120, 80) if orientation >= 5 else (80, 120))


@pytest.mark.parametrize(
    ("scale", "expected_shape"), [(1, (80, 120)), (0.6, (80, 120)), (0.5, (40, 60)), (0.2, (20, 30))]
)
def test_jpeg_is_not_downscaled_below_requested_scale(scale, expected_shape):
    image = read_image(encode_image(COLOR, "JPEG"), scale=scale, gray=True)
    assert (image.pixels.shape, image.width, image.height) == (expected_shape, 120, 80)


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
@pytest.mark.parametrize("size_fraction", [0, 0.02, 0.5, 0.95])
def test_truncated_file_error_names_file(tmp_path, image_format, size_fraction):
    content = encode_image(COLOR, image_format)
    (tmp_path / "truncated.img").write_bytes(content[: int(len(content) * size_fraction)])
    with pytest.raises(ImageError, match=r"truncated\.img"):
        read_image(tmp_path / "truncated.img")


@pytest.mark.parametrize("trailer", [bytes(5000), b"\xff\xd9"], ids=["zeros", "end marker"])
@pytest.mark.parametrize("options", [{}, {"gray": True, "min_side": 1}])
def test_truncated_jpeg_with_padding_or_end_marker_is_rejected(trailer, options):
    content = encode_image(COLOR, "JPEG")
    with pytest.raises(ImageError, match="cut off"):
        read_image(content[: len(content) // 2] + trailer, **options)


@pytest.mark.parametrize("is_progressive", [False, True])
def test_complete_jpeg_with_gray_border_and_trailer_is_accepted(is_progressive):
    padded = np.pad(GRAY, 24, constant_values=128)
    assert (
        compute_mean_absolute_error(
            read_image(encode_image(padded, "JPEG", progressive=is_progressive) + b"maker's notes").pixels, padded
        )
        < 3
    )


def test_pixel_count_over_limit_is_rejected_from_header():
    content = bytearray(encode_image(GRAY))
    content[16:24] = struct.pack(">II", 50_000, 50_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(ImageError, match="200 megapixels"):
        read_image(bytes(content))


@pytest.mark.parametrize("image_format", ["TIFF", "PNG", "WEBP"])
def test_multi_image_file_is_rejected(image_format):
    with pytest.raises(ImageError, match="save each"):
        read_image(encode_image(GRAY, image_format, save_all=True, append_images=[Image.fromarray(255 - GRAY)]))


@pytest.mark.parametrize("image_format", IMAGE_FORMATS)
@pytest.mark.filterwarnings("ignore")
def test_corrupt_bytes_decode_or_raise_image_error(image_format):
    content, rng, error_count = encode_image(COLOR[:24, :24], image_format), np.random.default_rng(0), 0
    for _ in range(100):
        corrupt_bytes = np.frombuffer(content, np.uint8).copy()
        corrupt_bytes[rng.integers(0, 140, 2)] = rng.integers(0, 256, 2)
        try:
            assert read_image(corrupt_bytes.tobytes()).pixels.dtype == np.uint8
        except ImageError:
            error_count += 1
    assert error_count


@pytest.mark.parametrize("array", [GRAY[..., None], GRAY / 255, GRAY.astype(float), GRAY.astype(int)])
def test_numeric_dtypes_convert_to_same_pixels(array):
    assert np.array_equal(convert_array_to_image(array).pixels, GRAY)


@pytest.mark.parametrize("array", [np.zeros(5), np.zeros((0, 4)), np.zeros((3, 8, 8)), np.full((4, 4), np.nan)])
def test_invalid_array_is_rejected(array):
    with pytest.raises(ImageError):
        convert_array_to_image(array)
