"""Non-fatal checks of a dataset's classes, boxes and groups. They add warnings, never errors."""

from collections import defaultdict
from itertools import combinations

import numpy as np

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.manifest import SPLITS, Dataset, Sample
from castscan.structures.defects import compute_box_ious
from castscan.text import format_count

MIN_GROUP_COUNT = 10  # per class; with the default split fractions, val and test then get two groups each
_MIN_BOX_LENGTH = 3  # pixels
_DUPLICATE_IOU_THRESHOLD = 0.9
_MAX_PAIRWISE_COUNT = 1000  # bounds the quadratic comparisons of classes, and of one image's boxes


def check_labels(
    dataset: Dataset, duplicate_groups: list[list[str]], overlaps: list[tuple[str, str]], diagnostics: Diagnostics
) -> None:
    _check_classes(dataset, diagnostics)
    for sample in dataset.samples:
        _check_boxes(sample, dataset.classes, diagnostics)
    _check_groups(dataset, duplicate_groups, diagnostics)
    for first_file, second_file in overlaps:
        diagnostics.add_warning(
            first_file, f"overlaps {second_file} on the same surface", "No action needed: both go to the same split."
        )
    if dataset.classes and all(sample.is_defective for sample in dataset.samples):
        hint = "Add images of good parts, in a directory named `good`."
        diagnostics.add_warning("", "there are no normal images, so false alarms cannot be measured", hint)


def _check_classes(dataset: Dataset, diagnostics: Diagnostics) -> None:
    groups_by_class, example_files = defaultdict(set), {}
    for sample in dataset.samples:
        for label in sample.defects.labels.tolist():
            groups_by_class[dataset.classes[label]].add(sample.group)
            example_files[dataset.classes[label]] = sample.file
    for name, groups in groups_by_class.items():
        if len(groups) < MIN_GROUP_COUNT:
            hint = f"Label {MIN_GROUP_COUNT} or more parts with it, or merge it into another class with `data.rename`."
            diagnostics.add_warning(
                example_files[name], f"{name!r} is on only {format_count(len(groups), 'part')}: too rare to score", hint
            )
    for rare_class, common_class in combinations(
        sorted(groups_by_class, key=lambda name: len(groups_by_class[name]))[:_MAX_PAIRWISE_COUNT], 2
    ):
        if is_likely_typo(rare_class, common_class):
            hint = f"If they are one class, set `data.rename: {{{rare_class}: {common_class}}}`."
            diagnostics.add_warning(
                example_files[rare_class], f"the classes {rare_class!r} and {common_class!r} differ by one typo", hint
            )


def is_likely_typo(first_name: str, second_name: str) -> bool:
    """Return whether the names differ only in separators, or by one insertion, substitution or transposition.

    Names that differ only in a number are distinct classes.
    """
    a, b = ("".join(filter(str.isalnum, name.lower())) for name in (first_name, second_name))
    if a == b:
        return True
    if max(len(a), len(b)) < 4:
        return False
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    while a and b and a[-1] == b[-1]:
        a, b = a[:-1], b[:-1]
    return not (a.isdigit() and b.isdigit()) and (max(len(a), len(b)) == 1 or (len(a) == 2 and a == b[::-1]))


def _check_boxes(sample: Sample, classes: tuple[str, ...], diagnostics: Diagnostics) -> None:
    defects = sample.defects
    if small_box_count := int((defects.box_sizes.max(1) < _MIN_BOX_LENGTH).sum()):
        hint = "Delete it if it is accidental; a defect this small needs a higher magnification."
        diagnostics.add_warning(
            sample.file, f"{format_count(small_box_count, 'box')} under {_MIN_BOX_LENGTH} pixels long", hint
        )
    if len(defects) > 1:
        boxes = defects.boxes[:_MAX_PAIRWISE_COUNT]
        for first, second in np.argwhere(np.triu(compute_box_ious(boxes, boxes), 1) > _DUPLICATE_IOU_THRESHOLD)[:3]:
            names = " and ".join(repr(classes[defects.labels[index]]) for index in (first, second))
            location = ", ".join(f"{coordinate:.0f}" for coordinate in boxes[first])
            diagnostics.add_warning(
                sample.file, f"duplicate boxes, {names}, at ({location})", "Keep one box for each defect."
            )


def _check_groups(dataset: Dataset, duplicate_groups: list[list[str]], diagnostics: Diagnostics) -> None:
    samples_by_file = {sample.file: sample for sample in dataset.samples}
    for files in duplicate_groups:
        other_files = ", ".join(files[1:4]) + (f" and {len(files) - 4} more" if len(files) > 4 else "")
        hint = "No action needed: near-duplicates go to the same split. The contact sheet shows them."
        diagnostics.add_warning(files[0], f"is a near-duplicate of {other_files}", hint)
        group_samples = [samples_by_file[file] for file in files if file in samples_by_file]
        if len({sample.is_defective for sample in group_samples}) > 1:
            normal_file, defective_file = (
                next(sample.file for sample in group_samples if sample.is_defective == is_defective)
                for is_defective in (False, True)
            )
            hint = "Compare both images: a label may be missing."
            diagnostics.add_warning(
                normal_file, f"is normal, but its near-duplicate {defective_file} is defective", hint
            )
    splits_by_group = defaultdict(set)
    for sample in dataset.samples:
        if sample.split:
            splits_by_group[sample.group].add(sample.split)
    for sample in dataset.samples:
        if sample.split and (group_split := max(splits_by_group[sample.group], key=SPLITS.index)) != sample.split:
            message = f"is in {sample.split}, but its group {sample.group} is also in {group_split}"
            diagnostics.add_warning(sample.file, message, "The pipeline excludes it to prevent data leakage.")
