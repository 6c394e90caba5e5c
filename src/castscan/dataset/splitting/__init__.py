"""The split stage: assign splits, update the split registry, and log the excluded images."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from castscan.dataset.manifest import SPLITS, Dataset
from castscan.dataset.prepared import SPLITS_FILE, load_labeled_dataset
from castscan.dataset.splitting.assignment import assign_splits
from castscan.dataset.splitting.registry import SplitRegistry
from castscan.errors import CastscanError
from castscan.files import write_json
from castscan.params.split import SplitParams
from castscan.paths import PreparedPaths
from castscan.text import escape_unprintable, format_count

logger = logging.getLogger(__name__)


def split_prepared_dataset(prepared: PreparedPaths, registry_path: Path, params: SplitParams) -> Dataset:
    labeled_dataset = load_labeled_dataset(prepared)
    registry = SplitRegistry(registry_path, params)
    assignment = assign_splits(labeled_dataset, params, registry.get_previous_splits(labeled_dataset))
    splits = assignment.splits
    included_samples = (
        replace(sample, split=splits[sample.file]) for sample in labeled_dataset.samples if sample.file in splits
    )
    dataset = replace(labeled_dataset, samples=tuple(included_samples))
    if registry.is_reset:
        logger.info("The `split` parameters changed, so every group is reassigned. Earlier scores are not comparable.")
    for message in assignment.messages:
        logger.info("%s", message)
    for reason, count in Counter(assignment.exclusion_reasons.values()).items():
        files = [file for file, file_reason in assignment.exclusion_reasons.items() if file_reason == reason]
        logger.info(
            "Excluded %s %s: %s",
            format_count(count, "image"),
            reason,
            escape_unprintable(", ".join(files[:5])) + "..." * (count > 5),
        )
    summaries = {split: _summarize_split(dataset.select_split(split)) for split in SPLITS}
    for split, summary in summaries.items():
        logger.info(
            "%s: %s in %s", split, format_count(summary["photos"], "image"), format_count(summary["groups"], "group")
        )
        if missing_classes := [name for name in dataset.classes if name not in summary["boxes"]]:
            logger.info("  no box of %s", ", ".join(missing_classes))
    if empty_splits := [split for split in SPLITS if not summaries[split]["boxes"]]:
        part_count = len({sample.group for sample in labeled_dataset.samples if len(sample.defects)})
        raise CastscanError(
            f"{' and '.join(empty_splits)} would have no labeled defect: the dataset has "
            f"{format_count(part_count, 'separate part')} with boxes, and each split needs at least one. Label more "
            "parts. If the dataset's predefined split is the cause, set `split.keep_given: false`; if the split "
            f"registry is, delete {registry_path}."
        )
    write_json(
        prepared.split / SPLITS_FILE, {"summary": summaries, "left_out": assignment.exclusion_reasons, "splits": splits}
    )
    registry.save(labeled_dataset, assignment.all_splits)
    return dataset


def _summarize_split(subset: Dataset) -> dict[str, Any]:
    box_counts = Counter(subset.classes[label] for sample in subset.samples for label in sample.defects.labels)
    return {
        "photos": len(subset.samples),
        "groups": len({sample.group for sample in subset.samples}),
        "healthy": sum(not sample.is_defective for sample in subset.samples),
        "boxes": dict(sorted(box_counts.items())),
        "fingerprint": subset.compute_fingerprint(),
    }
