"""Build a `Dataset` from a directory of images and labels in any supported layout."""

import difflib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from posixpath import dirname

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.formats.annotations import ImageAnnotations
from castscan.dataset.loading.discovery import DiscoveredLabels, discover_labels
from castscan.dataset.loading.file_index import FileIndex
from castscan.dataset.loading.image_lookup import ImageIndex
from castscan.dataset.loading.image_scan import ImageMetadata, scan_directory
from castscan.dataset.loading.matching import match_labels
from castscan.dataset.loading.predefined_splits import PredefinedSplits, extract_group_name, read_predefined_splits
from castscan.dataset.manifest import Dataset, Sample
from castscan.dataset.names import clean_class_name, get_class_key, infer_image_label
from castscan.images import IMAGE_SUFFIXES
from castscan.params.data import DataParams
from castscan.structures.defects import Defects
from castscan.text import format_count

_UNLABELED_HINT = (
    "Finish labeling them. If they have no defects, set `data.unlabelled: healthy` in params.yaml, or pass "
    "`--unlabelled healthy`; `skip` excludes them."
)


def read_dataset(directory: Path, params: DataParams) -> Dataset:
    """Read a dataset with only its predefined groups and splits. Raise one `CastscanError` that lists all errors."""
    diagnostics = Diagnostics()
    file_index, masks, scan = scan_directory(directory, diagnostics, bit_depth=params.bit_depth)
    dataset, _ = build_dataset(file_index, masks, scan.images, params, diagnostics)
    diagnostics.raise_on_errors(directory)
    return replace(dataset, pixel_range=scan.pixel_range)


def build_dataset(
    file_index: FileIndex,
    masks: dict[str, str],
    images: list[ImageMetadata],
    params: DataParams,
    diagnostics: Diagnostics,
) -> tuple[Dataset, dict[str, list[str]]]:
    """Return the dataset of usable images, and the predefined group names of every image."""
    image_files = [file for file in file_index.filter_by_suffix(*IMAGE_SUFFIXES) if file not in masks]
    image_index = ImageIndex(image_files)
    discovered = discover_labels(file_index, masks, image_index, params, diagnostics)
    spellings = _select_spellings(
        annotation.class_name for label in discovered.annotations.images for annotation in label.annotations
    )
    label_by_file = match_labels(
        discovered.annotations.images, {image.file: image for image in images}, image_index, diagnostics
    )
    predefined = read_predefined_splits(file_index, image_files, image_index, discovered.yolo_configs, diagnostics)
    class_mapping = _build_class_mapping(label_by_file, spellings, params, diagnostics)
    used_classes = sorted(set(class_mapping.values()), key=get_class_key)
    declared_classes = [class_mapping.get(get_class_key(name)) for name in discovered.annotations.classes]
    classes = tuple(dict.fromkeys(name for name in (*declared_classes, *used_classes) if name))
    class_indices = {name: index for index, name in enumerate(classes)}
    # YOLO omits the label files of normal images, but a split with no label files at all may be an incomplete copy.
    yolo_files = {file for file, label in label_by_file.items() if label.source.lower().endswith(".txt")}
    implicit_normal_files = {file for subset in predefined.yolo_subsets if subset & yolo_files for file in subset}
    states = _resolve_label_states(images, label_by_file, implicit_normal_files, discovered, params, diagnostics)
    groups = _collect_groups(images, label_by_file, predefined, params)
    samples = []
    for image in images:
        label = label_by_file.get(image.file) or ImageAnnotations("")
        if image.file not in states:
            continue
        annotations = [annotation for annotation in label.annotations if annotation.class_name in class_mapping]
        boxes, box_classes = (
            [annotation.box for annotation in annotations],
            [class_indices[class_mapping[annotation.class_name]] for annotation in annotations],
        )
        sample = Sample(
            image.file,
            image.width,
            image.height,
            Defects.from_arrays(boxes, box_classes, masks=[annotation.mask for annotation in annotations]),
            image.digest,
            group=next(iter(groups[image.file]), ""),
            split=predefined.splits.get(image.file) or label.split,
            has_image_level_label=states[image.file] == "defective",
            is_pseudo_labeled=label.is_pseudo_labeled,
        )
        samples.append(sample)
    if not image_files:
        diagnostics.add_error(
            "", "there are no images", "Specify a directory of JPEG, PNG, TIFF, BMP or WebP images and their labels."
        )
    elif not classes and not (
        discovered.has_unreadable_file or any(label.has_error for label in discovered.annotations.images)
    ):
        _report_no_boxes(samples, any(label.annotations for label in label_by_file.values()), discovered, diagnostics)
    return Dataset(file_index.root, classes, tuple(samples), discovered.annotations.is_synthetic), groups


def _select_spellings(names: Iterable[str]) -> dict[str, str]:
    """Return the most frequent spelling of each name, by its lower-case key."""
    counts = Counter(map(clean_class_name, names))
    return {get_class_key(name): name for name in sorted(counts, key=lambda name: (counts[name], name))}


def _collect_groups(
    images: list[ImageMetadata],
    label_by_file: dict[str, ImageAnnotations],
    predefined: PredefinedSplits,
    params: DataParams,
) -> dict[str, list[str]]:
    """Return each image's predefined group names. They are case-insensitive: `Part1` and `part1` are one group."""
    groups = {}
    for file in (image.file for image in images):
        names = predefined.groups.get(file) or [label_by_file[file].group if file in label_by_file else ""]
        groups[file] = [name for name in (*names, extract_group_name(file, params.group_pattern)) if name]
    spellings = _select_spellings(name for names in groups.values() for name in names)
    return {file: [spellings[get_class_key(name)] for name in names] for file, names in groups.items()}


def _build_class_mapping(
    label_by_file: dict[str, ImageAnnotations], spellings: dict[str, str], params: DataParams, diagnostics: Diagnostics
) -> dict[str, str]:
    """Map the key of each class that is used and not ignored to its final name."""
    used_keys = {
        annotation.class_name
        for label in label_by_file.values()
        if not label.has_error
        for annotation in label.annotations
    }
    renamed_keys = {get_class_key(old): get_class_key(new) for old, new in params.class_mapping.items()}
    spellings = spellings | _select_spellings(params.class_mapping.values())
    ignored_keys = {get_class_key(name) for name in params.ignored_classes}
    for unknown_key in (renamed_keys.keys() | ignored_keys) - used_keys - set(renamed_keys.values()):
        suggestions = difflib.get_close_matches(unknown_key, sorted(used_keys), 1)
        hint = (
            f"Did you mean {suggestions[0]!r}?"
            if suggestions
            else "Remove it, unless the other dataset has that class."
        )
        diagnostics.add_warning(
            "", f"`data.rename` or `data.ignore` contains {unknown_key!r}, which no label uses", hint
        )
    final_keys = {name: renamed_keys.get(name) or name for name in used_keys}
    return {
        old: spellings[new] for old, new in final_keys.items() if old not in ignored_keys and new not in ignored_keys
    }


def _resolve_label_states(
    images: list[ImageMetadata],
    label_by_file: dict[str, ImageAnnotations],
    implicit_normal_files: set[str],
    discovered: DiscoveredLabels,
    params: DataParams,
    diagnostics: Diagnostics,
) -> dict[str, str]:
    """Return each usable image's state: "box_labeled", "healthy", or "defective" (an image-level label only)."""
    get_directory_label = cache(lambda directory: infer_image_label(directory, params))
    states, unlabeled_reasons = {}, {}
    for file in (image.file for image in images):
        label, directory_label = label_by_file.get(file), get_directory_label(dirname(file))
        if label and label.has_error:
            continue
        if label and label.is_complete:
            states[file] = (
                "box_labeled" if label.annotations else "defective" if label.has_image_level_label else "healthy"
            )
            if (states[file], directory_label) in (("box_labeled", "healthy"), ("healthy", "defective")):
                message = (
                    f"its directory name implies {directory_label}, but {label.source} has "
                    f"{format_count(len(label.annotations), 'box')}"
                )
                diagnostics.add_warning(file, message, "The label takes precedence. Correct it, or move the image.")
        elif directory_label == "defective":
            states[file] = directory_label
        elif label:
            unlabeled_reasons[file] = f"its task in {label.source} is unfinished"
        elif directory_label or file in implicit_normal_files or params.unlabeled_policy == "healthy":
            states[file] = "healthy"
        else:
            unlabeled_reasons[file] = "has no label, and nothing identifies it as normal"
    if params.unlabeled_policy == "skip" and unlabeled_reasons:
        diagnostics.add_warning(
            "", f"{format_count(len(unlabeled_reasons), 'unlabeled image')} skipped", "Label them to use them."
        )
    # With no labels, or with an unreadable label file and many unlabeled images, one error covers all the images.
    elif discovered.annotations.images and not (discovered.has_unreadable_file and len(unlabeled_reasons) > 20):
        for file, message in unlabeled_reasons.items():
            unfinished_hint = "Finish the tasks, or exclude them with `data.unlabelled: skip` (`--unlabelled skip`)."
            diagnostics.add_error(file, message, unfinished_hint if file in label_by_file else _UNLABELED_HINT)
    return states


def _report_no_boxes(
    samples: list[Sample], are_all_ignored: bool, discovered: DiscoveredLabels, diagnostics: Diagnostics
) -> None:
    if are_all_ignored:
        diagnostics.add_error("", "`data.ignore` excludes every box", "Keep at least one class.")
    elif not any(label.annotations for label in discovered.annotations.images):
        counts = Counter(sample.has_image_level_label for sample in samples)
        diagnostics.add_error(
            "",
            f"no image has a box or a mask ({counts[False]:,} are known to be normal, {counts[True]:,} defective)",
            "castscan learns to localize defects, so directories of good and bad parts are not enough. Draw boxes "
            "around the defects on a few dozen images, in CVAT, Label Studio or LabelMe, and export them into this "
            "directory.",
        )
