from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.datasets import PIT, SCAR, build_voc_xml, generate_surface, write_files

from castscan.dataset.conversion.labels import convert_labels
from castscan.dataset.ingest import ingest_dataset
from castscan.dataset.manifest import Dataset, Sample
from castscan.dataset.prepared import list_ingested_images, load_prepared_dataset
from castscan.dataset.splitting import split_prepared_dataset
from castscan.dataset.splitting.assignment import assign_splits
from castscan.dataset.splitting.registry import SplitRegistry
from castscan.errors import CastscanError
from castscan.params.data import DataParams
from castscan.params.split import SplitParams
from castscan.paths import PreparedPaths
from castscan.structures.defects import Defects


def make_sample(index, labels=(0,), group=None, **fields):
    defects = Defects.from_arrays([(0, 0, 9, 9)] * len(labels), labels)
    return Sample(f"{index}.jpg", 9, 9, defects, f"{index:016x}", str(index if group is None else group), **fields)


def make_dataset(samples):
    return Dataset(Path(), ("a", "b", "c"), tuple(samples))


def compute_splits(samples, **params):
    return assign_splits(make_dataset(samples), SplitParams(**params), {}).splits


def make_random_samples(rng, indices, group_count, predefined_probability=0.0):
    return [
        make_sample(
            index,
            rng.integers(0, 3, rng.integers(3)),
            rng.integers(group_count),
            split=str(rng.choice(["train", "val", "test"])) if rng.random() < predefined_probability else None,
            is_pseudo_labeled=rng.random() < predefined_probability / 4,
        )
        for index in indices
    ]


def assert_no_leak(samples, splits):
    splits_by_group = defaultdict(set)
    for sample in samples:
        if sample.file in splits:
            splits_by_group[sample.group].add(splits[sample.file])
            assert not sample.is_pseudo_labeled or splits[sample.file] == "train"
    assert max(map(len, splits_by_group.values())) == 1


@pytest.mark.parametrize("seed", range(40))
def test_no_group_crosses_splits(seed):
    rng = np.random.default_rng(seed)
    samples = make_random_samples(rng, range(rng.integers(5, 120)), rng.integers(2, 60), seed % 4 / 3)
    splits = compute_splits(samples, seed=seed)
    assert_no_leak(samples, splits)
    if seed % 4 == 0:
        assert len(splits) == len(samples)


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("predefined_split", [None, "train"])
def test_dataset_edits_never_reassign_registered_images(tmp_path, seed, predefined_split):
    rng, params, first_split_by_digest = np.random.default_rng(seed), SplitParams(), {}
    samples = []
    for step in range(5):
        samples += [
            replace(sample, split=predefined_split)
            for sample in make_random_samples(rng, range(step * 30, step * 30 + 30), 90)
        ]
        current_samples = [sample for sample in samples if rng.random() < 0.85]
        # Every label changes, files are renamed, and a few images change their group.
        current_samples = [
            replace(sample, defects=make_sample(0, rng.integers(0, 3, 2)).defects, file=f"{step}/{sample.file}")
            for sample in current_samples
        ]
        current_samples = [
            replace(sample, group=str(rng.integers(90))) if rng.random() < 0.05 else sample
            for sample in current_samples
        ]
        registry = SplitRegistry(tmp_path / "registry.csv", params)
        assignment = assign_splits(
            make_dataset(current_samples), params, registry.get_previous_splits(make_dataset(current_samples))
        )
        registry.save(make_dataset(current_samples), assignment.all_splits)
        assert_no_leak(current_samples, assignment.splits)
        for sample in current_samples:
            assert (
                first_split_by_digest.setdefault(sample.digest, assignment.all_splits[sample.file])
                == assignment.all_splits[sample.file]
            )


def test_classes_follow_fractions_and_rare_class_is_in_every_split():
    labels = [(0,)] * 100 + [(1,)] * 20 + [(0, 2)] * 3 + [()] * 50
    splits = compute_splits(
        [make_sample(index, image_labels) for index, image_labels in enumerate(labels)],
        val_fraction=0.1,
        test_fraction=0.3,
    )
    counts = Counter((image_labels, splits[f"{index}.jpg"]) for index, image_labels in enumerate(labels))
    table = {
        image_labels: [counts[image_labels, split] for split in ("train", "val", "test")] for image_labels in labels
    }
    assert np.allclose(table.pop((0,)), [60, 10, 30], atol=1)
    assert table == {(1,): [12, 2, 6], (0, 2): [1, 1, 1], (): [30, 5, 15]}


def test_assignment_depends_on_seed_not_sample_order():
    samples = [make_sample(index) for index in range(40)]
    assert compute_splits(samples) == compute_splits(samples[::-1]) != compute_splits(samples, seed=1)


def test_group_crossing_predefined_splits_loses_train_images():
    splits_and_groups = [("train", 0), ("test", 0), ("train", 1), ("val", 2), (None, 0)]
    assignment = assign_splits(
        make_dataset(
            make_sample(index, group=group, split=split) for index, (split, group) in enumerate(splits_and_groups)
        ),
        SplitParams(),
        {},
    )
    assert assignment.splits == {"1.jpg": "test", "2.jpg": "train", "3.jpg": "val", "4.jpg": "test"}
    assert assignment.exclusion_reasons == {"0.jpg": "in train, while its group is in test"}


@pytest.mark.parametrize(("predefined_split", "missing_split"), [("test", "val"), ("val", "test")])
@pytest.mark.parametrize("remaining_split", ["train", None])
def test_missing_predefined_split_is_taken_from_train(predefined_split, missing_split, remaining_split):
    splits = compute_splits(
        [make_sample(index, split=remaining_split if index < 40 else predefined_split) for index in range(45)]
    )
    assert Counter(splits[f"{index}.jpg"] for index in range(40)) == {"train": 30, missing_split: 10}
    assert {splits[f"{index}.jpg"] for index in range(40, 45)} == {predefined_split}


def test_predefined_train_without_defects_is_reassigned():
    samples = [make_sample(index, (), split="train") for index in range(10)] + [
        make_sample(index, split="test") for index in range(10, 20)
    ]
    splits = compute_splits(samples)
    assert Counter(splits[sample.file] for sample in samples[10:]) == {"train": 6, "val": 2, "test": 2}


def test_image_level_labels_are_excluded_from_train_only():
    splits = compute_splits([make_sample(index, (), has_image_level_label=True) for index in range(10)])
    assert Counter(splits.values()) == {"val": 2, "test": 2}


def run_stages(root, **split_params):
    prepared = PreparedPaths("source", root / "prepared")
    ingest_dataset(root / "raw", prepared.ingest, DataParams())
    convert_labels(root / "raw", prepared, DataParams())
    split_prepared_dataset(prepared, root / "split.csv", SplitParams(**split_params))
    return load_prepared_dataset(prepared)


def build_labeled_files(indices):
    images = {f"{index}.png": generate_surface(index) for index in indices}
    return images | {f"{index}.xml": build_voc_xml((PIT, SCAR)[index % 2]) for index in indices}


def get_splits_by_file(dataset):
    return {sample.file: sample.split for sample in dataset.samples}


def test_stages_copy_images_group_duplicates_and_persist_splits(tmp_path):
    write_files(tmp_path / "raw", build_labeled_files(range(15)))
    before = run_stages(tmp_path)
    for path, _ in list_ingested_images(PreparedPaths("source", tmp_path / "prepared")):
        assert path.read_bytes() == (tmp_path / "raw" / path.name).read_bytes()
    assert (
        run_stages(tmp_path).select_split("test").compute_fingerprint()
        == before.select_split("test").compute_fingerprint()
    )

    test_file = before.select_split("test").samples[0].file
    duplicate_files = {
        "copy.jpg": generate_surface(int(Path(test_file).stem))[::-1],
        "copy.xml": build_voc_xml(PIT),
        "3.xml": build_voc_xml(),
    }
    write_files(tmp_path / "raw", build_labeled_files(range(15, 25)) | duplicate_files)
    after = run_stages(tmp_path)
    assert get_splits_by_file(after).items() >= (get_splits_by_file(before) | {"copy.jpg": "test"}).items()
    assert after.select_split("test").compute_fingerprint() != before.select_split("test").compute_fingerprint()
    assert get_splits_by_file(run_stages(tmp_path, seed=1)) != get_splits_by_file(after)


def test_too_few_parts_raises_error(tmp_path):
    write_files(tmp_path / "raw", build_labeled_files(range(2)))
    with pytest.raises(CastscanError, match="2 separate parts"):
        run_stages(tmp_path)


def test_ingest_reports_image_and_label_errors_together(tmp_path):
    write_files(tmp_path / "raw", build_labeled_files(range(3)) | {"0.png": b"?", "1.xml": "<"})
    with pytest.raises(CastscanError, match=r"(?s)0\.png.*1\.xml"):
        run_stages(tmp_path)


def test_merge_conflict_in_registry_raises_error(tmp_path):
    (tmp_path / "registry.csv").write_text("photo,split,file\n<<<<<<< HEAD\n")
    with pytest.raises(CastscanError, match="line 2"):
        SplitRegistry(tmp_path / "registry.csv", SplitParams())
