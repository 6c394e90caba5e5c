"""Cross-validate pinpoint's verdict on a project's train and val parts. The test split is not read.

    python benchmarks/folds.py PROJECT [--repeats 2]

The project's data stages must have run. Its params.yaml supplies the recipe and the anomaly model; rules are ignored.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from castscan.dataset.manifest import Dataset
from castscan.evaluation.acceptance import score_parts
from castscan.evaluation.part_metrics import PartResult, compute_part_rates, get_group_id
from castscan.loading import load
from castscan.params import Params, load_params
from castscan.params.denoise import FilterName
from castscan.paths import PreparedPaths
from castscan.release.anomaly import write_anomaly_model
from castscan.release.calibration import calibrate_verdict
from castscan.release.predictions import assemble_model, build_prediction_table
from castscan.release.thresholds import THRESHOLD_MARGIN
from castscan.training.inputs import load_training_inputs
from castscan.training.job import train_model
from castscan.transforms.augmentation import build_augmentations

FOLD_COUNT, RESAMPLE_COUNT = 4, 300
CALIBRATION_PART_COUNT = 14  # defective parts per threshold calibration, as in a small val split
THRESHOLD_MARGINS = (THRESHOLD_MARGIN, 0.9, 0.7)

type Fold = list[list[PartResult]]  # for each held-out part, the results of the images that can represent it


def iter_folds(dataset: Dataset, seed: int) -> Iterator[Dataset]:
    """Yield stratified group folds, with the held-out parts as val."""
    samples = [sample for sample in dataset.samples if sample.split != "test"]
    labels: dict[str, set[int]] = defaultdict(set)
    for sample in samples:
        labels[get_group_id(sample)].update(sample.defects.labels.tolist())
    groups = sorted(np.random.default_rng(seed).permutation(sorted(labels)), key=lambda group: sorted(labels[group]))
    for fold_index in range(FOLD_COUNT):
        val_groups = set(groups[fold_index::FOLD_COUNT])
        fold_samples = (
            replace(sample, split="val" if get_group_id(sample) in val_groups else "train") for sample in samples
        )
        yield replace(dataset, samples=tuple(fold_samples))


def run_ablations(dataset: Dataset, filter_name: FilterName, params: Params) -> Iterator[tuple[str, Fold]]:
    """Score the held-out parts as released, without the anomaly model, and without baseline scores."""
    train, val, model_directory = dataset.select_split("train"), dataset.select_split("val"), Path("model")
    augmentations = build_augmentations((sample.digest for sample in train.samples), params.augment, params.seed)
    train_model("pinpoint", dataset, augmentations, filter_name, params, model_directory, Path("logs"))
    inspector = load(model_directory)
    table = build_prediction_table(inspector, dataset)
    verdict, _ = calibrate_verdict(table, dataset, {}, params.verdict.max_escape_rate)
    if backbone_name := params.verdict.anomaly_backbone:
        yield "without anomaly model", group_by_part(val, score_parts(val, table.select_predictions(val), verdict))
        write_anomaly_model(backbone_name, dataset, augmentations, inspector.card, Path("anomaly"))
        assemble_model(model_directory, Path("anomaly"), dataset, params.measure, Path("assembled"))
        table = build_prediction_table(load(Path("assembled")), dataset)
    for name, card in (
        ("as released", verdict),
        ("without baselines", verdict.model_copy(update={"baseline_scores": {}})),
    ):
        yield name, group_by_part(val, score_parts(val, table.select_predictions(val), card))


def group_by_part(val: Dataset, image_results: list[PartResult]) -> Fold:
    groups = defaultdict(list)
    for sample, result in zip(val.samples, image_results, strict=True):
        groups[get_group_id(sample)].append(result)
    return [[result for result in group if result.nonconforming_classes] or group for group in groups.values()]


def compute_metrics(folds: list[Fold], margin: float) -> np.ndarray:
    """Average ROC AUC, escape rate and false alarm rate over samples of each part's image and the calibration parts."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(RESAMPLE_COUNT):
        sampled_folds = [
            [fold[index][rng.integers(len(fold[index]))] for index in rng.permutation(len(fold))] for fold in folds
        ]
        auc = compute_part_rates([part for parts in sampled_folds for part in parts], 0, []).auc
        for parts in sampled_folds:
            calibration_parts = [part for part in parts if part.nonconforming_classes][:-1][:CALIBRATION_PART_COUNT]
            threshold = margin * min(part.score for part in calibration_parts)
            rates = compute_part_rates([part for part in parts if part not in calibration_parts], threshold, [])
            rows.append([auc, *(rate.count / (rate.total or np.nan) for rate in (rates.escapes, rates.false_alarms))])
    return np.nanmean(np.array(rows, float), axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("project", type=Path)
    parser.add_argument("--repeats", type=int, default=2, help="number of cross-validation runs, with different seeds")
    arguments = parser.parse_args()
    project_directory = arguments.project.resolve()
    os.environ["CASTSCAN_TRACKING"] = "off"
    params = load_params(project_directory / "params.yaml")
    dataset, _, filter_name = load_training_inputs(PreparedPaths("source", project_directory / "data/prepared"))
    results: dict[str, dict[int, list[Fold]]] = defaultdict(lambda: defaultdict(list))
    for seed in range(arguments.repeats):
        for fold in iter_folds(dataset, seed):
            with TemporaryDirectory() as directory, chdir(directory):
                for name, parts in run_ablations(fold, filter_name, params.model_copy(update={"seed": seed})):
                    results[name][seed].append(parts)
    print(f"{'':<22}{'margin':>7}{'ROC AUC':>9}{'escapes':>9}{'false alarms':>14}")
    for name, folds_by_seed in results.items():
        for margin in THRESHOLD_MARGINS:
            auc, escape_rate, false_alarm_rate = np.mean(
                [compute_metrics(folds, margin) for folds in folds_by_seed.values()], axis=0
            )
            print(f"{name:<22}{1 - margin:>7.0%}{auc:>9.3f}{escape_rate:>9.1%}{false_alarm_rate:>14.0%}")


if __name__ == "__main__":
    main()
