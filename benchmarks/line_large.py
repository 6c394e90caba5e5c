"""Large images, built as mosaics of the test images."""

import re
import statistics
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from pathlib import Path
from unittest.mock import patch

import PIL.Image

import castscan
from benchmarks.line_timing import print_metric, start_isolated_process, time_calls
from castscan.dataset.manifest import Dataset, Sample
from castscan.evaluation.average_precision import compute_map50
from castscan.evaluation.comparison import predict_dataset
from castscan.inference.detection.tiling import MAX_TILE_SIZE, TiledInference
from castscan.structures.defects import Defects

MOSAIC_SIZE = (2592, 1728)


def time_large_images(model_directory: Path, dataset: Dataset, temporary_directory: Path) -> None:
    small, _ = _build_mosaic(dataset, MOSAIC_SIZE)
    large, _ = _build_mosaic(dataset, (5184, 3456))
    cases = {
        "5184x3456 at half size": (small.resize(large.size), 0.5, 0.82),
        "2592x1728 at the model's scale": (small, 1, 0.7),
        "5184x3456 at the model's scale": (large, 1, None),
    }
    medians = []
    for name, (image, scale_factor, limit) in cases.items():
        image.save(image_path := temporary_directory / "large.jpg", quality=92)
        with start_isolated_process() as process:
            durations, megabytes = process.submit(_time_inspection, model_directory, image_path, scale_factor).result()
        medians.append(statistics.median(durations[3:]))
        print_metric(f"{name}, s", medians[-1], maximum=limit)
        print_metric("  the first image, s", durations[0])
        print_metric("  peak memory, MB", megabytes, maximum=1000)
    print_metric("time for four times the pixels", medians[2] / medians[1], maximum=5)


def compare_tiles(model_directory: Path, dataset: Dataset, temporary_directory: Path) -> None:
    inspector, mosaics = castscan.load(model_directory, "cpu"), []
    for start_index in range(0, len(dataset.samples), 15):
        image, defects = _build_mosaic(
            replace(dataset, samples=dataset.samples[start_index:] + dataset.samples[:start_index]), MOSAIC_SIZE
        )
        image.save(temporary_directory / f"{start_index}.bmp")
        mosaics.append(Sample(f"{start_index}.bmp", *MOSAIC_SIZE, defects))
    for name, test_dataset, tile_size in (
        ("2592x1728 mosaics", replace(dataset, root=temporary_directory, samples=tuple(mosaics)), MAX_TILE_SIZE),
        ("test images", dataset, 384),
    ):
        scores = []
        for side in (max(MOSAIC_SIZE) * 8, tile_size):
            with patch(
                "castscan.inference.detection.multiscale.TiledInference", partial(TiledInference, max_tile_size=side)
            ):
                scores.append(compute_map50(test_dataset, predict_dataset(inspector, test_dataset)))
        print_metric(
            f"mAP50 of {name}, whole ({scores[0]:.3f}) and in {tile_size} px tiles: gap",
            abs(scores[0] - scores[1]),
            maximum=0.01,
        )


def _build_mosaic(dataset: Dataset, size: tuple[int, int]) -> tuple[PIL.Image.Image, Defects]:
    canvas, side, defects = PIL.Image.new("RGB", size), dataset.samples[0].width, []
    offsets = product(range(0, size[0], side), range(0, size[1], side))
    for (x, y), sample in zip(offsets, cycle(dataset.samples)):
        canvas.paste(PIL.Image.open(dataset.get_path(sample)), (x, y))
        shifted = Defects.from_arrays(sample.defects.boxes + [x, y] * 2, sample.defects.labels)
        defects.append(shifted[(shifted.boxes[:, 2:] <= size).all(1)])
    return canvas, Defects.concatenate(defects)


def _time_inspection(model_directory: Path, image_path: Path, scale_factor: float) -> tuple[list[float], float]:
    loaded = castscan.load(model_directory, "cpu")
    card = loaded.card
    # Input validation would fail on the new size, and skip the checks that a model for such images runs.
    validator = card.input_validator and card.input_validator.model_copy(
        update={"image_size": None, "scale": card.input_validator.scale * scale_factor}
    )
    plan = card.plan.model_copy(update={"scale": card.plan.scale * scale_factor})
    inspector = loaded.replace_card(plan=plan, input_validator=validator)

    def inspect_image(path: Path) -> None:
        assert inspector.inspect(path)["verdict"] != "error"

    durations = time_calls(inspect_image, [image_path] * 8)
    return durations, int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
