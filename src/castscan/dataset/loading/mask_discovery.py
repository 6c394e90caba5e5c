"""Read a dataset's masks, and resolve their class names from legends and directory names."""

from collections import Counter
from collections.abc import Callable, Iterable
from posixpath import dirname

from castscan.dataset.diagnostics import Diagnostics
from castscan.dataset.formats.annotations import ImageAnnotations, capture_label_errors
from castscan.dataset.formats.documents import read_bytes
from castscan.dataset.formats.mask_files import (
    find_serial_names,
    get_class_mask_name,
    get_directory_names,
    infer_directory_classes,
)
from castscan.dataset.formats.mask_legends import MaskLegend
from castscan.dataset.formats.masks import UNNAMED_CLASS, decode_mask_values, read_mask
from castscan.dataset.loading.file_index import FileIndex
from castscan.dataset.loading.image_lookup import ImageIndex
from castscan.dataset.loading.image_scan import map_in_threads
from castscan.params.data import DataParams

_MIN_MASK_COUNT = 4  # per directory; with fewer masks, the fraction of empty ones is not significant


def read_masks(
    file_index: FileIndex,
    masks: dict[str, str],
    image_index: ImageIndex,
    find_legend: Callable[[str], MaskLegend | None],
    params: DataParams,
    diagnostics: Diagnostics,
) -> list[ImageAnnotations]:
    """Read `masks`, the result of `find_masks`. `find_legend` takes a directory."""
    instance_files = {name: file for file in masks if (name := get_class_mask_name(file)) in masks}
    stems = {file: stem for file, stem in masks.items() if stem and get_class_mask_name(file) not in masks}
    legends = {directory: find_legend(directory) for directory in set(map(dirname, stems))}

    def read_mask_file(file: str) -> ImageAnnotations:
        image_annotations, legend, instances = (
            ImageAnnotations(file, stem=stems[file], is_from_mask=True),
            legends[dirname(file)],
            None,
        )
        with capture_label_errors(image_annotations, diagnostics):
            content = read_bytes(file_index.root / file)
            if file in instance_files:
                instances = decode_mask_values(read_bytes(file_index.root / instance_files[file]))
            read_mask(content, image_annotations, None if get_class_mask_name(file) else legend, diagnostics, instances)
            if get_class_mask_name(file):  # an instance mask: its values are instance IDs, not classes
                image_annotations.annotations = [
                    annotation._replace(class_name=UNNAMED_CLASS) for annotation in image_annotations.annotations
                ]
        return image_annotations

    labels = list(map_in_threads(read_mask_file, sorted(stems)))
    image_directories = {file: dirname([*image_index.find_by_stem(stem, file), ""][0]) for file, stem in stems.items()}
    class_by_directory = infer_directory_classes(file_index, {*legends, *image_directories.values()}, params)
    # A directory whose masks are mostly empty is a part's views or a batch, not a class.
    nonempty_counts = Counter(dirname(label.source) for label in labels if label.annotations)
    for directory, mask_count in Counter(map(dirname, stems)).items():
        if mask_count >= _MIN_MASK_COUNT and nonempty_counts[directory] < mask_count / 2:
            class_by_directory[directory] = None
    for label in labels:
        legend = legends[dirname(label.source)]
        if name := class_by_directory[dirname(label.source)] or class_by_directory[image_directories[label.source]]:
            legend_classes = legend.classes if legend else []
            label.annotations = [
                annotation if annotation.class_name in legend_classes else annotation._replace(class_name=name)
                for annotation in label.annotations
            ]
    _check_implied_backgrounds(
        legends.values(),
        {annotation.class_name for label in labels for annotation in label.annotations},
        diagnostics,
    )
    _check_serial_directories(set(image_directories.values()), diagnostics)
    return labels


def _check_implied_backgrounds(
    legends: Iterable[MaskLegend | None], used_classes: set[str], diagnostics: Diagnostics
) -> None:
    """Detect a class list whose first name is the background: every class is off by one, and the last is unused."""
    for legend in legends:
        if (
            legend
            and legend.has_implied_background
            and used_classes & set(legend.classes)
            and legend.classes[-1] not in used_classes
        ):
            add_diagnostic = diagnostics.add_error if legend.classes[0].lower() == "void" else diagnostics.add_warning
            add_diagnostic(
                legend.source,
                f"no mask has {legend.classes[-1]!r}, so {legend.classes[0]!r} may be the background, not the value 1",
                "Make `background` the first line, above the classes.",
            )


def _check_serial_directories(directories: set[str], diagnostics: Diagnostics) -> None:
    if len(names := sorted(find_serial_names(get_directory_names(directories)))) > 1:
        diagnostics.add_warning(
            "",
            f"the directories {names[0]} to {names[-1]} are numbered, so their names are not used as classes",
            "If each contains the views of one part, keep them in one split with `data.group_pattern: '(.*)/'`.",
        )
