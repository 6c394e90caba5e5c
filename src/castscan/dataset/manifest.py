"""The in-memory dataset, independent of the label format."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from castscan.images import Image, PixelRange, read_image
from castscan.structures.defects import Defects

type Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")  # if a group spans two splits, the later one keeps its images


@dataclass(frozen=True)
class Sample:
    file: str  # relative to the dataset root, with forward slashes
    width: int
    height: int
    defects: Defects
    digest: str = ""  # SHA-256 of the image file
    group: str = ""
    split: Split | None = None
    has_image_level_label: bool = False  # defective without boxes: excluded from training and AP, counted in part rates
    is_pseudo_labeled: bool = False  # labeled by a model and not yet reviewed: used for training only

    @property
    def is_defective(self) -> bool:
        return self.has_image_level_label or len(self.defects) > 0


@dataclass(frozen=True)
class Dataset:
    root: Path
    classes: tuple[str, ...]
    samples: tuple[Sample, ...]
    is_synthetic: bool = False
    pixel_range: PixelRange | None = None  # for images of more than 8 bits

    def get_path(self, sample: Sample) -> Path:
        return self.root / sample.file

    def read_image(self, sample: Sample, scale: float = 1.0, gray: bool = False) -> Image:
        return read_image(self.get_path(sample), scale=scale, gray=gray, pixel_range=self.pixel_range)

    def select_split(self, split: Split) -> Self:
        return replace(self, samples=tuple(sample for sample in self.samples if sample.split == split))

    def select_box_labeled(self) -> Self:
        """Drop samples with only an image-level label, which would otherwise be treated as normal."""
        return replace(self, samples=tuple(sample for sample in self.samples if not sample.has_image_level_label))

    def compute_fingerprint(self) -> str:
        """Hash the images and labels, and nothing else."""
        digest = hashlib.sha256()
        for sample in sorted(self.samples, key=lambda sample: (sample.digest, sample.file)):
            class_names = [self.classes[label].lower() for label in sample.defects.labels]
            digest.update(
                repr((sample.digest, sample.has_image_level_label, class_names, sample.defects.masks)).encode()
            )
            digest.update(sample.defects.boxes.tobytes())
        return digest.hexdigest()[:12]


# Optional keys of a COCO image entry, and the `Sample` field that each stores.
SAMPLE_FIELDS_BY_COCO_KEY = {
    "group": "group",
    "split": "split",
    "unlocated": "has_image_level_label",
    "model_made": "is_pseudo_labeled",
}
