"""Encode, validate and measure COCO run-length encoding (RLE) without allocating a full-image mask."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_masks

from castscan.images import MAX_PIXELS
from castscan.structures.defects import Mask


def encode_patch_rle(patch: NDArray[np.bool_], x: int, y: int, width: int, height: int) -> dict[str, Any]:
    """Encode a `width` x `height` mask that equals `patch` at offset (`x`, `y`) and is zero elsewhere."""
    columns, rows = np.nonzero(np.diff(np.pad(patch, ((1, 1), (0, 0))), axis=0).T)
    edges, edge_counts = np.unique((columns + x) * height + rows + y, return_counts=True)
    # An edge that occurs twice is a run that continues in the next column.
    counts = np.diff(edges[edge_counts == 1], prepend=0, append=width * height)
    return _compress_counts((counts if counts[-1] else counts[:-1]).tolist(), height, width)


def validate_rle(rle: dict[str, Any]) -> dict[str, Any]:
    """Check that the counts of `rle` sum to its size, which pycocotools does not, and return it compressed."""
    height, width = (int(side) for side in rle["size"])
    counts = _decode_counts(rle["counts"]) if isinstance(rle["counts"], str) else [int(run) for run in rle["counts"]]
    if not 0 < height * width <= MAX_PIXELS or min(*counts, height) < 0 or sum(counts) != height * width:
        raise ValueError(f"the RLE runs of a mask do not sum to its {width} x {height} pixels")
    return _compress_counts(counts, height, width)


def compute_rle_box(rle: dict[str, Any]) -> tuple[float, float, float, float]:
    x, y, width, height = coco_masks.toBbox(rle).tolist()
    return x, y, x + width, y + height


def compute_area(mask: Mask) -> float:
    if isinstance(mask, dict):
        return float(coco_masks.area(mask))
    polygons = (np.reshape(polygon, (-1, 2)).T for polygon in mask)
    return float(sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in polygons))


def _compress_counts(counts: list[int], height: int, width: int) -> dict[str, Any]:
    rle = coco_masks.frPyObjects({"size": [height, width], "counts": counts}, height, width)
    return {"size": [height, width], "counts": rle["counts"].decode()}


def _decode_counts(text: str) -> list[int]:
    """Decode five bits per character, low bits first. From index 3 on, a value is a delta from counts[index - 2]."""
    counts: list[int] = []
    value = shift = 0
    for byte in text.encode("ascii"):
        bits = byte - 48
        value |= (bits & 31) << shift
        shift += 5
        if not bits & 32 or shift > 35:
            value -= (bits & 16) << (shift - 4)
            counts.append(value + counts[-2] if len(counts) > 2 else value)
            value = shift = 0
    return counts
