"""Distinguish mask files from images, and derive a class from a mask's directory."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from posixpath import basename, dirname, join

import numpy as np

from castscan.dataset.formats.annotations import LabelError
from castscan.dataset.formats.masks import MAX_SOLID_LEVEL_COUNT, decode_mask_values
from castscan.dataset.loading.file_index import FileIndex
from castscan.dataset.names import (
    get_stem,
    infer_image_label,
    is_role_name,
    normalize_name,
    parse_split_name,
    split_words,
    strip_role_affix,
)
from castscan.images import IMAGE_SUFFIXES, ImageError, read_image_bytes
from castscan.params.data import DataParams

_MASK_DIRECTORY_NAMES = frozenset(
    {"mask", "masks", "gt", "groundtruth", "masksmachine", "segmentationclass", "segmentationobject"}
    | {"segmentationclasspng", "segmentationobjectpng"}
)
_CANDIDATE_DIRECTORY_WORDS = frozenset(
    {"mask", "masks", "gt", "label", "labels", "annotations", "ann", "annot", "seg", "segmentation"}
)
_MASK_SUFFIX = re.compile(r"[-_. ](mask|gt|label|seg|segmentation)([-_]?\d+)?$", re.IGNORECASE)
# Visualizations that LabelMe and Supervisely export, and Supervisely's duplicate of its masks.
_PREVIEW_PATH = re.compile(
    r"(^|/)((Segmentation(Class|Object)|Annotations)Visualization/|masks_(human|instances)/|label_viz\.\w+$)"
)
_INSTANCE_DIRECTORY = re.compile(r"(?<![^/])SegmentationObject(?=(PNG)?/)", re.IGNORECASE)


def find_masks(file_index: FileIndex) -> dict[str, str]:
    """Map each mask file to the stem of its image. A preview is neither a mask nor an image, and maps to ""."""
    all_files = file_index.filter_by_suffix(*IMAGE_SUFFIXES)
    image_stems_by_mask = {file: "" for file in all_files if _PREVIEW_PATH.search(file)}
    stems = {file: get_stem(file) for file in all_files if file not in image_stems_by_mask}
    files_by_stem = defaultdict(list)
    for file, stem in stems.items():
        files_by_stem[normalize_name(stem)].append(file)
    files_by_directory_and_stem = defaultdict(list)
    for file, stem in stems.items():
        directory_names, image_stem = file.split("/")[:-1], _MASK_SUFFIX.sub("", stem)
        files_by_directory_and_stem[dirname(file), normalize_name(stem)].append(file)
        is_in_candidate_directory = any(
            _CANDIDATE_DIRECTORY_WORDS.intersection(split_words(name)) for name in directory_names
        )
        is_candidate = (image_stem != stem and normalize_name(image_stem) in files_by_stem) or (
            is_in_candidate_directory and files_by_stem[normalize_name(stem)][1:]
        )
        is_in_mask_directory = any("".join(split_words(name)) in _MASK_DIRECTORY_NAMES for name in directory_names)
        if basename(file) == "label.png" and join(dirname(file), "img.png") in stems:  # LabelMe's json_to_dataset
            image_stems_by_mask[file] = "img"
        elif is_in_mask_directory or (is_candidate and _has_mask_values(file_index.root / file)):
            image_stems_by_mask[file] = image_stem
    for files in files_by_directory_and_stem.values():
        if len(files) > 1:
            lossless_files = [file for file in files if not file.lower().endswith((".jpg", ".jpeg"))]
            mask_files = [file for file in lossless_files if _has_mask_values(file_index.root / file)]
            if len(mask_files) < len(files):
                image_stems_by_mask |= {file: stems[file] for file in mask_files if file not in image_stems_by_mask}
    return image_stems_by_mask


def get_class_mask_name(file: str) -> str | None:
    """If `file` is an instance mask in VOC's SegmentationObject, return the name of its class mask."""
    class_mask_file, replacement_count = _INSTANCE_DIRECTORY.subn("SegmentationClass", file)
    return class_mask_file if replacement_count else None


def _has_mask_values(path: Path) -> bool:
    try:
        values = decode_mask_values(read_image_bytes(path))
    except ImageError, LabelError:
        return False  # the image scan reports the error
    if 8 < values.min() < 255:  # has no background, and is not entirely foreground
        return False
    stride = max(1, min(values.shape) // 64)
    subsample = values[::stride, ::stride]
    is_binary = float(np.mean((subsample <= 8) | (subsample >= 247) & (subsample <= 255))) > 0.9
    return is_binary or len(np.unique(subsample)) <= MAX_SOLID_LEVEL_COUNT


def get_directory_names(directories: set[str]) -> dict[str, str | None]:
    """Return the innermost component of each path that is neither a role name nor a split name."""
    names = {}
    for directory in directories:
        components = [
            strip_role_affix(name)
            for name in directory.split("/")
            if not is_role_name(name) and not parse_split_name(name)
        ]
        names[directory] = components[-1] if components else None
    return names


def find_serial_names(names: Mapping[str, str | None]) -> set[str]:
    """Return the names that number parts or batches: they start with a digit, or differ only in their digits."""
    names_by_pattern = defaultdict(set)
    for name in filter(None, names.values()):
        names_by_pattern[re.sub(r"\d+", "0", normalize_name(name))].add(name)
    return {
        name
        for pattern, matching_names in names_by_pattern.items()
        for name in matching_names
        if pattern[0] == "0" or (len(matching_names) > 1 and "0" in pattern)
    }


def infer_directory_classes(file_index: FileIndex, directories: set[str], params: DataParams) -> dict[str, str | None]:
    """Map each of `directories` to its class name, without a common dataset prefix: `MT_Crack` maps to `Crack`."""
    names = get_directory_names(directories)
    serial_names = find_serial_names(names)
    candidate_names = {directory: None if name in serial_names else name for directory, name in names.items()}
    prefixes = {re.split(r"(?<=[_-])", name)[0] for name in candidate_names.values() if name}
    all_directory_names = {name for file in file_index.files for name in file.split("/")[:-1]}
    prefix = prefixes.pop() if len(prefixes) == 1 else ""
    prefixed_names = [name for name in all_directory_names if name.startswith(prefix)]
    # Strip only a prefix that is upper case or also on the normal directory: `cold_lap` and `cold_shut` keep theirs.
    should_strip_prefix = prefix.endswith(("_", "-")) and (
        prefix.isupper() or any(infer_image_label(name, params) for name in prefixed_names)
    )
    return {
        directory: None
        if not name or infer_image_label(name, params)
        else name.removeprefix(prefix if should_strip_prefix else "")
        for directory, name in candidate_names.items()
    }
