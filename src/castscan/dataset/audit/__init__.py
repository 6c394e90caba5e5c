"""The dataset audit that `castscan check` prints and that the pipeline saves with the labels."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from castscan.dataset.audit.label_checks import check_labels
from castscan.dataset.diagnostics import Diagnostics, format_diagnostics
from castscan.dataset.duplicates.union_find import Duplicates, merge_groups
from castscan.dataset.loading.file_index import FileIndex
from castscan.dataset.loading.image_scan import ImageMetadata, scan_directory
from castscan.dataset.loading.reader import build_dataset
from castscan.dataset.manifest import Dataset
from castscan.params.data import DataParams
from castscan.text import escape_unprintable, format_count

_MAX_LINES_PER_HINT = 5


@dataclass(frozen=True)
class AuditReport:
    dataset: Dataset  # the usable images; their groups, which never cross a split, also merge the overlaps
    groups: dict[str, str]  # file -> group, for every readable image
    duplicates: list[list[str]]  # near-duplicate groups of two or more images, largest first
    overlaps: list[tuple[str, str]]
    diagnostics: Diagnostics

    @property
    def contact_sheet_groups(self) -> list[list[str]]:
        return [*self.duplicates, *map(list, self.overlaps)]

    def to_dict(self) -> dict[str, Any]:
        samples = self.dataset.samples
        return {
            "photos": len(self.groups),
            "labelled": sum(len(sample.defects) > 0 for sample in samples),
            "healthy": sum(not sample.is_defective for sample in samples),
            "unlocated": sum(sample.has_image_level_label for sample in samples),
            "synthetic": self.dataset.is_synthetic,
            "classes": _compute_class_statistics(self.dataset),
            "errors": [diagnostic.to_dict() for diagnostic in sorted(set(self.diagnostics.errors))],
            "findings": [diagnostic.to_dict() for diagnostic in sorted(set(self.diagnostics.warnings))],
            "copies": self.duplicates,
            "overlaps": self.overlaps,
            "groups": self.groups,
        }

    def to_text(self) -> str:
        """Format the counts and the warnings. Errors are omitted: `raise_on_errors` reports them in full."""
        report = self.to_dict()
        lines = [
            f"{format_count(report['photos'], 'synthetic image' if report['synthetic'] else 'image')} in "
            f"{format_count(len(set(self.groups.values())), 'group')}: {report['labelled']:,} with boxes, "
            f"{report['healthy']:,} normal, {report['unlocated']:,} defective with only an image-level label"
        ]
        if self.overlaps:
            lines.append(
                f"The split also keeps together {format_count(len(self.overlaps), 'pair')} of overlapping images."
            )
        if report["classes"]:
            width = max(5, *map(len, report["classes"]))
            lines.append(f"\n  {'class':<{width}}  boxes  images  groups  longest side in px: min, median, max")
            for name, row in report["classes"].items():
                counts = f"{row['boxes']:>5}  {row['photos']:>6}  {row['groups']:>6}"
                lines.append(
                    f"  {escape_unprintable(name):<{width}}  {counts}  "
                    f"{', '.join(f'{size:.0f}' for size in row['sides'])}"
                )
        if report["findings"]:
            lines += [
                f"\n{format_count(len(report['findings']), 'warning')}:",
                format_diagnostics(self.diagnostics.warnings, _MAX_LINES_PER_HINT),
            ]
        return "\n".join(lines)


def audit_directory(directory: Path, params: DataParams) -> AuditReport:
    # Local import: the pipeline's label stage imports this module, but reads duplicates from the ingest stage.
    from castscan.dataset.duplicates.grouping import find_duplicates

    diagnostics = Diagnostics()
    file_index, masks, scan = scan_directory(
        directory, diagnostics, bit_depth=params.bit_depth, include_thumbnails=True
    )
    report = audit_labels(file_index, masks, scan.images, find_duplicates(scan), params, diagnostics)
    return replace(report, dataset=replace(report.dataset, pixel_range=scan.pixel_range))


def audit_labels(
    file_index: FileIndex,
    masks: dict[str, str],
    images: list[ImageMetadata],
    duplicates: Duplicates,
    params: DataParams,
    diagnostics: Diagnostics,
) -> AuditReport:
    dataset, predefined_groups = build_dataset(file_index, masks, images, params, diagnostics)
    groups = merge_groups(duplicates.groups, predefined_groups, duplicates.overlaps)
    dataset = replace(dataset, samples=tuple(replace(sample, group=groups[sample.file]) for sample in dataset.samples))
    files_by_group = defaultdict(list)
    for file, group in duplicates.groups.items():
        files_by_group[group].append(file)
    duplicate_groups = sorted((files for files in files_by_group.values() if len(files) > 1), key=len, reverse=True)
    check_labels(dataset, duplicate_groups, duplicates.overlaps, diagnostics)
    return AuditReport(
        dataset, merge_groups(duplicates.groups, predefined_groups), duplicate_groups, duplicates.overlaps, diagnostics
    )


def _compute_class_statistics(dataset: Dataset) -> dict[str, dict[str, Any]]:
    box_lengths, groups = defaultdict(list), defaultdict(set)
    image_counts: Counter[int] = Counter()
    for sample in dataset.samples:
        labels = sample.defects.labels.tolist()
        image_counts.update(set(labels))
        for label, length in zip(labels, sample.defects.box_sizes.max(1).tolist(), strict=True):
            box_lengths[label].append(length)
            groups[label].add(sample.group)
    return {
        name: {
            "boxes": len(box_lengths[label]),
            "photos": image_counts[label],
            "groups": len(groups[label]),
            "sides": np.percentile(box_lengths[label], [0, 50, 100]).round(1).tolist(),
        }
        for label, name in enumerate(dataset.classes)
        if box_lengths[label]
    }
