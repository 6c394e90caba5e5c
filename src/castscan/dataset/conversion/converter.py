"""Export a dataset for other tools, optionally with a filter applied and augmentations rendered."""

import logging
from dataclasses import replace
from pathlib import Path
from posixpath import splitext

from PIL import Image as PilImage

from castscan.dataset.audit import audit_directory
from castscan.dataset.conversion.writer import IMAGE_LEVEL_DIRECTORY, LabelFormat, PathAllocator, write_labels
from castscan.dataset.loading.image_scan import map_in_threads
from castscan.dataset.loading.reader import read_dataset
from castscan.dataset.manifest import Dataset, Sample
from castscan.dataset.splitting.assignment import assign_splits
from castscan.errors import CastscanError
from castscan.files import write_atomically
from castscan.images import Pixels, is_portable_image, read_image, read_image_bytes
from castscan.params import Params
from castscan.params.denoise import FilterName
from castscan.text import format_count
from castscan.transforms.augmentation import sample_augmentations
from castscan.transforms.filters import apply_filter
from castscan.transforms.warping import augment_whole_image

logger = logging.getLogger(__name__)


def convert_dataset(
    input_directory: Path,
    output_directory: Path,
    label_format: LabelFormat,
    params: Params,
    filter_name: FilterName = "none",
    augmentation_count: int = 0,
) -> Dataset:
    output_directory = output_directory.resolve()
    if output_directory.is_relative_to(input_directory.resolve()):
        raise CastscanError(
            f"The output directory {output_directory} is inside the dataset, which castscan never modifies. "
            "Specify another directory."
        )
    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise CastscanError(
            f"The output directory {output_directory} already exists and is not empty. "
            "Specify a new directory, or remove this one first."
        )
    dataset = _read_input_dataset(
        input_directory, params, requires_splits=label_format == "yolo" or augmentation_count > 0
    )
    allocator = PathAllocator(dataset, label_format)
    stem_paths = [[allocator.allocate_stem_path(sample)] for sample in dataset.samples]
    for sample, sample_stem_paths in zip(dataset.samples, stem_paths, strict=True):
        if sample.split == "train" and not sample.has_image_level_label:
            sample_stem_paths += [
                allocator.allocate_stem_path(sample, f"_v{index}") for index in range(1, augmentation_count + 1)
            ]
    with write_atomically(output_directory) as temporary_directory:

        def run_job(job: tuple[Sample, list[str]]) -> list[Sample]:
            return _write_images(dataset, job[0], temporary_directory, job[1], label_format, filter_name, params)

        output_samples = [
            sample
            for job_samples in map_in_threads(run_job, zip(dataset.samples, stem_paths, strict=True))
            for sample in job_samples
        ]
        write_labels(replace(dataset, root=temporary_directory, samples=tuple(output_samples)), label_format)
    if image_level_count := sum(sample.has_image_level_label for sample in output_samples):
        logger.info(
            "Wrote %s with only an image-level label to %s/, without label files.",
            format_count(image_level_count, "defective image"),
            IMAGE_LEVEL_DIRECTORY,
        )
    return replace(dataset, root=output_directory, samples=tuple(output_samples), pixel_range=None)


def _read_input_dataset(directory: Path, params: Params, requires_splits: bool) -> Dataset:
    dataset = read_dataset(directory, params.data)
    if not requires_splits or all(sample.split for sample in dataset.samples):
        return dataset
    dataset = audit_directory(directory, params.data).dataset
    splits = assign_splits(dataset, params.split, {}).all_splits
    logger.info("Assigned the images without a split to train, val and test, keeping near-duplicates together.")
    samples = tuple(replace(sample, split=sample.split or splits[sample.file]) for sample in dataset.samples)
    return replace(dataset, samples=samples)


def _write_images(
    dataset: Dataset,
    sample: Sample,
    root: Path,
    stem_paths: list[str],
    label_format: LabelFormat,
    filter_name: FilterName,
    params: Params,
) -> list[Sample]:
    """Write the sample's image to `stem_paths[0]`, and one augmented image to each of `stem_paths[1:]`."""
    content, suffix = read_image_bytes(dataset.get_path(sample)), splitext(sample.file)[1]
    (root / stem_paths[0]).parent.mkdir(parents=True, exist_ok=True)
    can_copy_bytes = filter_name == "none" and is_portable_image(content)
    jpg_aliases = (".jpe", ".jfif", *((".jpeg", ".jpg") if label_format == "voc" else ()))  # VOC readers expect .jpg
    file = stem_paths[0] + (".png" if not can_copy_bytes else ".jpg" if suffix.lower() in jpg_aliases else suffix)
    output_samples = [replace(sample, file=file, group=sample.group or (sample.file if stem_paths[1:] else ""))]
    if can_copy_bytes:
        (root / file).write_bytes(content)
        if not stem_paths[1:]:
            return output_samples
    pixels = apply_filter(read_image(content, pixel_range=dataset.pixel_range).pixels, filter_name)
    if not can_copy_bytes:
        _save_image(pixels, root / file)
    augmentations = sample_augmentations(
        sample.digest, params.augment.model_copy(update={"augmentation_count": len(stem_paths) - 1}), params.seed
    )
    for stem_path, augmentation in zip(stem_paths[1:], augmentations, strict=True):
        augmented_pixels, defects = augment_whole_image(pixels, sample.defects, augmentation)
        _save_image(augmented_pixels, root / f"{stem_path}.jpg")
        height, width = augmented_pixels.shape[:2]
        output_samples.append(
            replace(output_samples[0], file=f"{stem_path}.jpg", width=width, height=height, defects=defects, digest="")
        )
    return output_samples


def _save_image(pixels: Pixels, path: Path) -> None:
    PilImage.fromarray(pixels).save(path, quality=95, compress_level=1)
