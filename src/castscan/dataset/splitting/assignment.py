"""Stratified group split into train, val and test that preserves predefined and previous assignments."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from castscan.dataset.manifest import SPLITS, Dataset, Sample, Split
from castscan.params.split import SplitParams

_NORMAL_STRATUM, _IMAGE_LEVEL_STRATUM = -1, -2  # non-negative strata are class indices


@dataclass
class SplitAssignment:
    all_splits: dict[str, Split] = field(default_factory=dict)  # by file, including the excluded images
    exclusion_reasons: dict[str, str] = field(default_factory=dict)  # by file
    messages: list[str] = field(default_factory=list)

    @property
    def splits(self) -> dict[str, Split]:
        return {file: split for file, split in sorted(self.all_splits.items()) if file not in self.exclusion_reasons}


def assign_splits(dataset: Dataset, params: SplitParams, previous_splits: Mapping[str, Split]) -> SplitAssignment:
    """Assign each image to a split. `previous_splits` maps a file to its split in earlier runs."""
    assignment = SplitAssignment()
    predefined_splits = _resolve_predefined_splits(dataset.samples, params, assignment)
    missing_splits = tuple(split for split in SPLITS[1:] if split not in predefined_splits.values())
    if predefined_splits and missing_splits:
        assignment.messages.append(
            f"The dataset has no predefined {' or '.join(missing_splits)} split, so it is taken from train."
        )
    groups = defaultdict(list)
    for sample in dataset.samples:
        groups[sample.group or sample.file].append(sample)
        predefined_split, previous_split = predefined_splits.get(sample.file), previous_splits.get(sample.file)
        if predefined_split == "train" and missing_splits:
            predefined_split = previous_split if previous_split in ("train", *missing_splits) else None
            previous_split = None
        if sample_split := predefined_split or previous_split:
            assignment.all_splits[sample.file] = sample_split
    stratifier = _GroupStratifier(params)
    unassigned_groups = []
    for members in groups.values():
        fixed_splits = [
            assignment.all_splits[sample.file] for sample in members if sample.file in assignment.all_splits
        ]
        if fixed_splits or any(sample.is_pseudo_labeled for sample in members):
            stratifier.add_group(members, max(fixed_splits, key=SPLITS.index, default="train"))
        else:
            unassigned_groups.append(members)
    stratifier.assign_groups(
        unassigned_groups,
        [
            ("train", *missing_splits) if any(member.file in predefined_splits for member in group) else SPLITS
            for group in unassigned_groups
        ],
    )
    for members, group_split in stratifier.assigned_groups:
        for sample in members:
            # An image that is predefined as train never moves into a predefined val or test split.
            is_train_only = predefined_splits.get(sample.file) == "train" and group_split not in missing_splits
            sample_split = assignment.all_splits.setdefault(sample.file, "train" if is_train_only else group_split)
            if reason := _get_exclusion_reason(sample, sample_split, group_split):
                assignment.exclusion_reasons[sample.file] = reason
    return assignment


def _resolve_predefined_splits(
    samples: Sequence[Sample], params: SplitParams, assignment: SplitAssignment
) -> dict[str, Split]:
    splits = {sample.file: sample.split for sample in samples if sample.split and params.use_predefined_splits}
    if splits and not any(len(sample.defects) and sample.split in ("train", None) for sample in samples):
        assignment.messages.append("The predefined train split has no labeled defect, so all images are reassigned.")
        return {}
    if splits and "train" not in splits.values():  # the dataset lists only its held-out images
        return {sample.file: sample.split or "train" for sample in samples}
    return splits


def _get_exclusion_reason(sample: Sample, sample_split: Split, group_split: Split) -> str | None:
    # These strings are stored as values in splits.json.
    if sample_split != group_split:
        return f"in {sample_split}, while its group is in {group_split}"
    if sample.is_pseudo_labeled and sample_split != "train":
        return f"in {sample_split}, but labelled by a model"
    if sample.has_image_level_label and sample_split == "train":
        return "in train, but defective with the place unknown"
    return None


class _GroupStratifier:
    """Iterative stratification: each group goes to the split in which its rarest class is most underrepresented."""

    def __init__(self, params: SplitParams) -> None:
        self._seed = params.seed
        self._fractions = {
            "train": 1 - params.val_fraction - params.test_fraction,
            "val": params.val_fraction,
            "test": params.test_fraction,
        }
        self._stratum_counts: dict[int, Counter[Split]] = defaultdict(Counter)
        self._group_counts: Counter[Split] = Counter()
        self.assigned_groups: list[tuple[list[Sample], Split]] = []

    def add_group(self, members: list[Sample], split: Split) -> None:
        self.assigned_groups.append((members, split))
        self._group_counts[split] += 1
        for stratum in _get_strata(members):
            self._stratum_counts[stratum][split] += 1

    def assign_groups(self, groups: list[list[Sample]], allowed_splits: list[tuple[Split, ...]]) -> None:
        strata_by_group = [_get_strata(members) for members in groups]
        frequencies = Counter(stratum for strata in strata_by_group for stratum in strata)
        rarest_strata = [min(sorted(strata), key=lambda stratum: frequencies[stratum]) for strata in strata_by_group]
        shuffle_keys = [
            hashlib.sha256(f"{self._seed} {min(sample.digest or sample.file for sample in group)}".encode()).digest()
            for group in groups
        ]
        for index in sorted(
            range(len(groups)), key=lambda i: (frequencies[rarest_strata[i]], rarest_strata[i], shuffle_keys[i])
        ):
            self.add_group(groups[index], self._select_split(rarest_strata[index], allowed_splits[index]))

    def _select_split(self, stratum: int, allowed_splits: tuple[Split, ...]) -> Split:
        counts = self._stratum_counts[stratum]
        # A class's first groups go to train, val and test, in that order; the rest follow the split fractions.
        if stratum >= 0 and (empty_splits := [split for split in allowed_splits if not counts[split]]):
            return empty_splits[0]
        return min(
            allowed_splits,
            key=lambda split: (
                round((counts[split] + 0.5) / self._fractions[split], 6),
                self._group_counts[split] / self._fractions[split],
            ),
        )


def _get_strata(members: list[Sample]) -> set[int]:
    labels = {label for sample in members for label in sample.defects.labels.tolist()}
    return labels or {
        _IMAGE_LEVEL_STRATUM if any(sample.has_image_level_label for sample in members) else _NORMAL_STRATUM
    }
