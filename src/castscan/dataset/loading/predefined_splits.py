"""Read the splits and groups that a dataset defines."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from posixpath import basename, dirname, join, normpath

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.formats.annotations import ImageAnnotations, capture_label_errors
from castscan.dataset.formats.documents import read_text
from castscan.dataset.formats.split_table import SplitRow, read_split_table
from castscan.dataset.formats.yolo import YoloConfig
from castscan.dataset.loading.file_index import FileIndex
from castscan.dataset.loading.image_lookup import ImageIndex
from castscan.dataset.manifest import SPLITS, Split
from castscan.dataset.names import find_split_in_path, get_stem, normalize_name, parse_split_name


@dataclass
class PredefinedSplits:
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    splits: dict[str, Split] = field(default_factory=dict)
    yolo_subsets: list[set[str]] = field(default_factory=list)  # the image files of each split of each data.yaml


def read_predefined_splits(
    file_index: FileIndex,
    image_files: list[str],
    image_index: ImageIndex,
    yolo_configs: dict[str, YoloConfig],
    diagnostics: Diagnostics,
) -> PredefinedSplits:
    """Read all split sources. Precedence: `split.csv`, then image lists and `data.yaml`, then directory names."""
    predefined = PredefinedSplits(splits={file: split for file in image_files if (split := find_split_in_path(file))})
    files_by_split: dict[Split, set[str]] = defaultdict(set)
    for file in file_index.filter_by_suffix(".txt"):
        stem = get_stem(file)
        is_other_voc_task = dirname(file).lower().endswith(("imagesets/segmentation", "imagesets/layout"))
        if (split := parse_split_name(stem)) and not image_index.has_stem(stem) and not is_other_voc_task:
            files_by_split[split] |= _read_image_list(file_index, file, image_index, diagnostics)
    for config_file, config in yolo_configs.items():
        subsets = _resolve_config(file_index, config_file, config, image_files, image_index, diagnostics)
        for split, subset in subsets.items():
            files_by_split[split] |= subset
        directory, listed_files = join(dirname(config_file), ""), set().union(*subsets.values())
        for file in image_files:
            if (
                file.startswith(directory)
                and file not in listed_files
                and (not listed_files or find_split_in_path(file))
            ):
                subsets.setdefault(find_split_in_path(file) or "train", set()).add(file)
        predefined.yolo_subsets += subsets.values()
    assigned_subsets: list[set[str]] = []
    for split in SPLITS:
        if files_by_split[split] not in assigned_subsets:  # `train: images` with `val: images` defines no val split
            predefined.splits |= dict.fromkeys(files_by_split[split], split)
            assigned_subsets.append(files_by_split[split])
    for file in file_index.filter_by_suffix(".csv"):
        if basename(file).lower() == "split.csv":
            with capture_label_errors(ImageAnnotations(file), diagnostics):
                _apply_split_table(file_index, file, image_index, predefined, diagnostics)
    return predefined


def extract_group_name(file: str, pattern: str | None) -> str:
    match = re.search(pattern, file) if pattern else None
    return "-".join(capture for capture in match.groups() or [match[0]] if capture) if match else ""


def _read_image_list(
    file_index: FileIndex, list_file: str, image_index: ImageIndex, diagnostics: Diagnostics
) -> set[str]:
    image_files: set[str] = set()
    with capture_label_errors(ImageAnnotations(list_file), diagnostics):
        for line in filter(str.strip, read_text(file_index.root / list_file).splitlines()):
            matches = image_index.find_by_path(line, list_file)
            if len(matches) == 1 or len(matches := image_index.find_by_path(line.split()[0], list_file)) == 1:
                image_files.update(matches)
    return image_files


def _resolve_config(
    file_index: FileIndex,
    config_file: str,
    config: YoloConfig,
    image_files: list[str],
    image_index: ImageIndex,
    diagnostics: Diagnostics,
) -> dict[Split, set[str]]:
    """Return the image files of each split of a `data.yaml`, and report the paths that match none."""
    subsets_by_path = {
        (split, path): _resolve_split_path(file_index, config_file, path, image_files, image_index, diagnostics)
        for split, paths in config.split_paths.items()
        for path in paths
    }
    subsets: dict[Split, set[str]] = {split: set() for split in config.split_paths}
    for (split, _), subset in subsets_by_path.items():
        subsets[split] |= subset
    listed_files = set().union(*subsets.values())
    unlisted_splits = {
        find_split_in_path(file)
        for file in image_files
        if file.startswith(join(dirname(config_file), "")) and file not in listed_files
    }
    for (split, path), subset in subsets_by_path.items():
        # Roboflow lists a test directory even when it exports none.
        if not subset and split not in unlisted_splits and (split != "test" or None in unlisted_splits):
            hint = "Copy the missing images and labels into the dataset, or correct or remove that path."
            diagnostics.add_error(config_file, f"its {split} path {path!r} has no images", hint)
    return subsets


def _resolve_split_path(
    file_index: FileIndex,
    config_file: str,
    path: str,
    image_files: list[str],
    image_index: ImageIndex,
    diagnostics: Diagnostics,
) -> set[str]:
    """Return the image files of a `path` in `data.yaml`, whose prefix may be from another file system."""
    components = [component for component in path.replace("\\", "/").split("/") if component not in ("", ".", "..")]
    if not components:
        return {file for file in image_files if file.startswith(join(dirname(config_file), ""))}
    for offset in range(len(components)):
        candidate_path = normalize_name(normpath(join(dirname(config_file), *components[offset:])))
        if candidate_path.endswith(".txt"):
            if file := next(
                (file for file in file_index.filter_by_suffix(".txt") if normalize_name(file) == candidate_path), None
            ):
                return _read_image_list(file_index, file, image_index, diagnostics)
        elif matches := {file for file in image_files if normalize_name(file).startswith(candidate_path + "/")}:
            return matches
    # The path may be relative to the config's `path` key.
    return {file for file in image_files if f"/{normalize_name('/'.join(components))}/" in f"/{normalize_name(file)}"}


def _apply_split_table(
    file_index: FileIndex,
    table_file: str,
    image_index: ImageIndex,
    predefined: PredefinedSplits,
    diagnostics: Diagnostics,
) -> None:
    rows = read_split_table(read_text(file_index.root / table_file), table_file, diagnostics)
    row_by_file: dict[str, SplitRow] = {}
    for row in rows:
        matches = image_index.find_by_path(row.file, table_file)
        if len(matches) > 1:
            diagnostics.add_error(
                table_file,
                f"line {row.line_number}: {row.file} may be {' or '.join(matches[:3])}",
                "Include its directory in the path.",
            )
        elif not matches:
            diagnostics.add_warning(
                table_file, f"line {row.line_number}: there is no image {row.file}", "Correct or remove the row."
            )
        elif (first_row := row_by_file.setdefault(matches[0], row))[2:] != row[2:]:
            diagnostics.add_error(
                table_file,
                f"lines {first_row.line_number} and {row.line_number} conflict for {matches[0]}",
                "Keep one of them.",
            )
        else:
            predefined.groups[matches[0]] = row.groups
            if row.split:
                predefined.splits[matches[0]] = row.split
    if rows and not row_by_file:
        diagnostics.add_error(
            table_file, "no row matches an image in the dataset", "Use paths relative to the table's directory."
        )
