"""Draw inspection records as overlays on their images."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image as PilImage
from PIL import ImageDraw, ImageFont

from castscan.errors import CastscanError
from castscan.files import write_atomically
from castscan.images import Image, PixelRange, read_image
from castscan.structures.record import Record
from castscan.transforms.warping import get_box_corners

logger = logging.getLogger(__name__)

VERDICT_COLORS = {"pass": "#17753a", "reject": "#b3261e"}
CONTOUR_COLOR = "#ff3b30"
MIN_IMAGE_SIZE = 512  # a smaller image is upscaled, so that the text fits
_MAX_STEM_BYTES = 150  # file systems limit a name to 255 bytes


class OverlayWriter:
    """Writes overlays to a directory, named by each image's stem and digest so that equal stems do not collide."""

    def __init__(
        self,
        output_directory: Path,
        input_paths: Sequence[Path],
        image_paths: Sequence[str],
        pixel_range: PixelRange | None = None,
    ) -> None:
        resolved_directory = output_directory.resolve()
        if any(resolved_directory.is_relative_to(input_path.resolve()) for input_path in input_paths) or any(
            resolved_directory == Path(image_path).parent.resolve() for image_path in image_paths
        ):
            raise CastscanError(
                f"{output_directory} is among the input images, where an overlay could be read as an input. "
                "Choose another directory."
            )
        output_directory.mkdir(parents=True, exist_ok=True)
        self._output_directory, self._pixel_range = output_directory, pixel_range

    def write_overlay(self, record: Record, content: bytes) -> None:
        """Draw `record` on `content`, the inspected file. A failure is only logged, as the verdict remains valid."""
        if record["verdict"] == "error" or not record["sha256"]:
            return
        stem = os.fsencode(Path(record["file"]).stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
        try:
            with write_atomically(self._output_directory / f"{stem}.{record['sha256'][:8]}.jpg") as temporary_path:
                overlay = draw_overlay(read_image(content, pixel_range=self._pixel_range), record)
                overlay.save(temporary_path, quality=92, subsampling=0)
        except Exception as error:  # a full disk, or an image too large for memory or for JPEG
            logger.warning("%r was not drawn: %r", record["file"], error)


def draw_overlay(image: Image, record: Record) -> PilImage.Image:
    """Draw the contours of `record` on `image`, and its verdict in a caption bar below."""
    scale = max(1, MIN_IMAGE_SIZE / max(image.width, image.height))
    width, height = round(image.width * scale), round(image.height * scale)
    font_size = max(13, max(width, height) // 60)
    canvas = PilImage.new("RGB", (width, height + 2 * font_size), VERDICT_COLORS[record["verdict"]])
    canvas.paste(PilImage.fromarray(image.pixels).resize((width, height)))
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(font_size)
    # The highest score is drawn last, on top.
    shapes = [
        (defect["class"], defect["score"], defect["box"], defect["outline"]) for defect in record["defects"][::-1]
    ]
    if region := record.get("suspicion"):
        shapes.append(("suspicion", region["score"], region["box"], get_box_corners(region["box"]).tolist()))
    for name, score, box, polygon in shapes:
        points = [(x * scale, y * scale) for x, y in polygon]
        draw.line([*points, points[0]], CONTOUR_COLOR, max(1, font_size // 10))
        label = f"{name} {score:.2f}"
        left, top, _, bottom = (coordinate * scale for coordinate in box)
        x = max(0, min(left, width - font.getlength(label) - 2))
        y = top - 1.4 * font_size if top > 1.4 * font_size else min(bottom, height - 1.4 * font_size)
        draw.text((x, y), label, "white", font, stroke_width=max(1, font_size // 10), stroke_fill="black")
    caption = f"{record['verdict'].upper()}  {record.get('reason') or format(record['score'], '.2f')}"
    draw.text((font_size / 2, height + font_size), caption.replace("×", "x"), "white", font, anchor="lm")
    return canvas
