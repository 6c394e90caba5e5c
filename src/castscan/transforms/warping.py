"""Apply an augmentation to an image and its defects, warping directly into the output crop."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from castscan.images import Pixels
from castscan.structures.defects import Defects, Mask
from castscan.structures.masks import decode_mask, encode_mask
from castscan.transforms.augmentation import Augmentation
from castscan.transforms.preprocessing import PADDING_VALUE, resize_pixels

# A 2×3 matrix in box coordinates, where the first pixel spans 0 to 1.
type Affine = NDArray[np.float64]
type Points = NDArray[np.float64]

_MIN_CROP_RATIO = 0.6  # of the image's longer side


def build_linear_transform(augmentation: Augmentation, *, allow_free_rotation: bool) -> NDArray[np.float64]:
    """Return the flip, scale, aspect ratio and rotation of `augmentation` as a 2×2 matrix."""
    angle = math.radians(90 * augmentation.rot90_count + (augmentation.rotation_degrees if allow_free_rotation else 0))
    cos, sin = round(math.cos(angle), 12), round(math.sin(angle), 12)
    scale_x = augmentation.scale * math.sqrt(augmentation.aspect_ratio) * (-1 if augmentation.horizontal_flip else 1)
    scale_y = augmentation.scale / math.sqrt(augmentation.aspect_ratio)
    return np.array([[cos * scale_x, -sin * scale_y], [sin * scale_x, cos * scale_y]])


def get_box_corners(box: Sequence[float] | NDArray[np.floating]) -> Points:
    x1, y1, x2, y2 = box
    return np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]], np.float64)


def transform_points(points: Points, affine: Affine) -> Points:
    return points @ affine[:, :2].T + affine[:, 2]


def compute_bounding_box(points: Points) -> NDArray[np.float64]:
    return np.concatenate([points.min(axis=0), points.max(axis=0)])


def warp_pixels(
    pixels: Pixels, affine: Affine, output_size: tuple[int, int], border_value: int = PADDING_VALUE
) -> Pixels:
    """Warp `pixels` to `output_size` (width, height), reading only the region that maps into the output."""
    inverse = np.asarray(cv2.invertAffineTransform(affine), np.float64)
    x1, y1, x2, y2 = compute_bounding_box(transform_points(get_box_corners((0, 0, *output_size)), inverse))
    left, top = max(0, int(x1) - 2), max(0, int(y1) - 2)
    source_region = pixels[top : max(top, int(y2) + 3), left : max(left, int(x2) + 3)]
    output_shape = (output_size[1], output_size[0], *pixels.shape[2:])
    if not source_region.size:
        return np.full(output_shape, border_value, np.uint8)
    # OpenCV's integer coordinates are pixel centers.
    inverse[:, 2] += inverse[:, :2].sum(axis=1) / 2 - (left + 0.5, top + 0.5)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped_pixels = cv2.warpAffine(source_region, inverse, output_size, flags=flags, borderValue=(border_value,) * 3)
    return np.asarray(warped_pixels, np.uint8).reshape(output_shape)


def apply_photometric_augmentation(pixels: Pixels, augmentation: Augmentation) -> Pixels:
    """Apply the blur, sensor noise and color jitter of `augmentation`, in that order."""
    if augmentation.blur_sigma:
        pixels = np.asarray(cv2.GaussianBlur(pixels, (0, 0), augmentation.blur_sigma), np.uint8).reshape(pixels.shape)
    if augmentation.noise_sigma:
        unit_noise = np.random.default_rng(round(augmentation.noise_sigma * 1e6)).standard_normal(
            pixels.shape, np.float32
        )
        pixels = (pixels + unit_noise * augmentation.noise_sigma).round().clip(0, 255).astype(np.uint8)
    return _apply_color_jitter(pixels, augmentation)


def _apply_color_jitter(pixels: Pixels, augmentation: Augmentation) -> Pixels:
    shape = pixels.shape
    if shape[-1] == 3 and pixels.ndim == 3 and (augmentation.hue_shift or augmentation.saturation != 1):
        identity_lut = np.arange(256)
        channel_luts = [
            (identity_lut + round(augmentation.hue_shift / 2)) % 180,
            (identity_lut * augmentation.saturation).clip(0, 255),
            identity_lut,
        ]
        hsv_lut = np.stack(channel_luts, axis=1).astype(np.uint8)[None]
        pixels = np.asarray(cv2.cvtColor(cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), hsv_lut), cv2.COLOR_HSV2RGB))
    tone_curve = 128 * (np.arange(256) / 128) ** augmentation.gamma * augmentation.value
    tone_curve = (tone_curve - 128) * augmentation.contrast + 128 + augmentation.brightness
    return np.asarray(cv2.LUT(pixels, tone_curve.round().clip(0, 255).astype(np.uint8)), np.uint8).reshape(shape)


def build_whole_image_affine(
    augmentation: Augmentation, boxes: NDArray[np.float32], width: int, height: int, output_size: int
) -> Affine:
    """Map a square crop that contains all `boxes` to `output_size`, with a flip and a multiple of 90° of rotation."""
    image_size = np.array([width, height], np.float64)
    if len(boxes):
        min_corner, max_corner = np.floor(boxes[:, :2].min(axis=0)), np.ceil(boxes[:, 2:].max(axis=0))
    else:
        min_corner = max_corner = image_size * (augmentation.crop_x, augmentation.crop_y)
    min_crop_size = max((max_corner - min_corner).max(), _MIN_CROP_RATIO * image_size.max())
    crop_size = min_crop_size + augmentation.crop_fraction * (image_size.max() - min_crop_size)
    min_origin = np.maximum(max_corner - crop_size, np.minimum(0, image_size - crop_size))
    max_origin = np.minimum(min_corner, np.maximum(0, image_size - crop_size))
    center = min_origin + (augmentation.crop_x, augmentation.crop_y) * (max_origin - min_origin) + crop_size / 2
    matrix = build_linear_transform(
        augmentation._replace(scale=output_size / crop_size, aspect_ratio=1), allow_free_rotation=False
    )
    return np.column_stack([matrix, output_size / 2 - matrix @ center])


def augment_whole_image(
    pixels: Pixels, defects: Defects, augmentation: Augmentation, output_size: int | None = None
) -> tuple[Pixels, Defects]:
    """Return a square augmented image with its boxes and masks. `output_size` defaults to the image's longer side."""
    height, width = pixels.shape[:2]
    output_size = output_size or max(width, height)
    affine = build_whole_image_affine(augmentation, defects.boxes, width, height, output_size)
    boxes = [compute_bounding_box(transform_points(get_box_corners(box), affine)) for box in defects.boxes]
    masks = [mask and _transform_mask(mask, affine, (width, height), output_size) for mask in defects.masks]
    # Downscale with area interpolation first, so that fine texture does not alias.
    scale = min(1.0, output_size / max(width, height))
    downscaled = resize_pixels(pixels, max(1, round(width * scale)), max(1, round(height * scale)))
    warped = warp_pixels(
        downscaled, affine * (width / downscaled.shape[1], height / downscaled.shape[0], 1), (output_size, output_size)
    )
    return apply_photometric_augmentation(warped, augmentation), Defects.from_arrays(
        boxes, defects.labels, defects.scores, masks
    )


def _transform_mask(mask: Mask, affine: Affine, image_size: tuple[int, int], output_size: int) -> Mask:
    if isinstance(mask, list):
        return [transform_points(np.reshape(polygon, (-1, 2)), affine).round(2).ravel().tolist() for polygon in mask]
    bitmap = decode_mask(mask, (0, 0, *image_size)).astype(np.uint8) * np.uint8(255)
    return encode_mask(warp_pixels(bitmap, affine, (output_size, output_size), border_value=0) > 127)
