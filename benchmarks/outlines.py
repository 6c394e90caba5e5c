"""Measure segmentation accuracy and latency, and time demo generation, the filter comparison and the database.

    ./run python benchmarks/outlines.py [DATASET…]

Each DATASET is a directory with masks or polygons, and predefined train, val and test splits.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from castscan.dataset.loading.reader import read_dataset
from castscan.dataset.manifest import Dataset, Split
from castscan.evaluation.filter_comparison import compare_filters
from castscan.evaluation.part_metrics import get_group_id
from castscan.evaluation.segmentation import fit_segmentation, score_segmentation
from castscan.images import read_image
from castscan.inference.segmentation import measure_defects
from castscan.model_card.segmentation import SegmentationCard
from castscan.params.data import DataParams
from castscan.params.demo import DemoParams
from castscan.params.denoise import DenoiseParams
from castscan.params.measure import SEGMENTATION_METHODS, MeasureParams
from castscan.storage.csv_export import export_csv
from castscan.storage.database import Database
from castscan.structures.defects import Defects
from castscan.synthetic import write_demo_dataset

RECORD_COUNT = 2000
FOLD_COUNT = 5


@contextmanager
def print_duration(description: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    print(f"{description}: {time.perf_counter() - start_time:.2f} s")


def measure_accuracy(dataset_name: str, dataset: Dataset) -> SegmentationCard:
    print(f"\n{dataset_name} (targets: Dice above the box's; 0.83 on the magnetic tiles)")
    with print_duration("  fitting and method selection"):
        card = fit_segmentation(dataset.select_split("val"), MeasureParams(), dataset.select_split("train"))
    if not (score := score_segmentation(dataset.select_split("test"), card)):
        raise SystemExit(f"{dataset_name} has no test split with masks.")
    for class_name, row in score["classes"].items():
        print(f"  {class_name:12} {row['defects']:4} defects, {row['routine']:16} {row['dice_by_routine']}")
    published_score = score_segmentation(dataset.select_split("test"), SegmentationCard())
    assert published_score
    print(
        f"  test, {score['defects']} defects: Dice {score['dice']:.3f}, "
        f"published methods {published_score['dice']:.3f}, "
        f"box {score['box_dice']:.3f}; median diameter error {score['diameter_error']:.1%}"
    )
    return card


def run_cross_validation(dataset: Dataset) -> None:
    """Score each defect once, with methods fitted and selected on other groups."""
    groups = sorted({get_group_id(sample) for sample in dataset.samples})
    fold_by_group = {group: index % FOLD_COUNT for index, group in enumerate(groups)}

    def select_folds(*fold_indices: int) -> Dataset:
        folds = {index % FOLD_COUNT for index in fold_indices}
        return replace(
            dataset,
            samples=tuple(sample for sample in dataset.samples if fold_by_group[get_group_id(sample)] in folds),
        )

    scores = []
    for fold in range(FOLD_COUNT):
        card = fit_segmentation(
            select_folds(fold + 1), MeasureParams(), select_folds(*range(fold + 2, fold + FOLD_COUNT))
        )
        if score := score_segmentation(select_folds(fold), card):
            scores.append(score)
    counts = [score["defects"] for score in scores]
    dice, box_dice = (statistics.fmean([score[key] for score in scores], counts) for key in ("dice", "box_dice"))
    print(f"  all {sum(counts)} defects, in {FOLD_COUNT} folds by group: Dice {dice:.3f}, box {box_dice:.3f}")


def measure_radius_errors(test: Dataset, selected_card: SegmentationCard) -> None:
    coco = json.loads((test.root / "annotations.json").read_bytes())
    files_by_id = {image["id"]: image["file_name"] for image in coco["images"]}
    test_files = {sample.file for sample in test.samples}
    for card_name, card in (("selected", selected_card), ("published", SegmentationCard())):
        errors: dict[str, list[float]] = {}
        for annotation in coco["annotations"]:
            if "radius" in annotation and (file := files_by_id[annotation["image_id"]]) in test_files:
                x, y, width, height = annotation["bbox"]
                label = annotation["category_id"] - 1
                detections = Defects.from_arrays([(x, y, x + width, y + height)], [label])
                (record,) = measure_defects(read_image(test.root / file), detections, test.classes, card)
                errors.setdefault(test.classes[label], []).append(
                    abs(record["diameter"] / 2 / annotation["radius"] - 1)
                )
        medians = ", ".join(f"{name} {statistics.median(values):.1%}" for name, values in sorted(errors.items()))
        print(f"  median error against the exact radius, {card_name} methods: {medians} (target 5%)")


def measure_latency(test: Dataset, card: SegmentationCard) -> None:
    inputs = [(read_image(test.get_path(sample)), sample.defects) for sample in test.samples]
    for method in SEGMENTATION_METHODS:
        method_card = card.model_copy(update={"methods": dict.fromkeys(test.classes, method)})
        start_time = time.perf_counter()
        count = sum(len(measure_defects(image, defects, test.classes, method_card)) for image, defects in inputs * 5)
        print(f"  {method}: {(time.perf_counter() - start_time) / count * 1000:.2f} ms per defect")


def benchmark_database(directory: Path) -> None:
    defect = {"class": "hole", "score": 0.9, "box": [1, 2, 30, 40], "outline": [[123.45, 234.56]] * 40}
    defect |= {"outlined_by": "learned", "box_stands_in": False, "area": 900, "length": 40, "width": 29, "diameter": 34}
    record = {"file": "a.jpg", "verdict": "reject", "score": 0.9, "model": "benchmark", "defects": [defect] * 3}
    with (
        print_duration(f"\n{RECORD_COUNT} records of 3 defects, each synced to disk"),
        Database(directory / "line.db") as database,
    ):
        for index in range(RECORD_COUNT):
            database.add_record(record | {"sha256": str(index)})
    with print_duration("their export to CSV"):
        export_csv(directory / "line.db", directory / "line.csv")


def read_demo_dataset(directory: Path) -> Dataset:
    dataset = read_dataset(directory, DataParams())
    split_cycle: tuple[Split, ...] = ("train", "train", "train", "val", "test")
    samples = (replace(sample, split=split_cycle[index % 5]) for index, sample in enumerate(dataset.samples))
    return replace(dataset, samples=tuple(samples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", type=Path)
    paths = parser.parse_args().datasets
    with tempfile.TemporaryDirectory() as directory_name:
        directory, params = Path(directory_name), DemoParams()
        with print_duration(
            f"generating {params.source_image_count + params.target_image_count} demo images (target 15 s)"
        ):
            write_demo_dataset(directory / "source", "source", params.source_image_count)
            write_demo_dataset(directory / "target", "target", params.target_image_count)
        source = read_demo_dataset(directory / "source")
        with print_duration("comparing the filters"):
            images = [(source.get_path(sample), sample.digest) for sample in source.samples]
            compare_filters(images, DenoiseParams(), directory / "denoise")
        card = measure_accuracy("demo source (synthetic)", source)
        measure_radius_errors(source.select_split("test"), card)
        measure_latency(source.select_split("test"), card)
        measure_accuracy("demo target (synthetic)", read_demo_dataset(directory / "target"))
        benchmark_database(directory)
    for path in paths:
        dataset = read_dataset(path, DataParams())
        measure_accuracy(path.name, dataset)
        run_cross_validation(dataset)


if __name__ == "__main__":
    main()
