"""Write the directory layout and the label files of each output format."""

from collections import Counter
from posixpath import basename, splitext
from typing import Literal

from castscan.dataset.formats.coco import write_coco
from castscan.dataset.formats.split_table import write_split_table
from castscan.dataset.formats.voc import write_voc
from castscan.dataset.formats.yolo import write_yolo, write_yolo_config
from castscan.dataset.manifest import SPLITS, Dataset, Sample
from castscan.dataset.names import get_stem, normalize_name

type LabelFormat = Literal["coco", "voc", "yolo"]

# Every format treats an image without boxes as normal. So a defective image with only an image-level label gets no
# label file, and this directory's name carries its label.
IMAGE_LEVEL_DIRECTORY = "defective"


class PathAllocator:
    """Allocates each image's output path, without a suffix. Stems are unique, because labels are matched by stem."""

    def __init__(self, dataset: Dataset, label_format: LabelFormat) -> None:
        self._label_format = label_format
        self._stem_counts = Counter(normalize_name(get_stem(sample.file)) for sample in dataset.samples)
        self._allocated_paths: set[str] = set()

    def allocate_stem_path(self, sample: Sample, stem_suffix: str = "") -> str:
        input_path = splitext(sample.file)[0]
        flat_stem = (
            basename(input_path)
            if self._stem_counts[normalize_name(basename(input_path))] == 1
            else input_path.replace("/", "_")
        )
        layouts = {"coco": input_path, "voc": f"JPEGImages/{flat_stem}", "yolo": f"images/{sample.split}/{flat_stem}"}
        preferred_path = stem_path = (
            f"{IMAGE_LEVEL_DIRECTORY}/{flat_stem}" if sample.has_image_level_label else layouts[self._label_format]
        ) + stem_suffix
        attempt = 1
        while normalize_name(stem_path) in self._allocated_paths:
            attempt += 1
            stem_path = f"{preferred_path}_{attempt}"
        self._allocated_paths.add(normalize_name(stem_path))
        return stem_path


def write_labels(dataset: Dataset, label_format: LabelFormat) -> None:
    """Write the label files. The images must already be under `dataset.root`, at their `PathAllocator` paths."""
    root = dataset.root
    box_labeled = dataset.select_box_labeled()
    splits = [split for split in SPLITS if box_labeled.select_split(split).samples]
    if label_format == "coco":
        write_coco(box_labeled, root / "annotations.json")
    elif label_format == "voc":
        for sample in box_labeled.samples:
            write_voc(sample, dataset.classes, root / "Annotations" / f"{get_stem(sample.file)}.xml")
        (root / "ImageSets/Main").mkdir(parents=True)
        for name, subset in (
            {str(split): box_labeled.select_split(split) for split in splits} or {"default": box_labeled}
        ).items():
            stems = "".join(f"{get_stem(sample.file)}\n" for sample in subset.samples)
            (root / f"ImageSets/Main/{name}.txt").write_text(stems, encoding="utf-8")
    else:
        for sample in box_labeled.samples:
            write_yolo(sample, root / f"labels/{sample.split}/{get_stem(sample.file)}.txt")
        # ultralytics requires both the train and the val key.
        split_directories = dict.fromkeys(("train", "val"), f"images/{splits[0]}") | {
            split: f"images/{split}" for split in splits
        }
        write_yolo_config(dataset.classes, split_directories, root / "data.yaml")
    if any(sample.group or sample.split for sample in dataset.samples):
        write_split_table(dataset.samples, root / "split.csv")
