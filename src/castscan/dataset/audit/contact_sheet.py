"""A thumbnail grid of the near-duplicate groups, for visual verification."""

from pathlib import Path

from PIL import Image as PilImage
from PIL import ImageDraw, ImageFont

from castscan.dataset.loading.image_scan import map_in_threads
from castscan.files import write_atomically
from castscan.images import PixelRange, read_image

_THUMBNAIL_SIZE, _CAPTION_HEIGHT, _GAP = 150, 16, 6
_MAX_COLUMN_COUNT, _MAX_ROW_COUNT = 10, 30


def draw_contact_sheet(
    root: Path, groups: list[list[str]], output_path: Path, pixel_range: PixelRange | None = None
) -> None:
    """Draw as many of `groups` (largest first) as fit, in row-major order, with alternating background colors."""
    cells: list[tuple[str, int, int, int]] = []
    row = column = 0
    for group_index, files in enumerate(groups):
        visible_files = files[:_MAX_COLUMN_COUNT]
        if column + len(visible_files) > _MAX_COLUMN_COUNT:
            row, column = row + 1, 0
        if row == _MAX_ROW_COUNT:
            break
        cells += [(file, group_index, row, column + offset) for offset, file in enumerate(visible_files)]
        column += len(visible_files)
    cell_width, cell_height = _THUMBNAIL_SIZE + _GAP, _THUMBNAIL_SIZE + _CAPTION_HEIGHT + _GAP
    canvas = PilImage.new(
        "RGB", (cell_width * (max(cell[3] for cell in cells) + 1), cell_height * (cells[-1][2] + 1)), "white"
    )
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(11)

    def read_thumbnail(file: str) -> PilImage.Image:
        thumbnail = PilImage.fromarray(
            read_image(root / file, min_side=_THUMBNAIL_SIZE, pixel_range=pixel_range).pixels
        )
        thumbnail.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        return thumbnail

    for (file, group_index, row, column), thumbnail in zip(
        cells, map_in_threads(read_thumbnail, [cell[0] for cell in cells]), strict=True
    ):
        x, y = column * cell_width, row * cell_height
        draw.rectangle((x, y, x + cell_width, y + cell_height - 3), ("#cfe2f7", "#fbe3bd", "#d5eed0")[group_index % 3])
        canvas.paste(
            thumbnail,
            (x + (cell_width - thumbnail.width) // 2, y + _GAP // 2 + (_THUMBNAIL_SIZE - thumbnail.height) // 2),
        )
        draw.text(
            (x + 3, y + _THUMBNAIL_SIZE + 4),
            f"{group_index + 1}: {' '.join(file.rpartition('/')[2][-21:].split())}",
            "black",
            font,
        )
    with write_atomically(output_path) as temporary_path:
        canvas.save(temporary_path, quality=88)
