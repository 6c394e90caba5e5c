"""Measure data leakage: score one model on a group split, and on a random split made after augmentation.

    python benchmarks/leakage.py DATASET [--detector NAME] [--seeds N] [--set KEY=VALUE]...

Both arms use the same recipe and the same number of augmented images. The pipeline has no option that leaks.
"""

import argparse
import hashlib
import sys
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image as PilImage

from castscan.dataset.loading.reader import read_dataset
from castscan.dataset.manifest import Dataset, Sample
from castscan.errors import CastscanError
from castscan.evaluation.scorecard import ScoredModel, score_model
from castscan.loading import load
from castscan.params import Params
from castscan.params.section import DETECTORS, DetectorName
from castscan.project.create import build_project_params
from castscan.project.studies.table import study_table
from castscan.training.job import train_model
from castscan.transforms.augmentation import Augmentation, sample_augmentations
from castscan.transforms.warping import augment_whole_image

AUGMENTATION_COUNT = 8  # the turbocharger study augmented 304 images to 2,672


def write_augmented_images(dataset: Dataset, params: Params, output_directory: Path) -> list[list[Sample]]:
    """Return one list per source image: the original sample, then its augmented samples."""
    samples_by_source = []
    for source_index, sample in enumerate(dataset.samples):
        pixels, source_samples = dataset.read_image(sample).pixels, []
        source_digest = hashlib.sha256(pixels).hexdigest()
        augmentations: list[Augmentation] = sample_augmentations(
            source_digest, params.augment.model_copy(update={"augmentation_count": AUGMENTATION_COUNT}), params.seed
        )
        outputs = [
            (pixels, sample.defects),
            *(augment_whole_image(pixels, sample.defects, augmentation) for augmentation in augmentations),
        ]
        for output_index, (image, defects) in enumerate(outputs):
            file, (height, width) = f"{source_index}-{output_index}.png", image.shape[:2]
            PilImage.fromarray(image).save(output_directory / file, compress_level=1)
            digest = hashlib.sha256(image).hexdigest()
            source_samples.append(
                replace(sample, file=file, width=width, height=height, defects=defects, digest=digest)
            )
        samples_by_source.append(source_samples)
    return samples_by_source


def split_by_group(samples_by_source: list[list[Sample]]) -> list[Sample]:
    """Split as the pipeline does: only train keeps its augmented samples."""
    return [
        sample for samples in samples_by_source for sample in (samples if samples[0].split == "train" else samples[:1])
    ]


def split_randomly(samples_by_source: list[list[Sample]], seed: int) -> list[Sample]:
    """Sample splits of the same sizes as `split_by_group`, uniformly from the original and augmented samples."""
    all_samples = [sample for samples in samples_by_source for sample in samples]
    order = np.random.default_rng(seed).permutation(len(all_samples))
    return [
        replace(all_samples[index], split=reference.split)
        for index, reference in zip(order, split_by_group(samples_by_source), strict=False)
    ]


def run_leakage_study(dataset: Dataset, params: Params, detector: DetectorName, seeds: Sequence[int]) -> str:
    """Return the result table. Every sample of `dataset` must have a group and a split."""
    runs: dict[str, list[ScoredModel]] = {}
    with TemporaryDirectory() as directory, chdir(directory):
        samples_by_source = write_augmented_images(dataset, params, Path(directory))
        arms = {
            "by group": split_by_group(samples_by_source),
            "random, after augmenting": split_randomly(samples_by_source, params.split.seed),
        }
        for arm, samples in arms.items():
            arm_dataset = replace(dataset, root=Path(directory), samples=tuple(samples), pixel_range=None)
            test_dataset, model_directory = arm_dataset.select_split("test"), Path("model")
            for seed in seeds:
                seeded_params = params.model_copy(update={"seed": seed})
                train_model(detector, arm_dataset, {}, "none", seeded_params, model_directory, Path("logs"))
                inspector = load(model_directory)
                detections = [
                    inspector.detect_defects(test_dataset.get_path(sample)) for sample in test_dataset.samples
                ]
                runs.setdefault(arm, []).append(score_model(test_dataset, detections, params.evaluate))
    return study_table(runs, paired=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, help="labeled images with a split.csv, such as file,group,split")
    parser.add_argument("--detector", choices=DETECTORS, default="pinpoint")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="overrides the quick preset")
    arguments = parser.parse_args()
    try:
        params = Params.model_validate(build_project_params(["source"], None, arguments.set))
        dataset = read_dataset(arguments.dataset.resolve(), params.data)
        if not all(sample.split for sample in dataset.samples):
            raise CastscanError(f"{arguments.dataset} needs a split.csv with each image's group and split.")
        print(run_leakage_study(dataset, params, arguments.detector, range(arguments.seeds)))
    except CastscanError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
