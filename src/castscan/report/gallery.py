"""Render an error case as three thumbnails: the whole image, a crop with its labels, and one with the detections."""

from typing import NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL import ImageDraw, ImageOps

from castscan.report.data import EvaluatedModel
from castscan.report.embedding import encode_jpeg_uri
from castscan.report.error_analysis import ErrorCase

THUMBNAIL_SIZE = 240
LABEL_COLOR, DETECTION_COLOR = "#00c2ff", "#ff8a00"
MIN_CROP_SIZE = 80  # in pixels of the original image


class Thumbnails(NamedTuple):
    overview: str
    ground_truth: str
    prediction: str


def render_case(case: ErrorCase, model: EvaluatedModel) -> Thumbnails:
    sample = case.sample
    center, side = (case.box[:2] + case.box[2:]) / 2, max(2.2 * (case.box[2:] - case.box[:2]).max(), MIN_CROP_SIZE)
    image_size = np.array([sample.width, sample.height])
    crop_size = np.minimum(side, image_size)
    origin = (center - crop_size / 2).clip(0, image_size - crop_size)
    crop_box = np.concatenate([origin, origin + crop_size])
    scale = THUMBNAIL_SIZE / crop_size.max()

    image = PIL.Image.fromarray(model.dataset.read_image(sample, scale=min(scale, 1)).pixels).convert("RGB")
    decoded_box = (crop_box * image.width / sample.width).clip(0, image.size * 2)
    crop = image.resize(tuple((crop_size * scale).round().astype(int).clip(1)), box=tuple(decoded_box))
    overview = ImageOps.contain(image, (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    # A false alarm can be the aggregate of several detections that are each below the threshold.
    min_score = model.threshold if case.is_missed else min(model.threshold, case.score)
    boxes = case.detections.boxes[case.detections.scores >= min_score][:20]
    return Thumbnails(
        overview=_render_boxes(overview, crop_box[None] * overview.width / sample.width, "white"),
        ground_truth=_render_boxes(crop, (sample.defects.boxes - np.tile(origin, 2)) * scale, LABEL_COLOR),
        prediction=_render_boxes(crop, (boxes - np.tile(origin, 2)) * scale, DETECTION_COLOR),
    )


def _render_boxes(image: PIL.Image.Image, boxes: NDArray[np.floating], color: str) -> str:
    canvas = image.copy()
    draw = ImageDraw.Draw(canvas)
    # The margin keeps the defect visible, and the black border gives contrast on bright metal and in grayscale print.
    for margin, width, line_color in ((5, 5, "black"), (4, 3, color)):
        for x1, y1, x2, y2 in boxes.tolist():
            draw.rectangle((x1 - margin, y1 - margin, x2 + margin, y2 + margin), outline=line_color, width=width)
    return encode_jpeg_uri(ImageOps.pad(canvas, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), color="#eef0f3"))
