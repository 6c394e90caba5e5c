"""Renders the synthetic demo castings, with exact annotations."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import PIL.Image
from numpy.random import Generator

from castscan.cpu import get_cpu_count
from castscan.files import write_json
from castscan.images import Pixels
from castscan.structures.masks import encode_mask
from castscan.synthetic.camera import render_surface
from castscan.synthetic.defects import (
    DIE_DEFECTS,
    DIE_DISTRACTORS,
    SAND_DEFECTS,
    SAND_DISTRACTORS,
    FeatureType,
    allocate_placement,
)
from castscan.synthetic.parts import generate_bearing_housing, generate_camera_case
from castscan.synthetic.surface import Surface

type DemoDatasetName = Literal["source", "target"]
NORMAL_PART_INTERVAL = 4
# A part's first defect never uses MIN_STRENGTH_RANGE, so that a good detector can reject every defective part.
HIGH_STRENGTH_RANGE, LOW_STRENGTH_RANGE, MIN_STRENGTH_RANGE = (0.7, 1.0), (0.35, 0.55), (0.15, 0.4)
LOW_STRENGTH_PROBABILITY = 0.25


@dataclass(frozen=True)
class PartType:
    name: str
    generate_surface: Callable[[Generator, int], Surface]
    defects: dict[str, FeatureType]
    distractors: Sequence[FeatureType]


PART_TYPES: dict[DemoDatasetName, PartType] = {
    "source": PartType("housing", generate_bearing_housing, SAND_DEFECTS, SAND_DISTRACTORS),
    "target": PartType("case", generate_camera_case, DIE_DEFECTS, DIE_DISTRACTORS),
}


def write_demo_dataset(
    output_directory: Path, dataset_name: DemoDatasetName, image_count: int, seed: int = 0, size: int = 384
) -> None:
    """Write `images/` and a COCO `annotations.json`. A larger `image_count` does not change the earlier images."""
    part_type = PART_TYPES[dataset_name]
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    filenames = [f"images/{part_type.name}_{index:04}.jpg" for index in range(image_count)]

    def write_image(index: int) -> list[dict[str, Any]]:
        pixels, annotations = generate_casting(dataset_name, index, seed, size)
        PIL.Image.fromarray(pixels).save(output_directory / filenames[index], quality=92)
        return [{"image_id": index + 1, **annotation} for annotation in annotations]

    # Freeing a large block raises glibc's mmap threshold, so smaller blocks are reused. mmap took 40% of the time.
    np.empty(2**24, np.uint8)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        annotations = [
            annotation for annotations in pool.map(write_image, range(image_count)) for annotation in annotations
        ]
    write_json(
        output_directory / "annotations.json",
        {
            "info": {"description": f"Synthetic castings drawn by castscan: {dataset_name}", "synthetic": True},
            "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(part_type.defects, 1)],
            "images": [
                {"id": image_id, "file_name": filename, "width": size, "height": size}
                for image_id, filename in enumerate(filenames, 1)
            ],
            "annotations": [
                {"id": annotation_id, **annotation} for annotation_id, annotation in enumerate(annotations, 1)
            ],
        },
    )


def generate_casting(
    dataset_name: DemoDatasetName, index: int, seed: int = 0, size: int = 384
) -> tuple[Pixels, list[dict[str, Any]]]:
    """Return a grayscale image and its COCO annotations. Every fourth part is normal, and classes are round-robin."""
    part_type = PART_TYPES[dataset_name]
    rng = np.random.default_rng([seed, list(PART_TYPES).index(dataset_name), index])
    surface = part_type.generate_surface(rng, size)
    defect_count = int(rng.integers(1, 5)) if (index + 1) % NORMAL_PART_INTERVAL else 0
    class_offset = index - index // NORMAL_PART_INTERVAL
    annotations = []
    for defect_index in range(defect_count):
        strength_range = (
            HIGH_STRENGTH_RANGE
            if rng.random() > LOW_STRENGTH_PROBABILITY
            else MIN_STRENGTH_RANGE
            if defect_index
            else LOW_STRENGTH_RANGE
        )
        class_index = (class_offset + defect_index) % len(part_type.defects)
        annotations.append(_add_defect(surface, part_type, class_index, rng.uniform(*strength_range), rng))
    for distractor in part_type.distractors:
        if rng.random() < 0.7 and (
            placement := allocate_placement(surface, rng.uniform(*distractor.radius_range), distractor.clearance, rng)
        ):
            distractor.draw(surface, placement, rng.uniform(0.5, 1), rng)
    return render_surface(surface, rng), [annotation for annotation in annotations if annotation]


def _add_defect(
    surface: Surface, part_type: PartType, class_index: int, strength: float, rng: Generator
) -> dict[str, Any] | None:
    defect_type = list(part_type.defects.values())[class_index]
    radius = round(rng.uniform(*defect_type.radius_range), 2)
    # A small or crowded part has free area only for a smaller defect, or for none.
    while not (placement := allocate_placement(surface, radius, defect_type.clearance, rng)):
        if (radius := round(radius * 0.8, 2)) < 4:
            return None
    mask = np.zeros(surface.height.shape, bool)
    mask[placement.region] = defect_type.draw(surface, placement, strength, rng)
    return {
        "category_id": class_index + 1,
        "bbox": list(cv2.boundingRect(mask.view(np.uint8))),
        "area": int(np.count_nonzero(mask)),
        "iscrowd": 0,
        "segmentation": encode_mask(mask),
        "strength": round(strength, 2),
        **({"radius": radius} if defect_type.is_circular else {}),
    }
