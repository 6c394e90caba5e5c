"""Match the annotations from all label files to images, and merge those that refer to the same image."""

from collections import defaultdict
from dataclasses import replace
from posixpath import basename

import numpy as np

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.formats.annotations import Annotation, ImageAnnotations, capture_label_errors
from castscan.dataset.loading.coordinates import convert_coordinates
from castscan.dataset.loading.image_lookup import ImageIndex
from castscan.dataset.loading.image_scan import ImageMetadata
from castscan.dataset.names import get_stem, normalize_name

_BOX_TOLERANCE = 2  # pixels; exports of one box to two formats differ by rounding


def match_labels(
    labels: list[ImageAnnotations], images: dict[str, ImageMetadata], image_index: ImageIndex, diagnostics: Diagnostics
) -> dict[str, ImageAnnotations]:
    """Return the annotations of each labeled image, in pixel coordinates of the EXIF-oriented image."""
    label_by_file = {}
    for file, image_labels in _group_by_image(labels, image_index, diagnostics).items():
        if file not in images:
            continue  # an unreadable image, which is already reported
        if any(label.is_complete and not label.is_from_mask for label in image_labels):
            image_labels = _drop_mask_labels(image_labels, file, diagnostics)
        for label in image_labels:
            if not label.has_error:
                with capture_label_errors(label, diagnostics):
                    label.annotations = convert_coordinates(label, images[file], diagnostics)
        label_by_file[file] = (
            image_labels[0] if len(image_labels) == 1 else _merge_labels(image_labels, file, diagnostics)
        )
    return label_by_file


def _group_by_image(
    labels: list[ImageAnnotations], image_index: ImageIndex, diagnostics: Diagnostics
) -> dict[str, list[ImageAnnotations]]:
    labels_by_file = defaultdict(list)
    lookups = [(label, _find_candidate_images(label, image_index)) for label in labels]
    for label, candidates in lookups:
        if len(candidates) == 1:
            labels_by_file[candidates[0]].append(label)
    matched_files = set(labels_by_file)
    for label, candidates in lookups:
        if len(candidates) == 1 or label.has_error:
            continue
        # The image name inside a label file becomes stale when files are renamed, so it is only a fallback.
        path_matches = (
            image_index.find_by_path(label.image_file, label.source)
            if label.stem and label.image_file and not candidates
            else []
        )
        if len(path_matches) == 1 and path_matches[0] not in matched_files:
            labels_by_file[path_matches[0]].append(label)
        elif candidates:
            hint = "Give the images unique names, or put each label file in its image's directory."
            diagnostics.add_error(
                label.source, f"{label.image_file or label.stem} may be {' or '.join(candidates[:3])}", hint
            )
        elif label.is_complete and not label.is_optional:
            message = f"refers to {label.stem or label.image_file}, but no such image is inside the dataset"
            diagnostics.add_error(label.source, message, "Copy the image into the dataset, or remove its label.")
    return labels_by_file


def _find_candidate_images(label: ImageAnnotations, image_index: ImageIndex) -> list[str]:
    if not label.stem:
        return image_index.find_by_path(label.image_file, label.source, label.split)
    candidates = image_index.find_by_stem(get_stem(label.source), label.source) or image_index.find_by_stem(
        label.stem, label.source
    )
    if len(candidates) > 1:
        path_matches = image_index.find_by_path(label.image_file, label.source) if label.image_file else []
        stem_matches = [file for file in candidates if get_stem(file) == label.stem]
        name_matches = [
            file for file in candidates if normalize_name(basename(file)) == normalize_name(basename(label.image_file))
        ]
        return next(
            (
                matches
                for matches in ([file for file in candidates if file in path_matches], name_matches, stem_matches)
                if len(matches) == 1
            ),
            candidates,
        )
    return candidates


def _drop_mask_labels(labels: list[ImageAnnotations], file: str, diagnostics: Diagnostics) -> list[ImageAnnotations]:
    """Prefer boxes to masks, because boxes separate touching defects and have class names.

    It is an error if a mask has a defect and the box labels have none.
    """
    box_labels = [label for label in labels if not label.is_from_mask]
    if not any(label.annotations or label.has_error for label in box_labels):
        for mask_label in (label for label in labels if label.annotations):
            message = f"has a defect on {file}, but {box_labels[0].source} has none"
            diagnostics.add_error(mask_label.source, message, "Remove the stale label.")
    return box_labels


def _merge_labels(labels: list[ImageAnnotations], file: str, diagnostics: Diagnostics) -> ImageAnnotations:
    if invalid_labels := [label for label in labels if label.has_error]:
        return invalid_labels[0]
    labels = [label for label in labels if label.is_complete] or labels
    if all(label.is_from_mask for label in labels):  # one mask per class, or one per defect
        return replace(
            labels[0],
            annotations=list(
                {annotation[:2]: annotation for label in labels for annotation in label.annotations}.values()
            ),
        )
    primary_label = max(labels, key=lambda label: sum(annotation.mask is not None for annotation in label.annotations))
    for other_label in labels:
        if not _has_same_boxes(primary_label.annotations, other_label.annotations):
            location = "twice" if other_label.source == primary_label.source else f"in {primary_label.source} too"
            diagnostics.add_error(
                other_label.source, f"{file} is labeled {location}, with different boxes", "Remove the stale label."
            )
    splits = {label.split for label in labels}
    return replace(
        primary_label,
        split=next((split for split in ("test", "val", "train") if split in splits), None),
        group=max(label.group for label in labels),
        has_image_level_label=any(label.has_image_level_label for label in labels),
        is_pseudo_labeled=any(label.is_pseudo_labeled for label in labels),
    )


def _has_same_boxes(first: list[Annotation], second: list[Annotation]) -> bool:
    class_names, boxes = (
        np.array([annotation.class_name for annotation in second]),
        np.array([annotation.box for annotation in second]),
    )
    return len(first) == len(second) and all(
        (np.abs(boxes[class_names == annotation.class_name] - annotation.box).max(1) <= _BOX_TOLERANCE).any()
        for annotation in first
    )
