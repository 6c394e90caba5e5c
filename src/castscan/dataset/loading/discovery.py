"""Detect the format of each label file from its content, and dispatch it to that format's reader."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from posixpath import basename, dirname, join

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.formats import coco, cvat, label_studio, labelme, supervisely, voc, yolo
from castscan.dataset.formats.annotations import DatasetAnnotations, ImageAnnotations, capture_label_errors
from castscan.dataset.formats.documents import read_json, read_text, read_xml
from castscan.dataset.formats.mask_legends import (
    TEXT_LEGEND_NAMES,
    MaskLegend,
    build_index_legend,
    parse_json_legend,
    parse_text_legend,
)
from castscan.dataset.loading.file_index import FileIndex
from castscan.dataset.loading.image_lookup import ImageIndex
from castscan.dataset.loading.mask_discovery import read_masks
from castscan.dataset.names import find_split_in_path, get_class_key, get_stem
from castscan.params.data import DataParams

_CLASS_LIST_NAMES = frozenset(
    {"classes.txt", "labels.txt", "class_names.txt", "label_names.txt", "names.txt", "predefined_classes.txt"}
)


@dataclass
class DiscoveredLabels:
    annotations: DatasetAnnotations = field(default_factory=DatasetAnnotations)
    yolo_configs: dict[str, yolo.YoloConfig] = field(default_factory=dict)  # by data.yaml file
    legends: dict[str, MaskLegend] = field(default_factory=dict)  # by legend file
    has_unreadable_file: bool = False  # a file that may label any image failed to parse


def discover_labels(
    file_index: FileIndex, masks: dict[str, str], image_index: ImageIndex, params: DataParams, diagnostics: Diagnostics
) -> DiscoveredLabels:
    discovered = DiscoveredLabels()
    for file in file_index.filter_by_suffix(".xml", ".json"):
        image_annotations = ImageAnnotations(file, stem=get_stem(file))
        with capture_label_errors(image_annotations, diagnostics):
            _read_document(file_index, image_annotations, discovered, params, diagnostics)
        if image_annotations.has_error and image_index.has_stem(image_annotations.stem):
            discovered.annotations.images.append(image_annotations)
        elif image_annotations.has_error:
            discovered.has_unreadable_file = True
    class_lists = _read_class_lists(file_index, image_index, discovered, diagnostics)
    _read_yolo_labels(file_index, image_index, class_lists, discovered, diagnostics)
    if masks:
        _read_text_legends(file_index, discovered, params, diagnostics)
        find_legend = partial(_find_legend, legends=discovered.legends, class_lists=class_lists, params=params)
        discovered.annotations.images += read_masks(file_index, masks, image_index, find_legend, params, diagnostics)
    return discovered


def _read_document(
    file_index: FileIndex,
    image_annotations: ImageAnnotations,
    discovered: DiscoveredLabels,
    params: DataParams,
    diagnostics: Diagnostics,
) -> None:
    file, dataset_annotations = image_annotations.source, discovered.annotations
    if file.lower().endswith(".xml"):
        root = read_xml(file_index.root / file)
        if root.tag == "annotation":
            voc.read_voc(root, image_annotations)
            return dataset_annotations.images.append(image_annotations)
        if root.tag == "annotations":
            return cvat.read_cvat(root, file, dataset_annotations, params, diagnostics)
    else:
        document = read_json(file_index.root / file)
        if labelme.is_labelme(document):
            labelme.read_labelme(document, image_annotations, params)
            return dataset_annotations.images.append(image_annotations)
        if coco.is_coco(document):
            return coco.read_coco(document, file, dataset_annotations, diagnostics)
        if supervisely.is_supervisely(document):
            supervisely.read_supervisely(document, image_annotations, params)
            return dataset_annotations.images.append(image_annotations)
        if supervisely.is_supervisely_meta(document):
            return dataset_annotations.classes.extend(str(category["title"]) for category in document["classes"])
        if legend := parse_json_legend(file, document, params):
            return discovered.legends.update({file: legend})
        if label_studio.is_label_studio(document):
            return label_studio.read_label_studio(document, file, dataset_annotations, params, diagnostics)
    hint = "If it contains labels, export them as COCO, Pascal VOC, YOLO, LabelMe, CVAT, Label Studio or Supervisely."
    return diagnostics.add_warning(file, "not a supported label format", hint)


def _read_class_lists(
    file_index: FileIndex, image_index: ImageIndex, discovered: DiscoveredLabels, diagnostics: Diagnostics
) -> dict[str, dict[int, str]]:
    """Return the class names by class index for each file that defines them, with the data.yaml files first."""
    class_lists = {}
    for file in file_index.filter_by_suffix(".yaml", ".yml"):
        with capture_label_errors(error_context := ImageAnnotations(file), diagnostics):
            if config := yolo.parse_yolo_config(read_text(file_index.root / file)):
                discovered.yolo_configs[file], class_lists[file] = config, config.class_names
        discovered.has_unreadable_file |= error_context.has_error
    for file in file_index.filter_by_suffix(".txt", ".names", ".labels"):
        if not file.lower().endswith(".txt") or (
            basename(file).lower() in _CLASS_LIST_NAMES and not image_index.has_stem(get_stem(file))
        ):
            with capture_label_errors(error_context := ImageAnnotations(file), diagnostics):
                class_lists[file] = yolo.parse_class_names(read_text(file_index.root / file))
            discovered.has_unreadable_file |= error_context.has_error
    return class_lists


def _find_nearest_files(candidates: Iterable[str], file: str) -> list[str]:
    """Return the `candidates` in the nearest ancestor of `file`, else those with the longest common path prefix."""

    def compute_rank(candidate: str) -> tuple[bool, int]:
        directories = candidate.split("/")[:-1]
        prefix_length = next(
            (i for i, (a, b) in enumerate(zip([*directories, ""], file.split("/"), strict=False)) if a != b), 0
        )
        return prefix_length == len(directories), prefix_length

    ranks = {candidate: compute_rank(candidate) for candidate in candidates}
    max_rank = max(ranks.values(), default=None)
    return [candidate for candidate, rank in ranks.items() if rank == max_rank]


def _read_yolo_labels(
    file_index: FileIndex,
    image_index: ImageIndex,
    class_lists: dict[str, dict[int, str]],
    discovered: DiscoveredLabels,
    diagnostics: Diagnostics,
) -> None:
    metadata_files: dict[str, tuple[str, str]] = {}  # directory -> (class list file, data.yaml file)
    for file in file_index.filter_by_suffix(".txt"):
        if file in class_lists or basename(file).lower() in _CLASS_LIST_NAMES | TEXT_LEGEND_NAMES:
            continue
        image_annotations = ImageAnnotations(file, stem=get_stem(file), split=find_split_in_path(file))
        if not image_index.has_stem(image_annotations.stem):
            with capture_label_errors(image_annotations, diagnostics):
                image_annotations.is_complete = yolo.has_yolo_rows(read_text(file_index.root / file, errors="replace"))
            if not image_annotations.is_complete or image_annotations.has_error:
                continue  # a README or an image list
        if dirname(file) not in metadata_files:
            metadata_files[dirname(file)] = _resolve_metadata_files(file, class_lists, discovered, diagnostics)
        class_list_file, config_file = metadata_files[dirname(file)]
        # An unreadable class list is already reported.
        image_annotations.has_error = discovered.has_unreadable_file and not class_list_file
        if not image_annotations.has_error:
            with capture_label_errors(image_annotations, diagnostics):
                has_keypoints = bool(config_file) and discovered.yolo_configs[config_file].has_keypoints
                yolo.read_yolo(
                    read_text(file_index.root / file),
                    image_annotations,
                    class_lists.get(class_list_file, {}),
                    class_list_file,
                    has_keypoints,
                )
        discovered.annotations.images.append(image_annotations)


def _resolve_metadata_files(
    file: str, class_lists: dict[str, dict[int, str]], discovered: DiscoveredLabels, diagnostics: Diagnostics
) -> tuple[str, str]:
    candidates, config_file = (
        _find_nearest_files(class_lists, file),
        next(iter(_find_nearest_files(discovered.yolo_configs, file)), ""),
    )
    if not candidates:
        return "", ""
    class_list_file = max(candidates, key=lambda candidate: len(class_lists[candidate]))
    class_keys = {index: get_class_key(name) for index, name in class_lists[class_list_file].items()}
    for candidate in candidates:
        if any(class_keys.get(index) != get_class_key(name) for index, name in class_lists[candidate].items()):
            diagnostics.add_error(
                candidate, f"its class indices differ from those in {class_list_file}", "Remove the stale file."
            )
    discovered.annotations.classes += [class_keys[index] for index in sorted(class_keys)]
    return class_list_file, config_file


def _read_text_legends(
    file_index: FileIndex, discovered: DiscoveredLabels, params: DataParams, diagnostics: Diagnostics
) -> None:
    for file in file_index.filter_by_suffix(".txt", ".csv"):
        if basename(file).lower() in TEXT_LEGEND_NAMES:
            with capture_label_errors(ImageAnnotations(file), diagnostics):
                discovered.legends[file] = parse_text_legend(file, read_text(file_index.root / file), params)


def _find_legend(
    directory: str, legends: dict[str, MaskLegend], class_lists: dict[str, dict[int, str]], params: DataParams
) -> MaskLegend | None:
    """Return the legend nearest to `directory`. At equal distance, `legends` take precedence over `class_lists`."""
    for file in _find_nearest_files([*legends, *class_lists], join(directory, "mask"))[:1]:
        return legends.get(file) or build_index_legend(file, class_lists[file].values(), params)
    return None
