"""Accuracy against training time on one dataset, for ultralytics' trainer (the baseline) and then castscan.

    python benchmarks/learning.py DATASET OUT [--seconds 600] [--seeds 1] [--set KEY=VALUE]... [--peer-set KEY=VALUE]...

Writes OUT/learning.png and OUT/learning.json. With `--seconds 0` only castscan trains.
"""

import argparse
import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import timm
import torch
import yaml
from matplotlib.figure import Figure

from castscan.cpu import get_cpu_count
from castscan.dataset.conversion.converter import convert_dataset
from castscan.dataset.loading.reader import read_dataset
from castscan.dataset.manifest import Dataset
from castscan.errors import CastscanError
from castscan.evaluation.average_precision import compute_map50
from castscan.loading import load
from castscan.models.yolov5 import isolate_ultralytics_import
from castscan.params import Params
from castscan.params.section import DETECTORS, DetectorName
from castscan.project.create import build_project_params
from castscan.structures.defects import Defects
from castscan.training.job import train_model
from castscan.transforms.augmentation import build_augmentations

# ultralytics' defaults take one optimizer step per 64 images and warm up for three epochs, which is all of a short run.
BASELINE_SETTINGS = {
    "optimizer": "AdamW",
    "lr0": 1e-3,
    "batch": 4,
    "nbs": 4,
    "warmup_epochs": 0,
    "mosaic": 0,
    "val": False,
}
BASELINE_POINT_COUNT = 4


def build_baseline_config() -> dict[str, Any]:
    """Describe a ResNet-18 backbone with the neck and head of YOLOv8n."""
    backbone: list[Any] = [[-1, 1, "TorchVision", [512, "resnet18", None, True, 2, True]]]
    backbone += [[0, 1, "Index", [width, stage]] for stage, width in ((6, 128), (7, 256), (8, 512))]
    backbone += [[-1, 1, "SPPF", [256, 5]]]
    head: list[Any] = []
    for lateral_index, width, is_upsampling in ((2, 128, True), (1, 64, True), (7, 128, False), (4, 256, False)):
        resize_layer = ["nn.Upsample", [None, 2, "nearest"]] if is_upsampling else ["Conv", [width // 2, 3, 2]]
        head += [[-1, 1, *resize_layer], [[-1, lateral_index], 1, "Concat", [1]], [-1, 1, "C2f", [width]]]
    return {"nc": 1, "backbone": backbone, "head": [*head, [[10, 13, 16], 1, "Detect", ["nc"]]]}


def benchmark_baseline(
    dataset_directory: Path,
    test_dataset: Dataset,
    duration_seconds: float,
    checkpoint_path: str | None,
    overrides: dict[str, Any],
) -> Iterator[dict]:
    from ultralytics import YOLO, settings

    settings.update(mlflow=False, dvc=False, sync=False)
    convert_dataset(dataset_directory, Path("yolo"), "yolo", Params(), "none", 0)
    if not checkpoint_path:
        Path("peer.yaml").write_text(yaml.safe_dump(build_baseline_config()))
        initial_model, backbone = YOLO("peer.yaml"), timm.create_model("resnet18.a1_in1k", pretrained=True)
        initial_model.model.model[0].m.load_state_dict(torch.nn.Sequential(*list(backbone.children())[:8]).state_dict())
        initial_model.save(checkpoint_path := "peer.pt")
    image_size = np.median([max(sample.width, sample.height) for sample in test_dataset.samples])
    train_settings = {"imgsz": min(960, int(np.ceil(image_size / 32)) * 32), **BASELINE_SETTINGS, **overrides}
    model, snapshots = YOLO(checkpoint_path), []

    def save_snapshot(trainer: Any) -> None:
        snapshots.append((time.perf_counter() - start_time, trainer.last.with_name(f"snapshot{len(snapshots)}.pt")))
        snapshots[-1][1].write_bytes(trainer.last.read_bytes())

    # By default ultralytics leaves one CPU idle.
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(get_cpu_count()))
    model.add_callback("on_model_save", save_snapshot)
    start_time = time.perf_counter()
    model.train(
        data=Path("yolo/data.yaml").resolve(),
        time=duration_seconds / 3600,
        project=Path.cwd(),
        plots=False,
        **train_settings,
    )
    for elapsed_seconds, weights_path in snapshots[:: -max(1, len(snapshots) // BASELINE_POINT_COUNT)][::-1]:
        snapshot_model, detections = YOLO(weights_path), []
        for sample in test_dataset.samples:
            results = snapshot_model.predict(
                test_dataset.get_path(sample), conf=0.001, imgsz=train_settings["imgsz"], verbose=False
            )
            rows = results[0].boxes.data.cpu()
            detections.append(Defects.from_arrays(rows[:, :4], rows[:, 5], rows[:, 4]))
        yield {
            "trainer": "ultralytics",
            "seconds": round(elapsed_seconds, 1),
            "map50": round(compute_map50(test_dataset, detections), 3),
        }


def benchmark_castscan(
    dataset: Dataset, params: Params, detector_name: DetectorName, step_fraction: float, seed: int
) -> dict:
    recipe = params.get_recipe(detector_name)
    scaled_recipe = recipe.model_copy(update={"steps": max(1, round(recipe.steps * step_fraction))})
    params = params.model_copy(update={"seed": seed, detector_name: scaled_recipe})
    start_time = time.perf_counter()
    augmentations = build_augmentations(
        (sample.digest for sample in dataset.select_split("train").samples), params.augment, seed
    )
    filter_name = "none" if params.denoise.filter == "best" else params.denoise.filter
    train_model(detector_name, dataset, augmentations, filter_name, params, Path("model"), Path("logs"))
    elapsed_seconds = time.perf_counter() - start_time
    inspector, test_dataset = load(Path("model")), dataset.select_split("test")
    map50 = compute_map50(
        test_dataset, [inspector.detect_defects(test_dataset.get_path(sample)) for sample in test_dataset.samples]
    )
    return {
        "trainer": f"castscan {detector_name}",
        "seed": seed,
        "seconds": round(elapsed_seconds, 1),
        "map50": round(map50, 3),
    }


def plot_learning_curves(points: list[dict], title: str, output_path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for trainer in dict.fromkeys(point["trainer"] for point in points):
        curve = sorted((point["seconds"], point["map50"]) for point in points if point["trainer"] == trainer)
        axes.plot(*zip(*curve, strict=True), marker="o", label=trainer)
    axes.set(xlabel=f"training on {get_cpu_count()} cores, s", ylabel="test mAP50", title=title, xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(output_path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path, help="a directory of labeled images with a split.csv")
    parser.add_argument("output_directory", type=Path, metavar="out")
    parser.add_argument("--seconds", type=float, default=600, help="the baseline's training time")
    parser.add_argument("--peer", type=Path, help="the baseline's initial ultralytics checkpoint, such as yolo26n.pt")
    parser.add_argument("--peer-set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--detector", choices=DETECTORS, default="pinpoint")
    parser.add_argument("--preset", default="quick")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="overrides the preset")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument(
        "--shares", type=float, nargs="*", default=[0.15, 0.4], help="step fractions of shorter runs, for the curve"
    )
    arguments = parser.parse_args()
    dataset_directory, output_directory, baseline_checkpoint = (
        arguments.dataset.resolve(),
        arguments.output_directory.resolve(),
        arguments.peer and str(arguments.peer.resolve()),
    )
    os.environ["CASTSCAN_TRACKING"] = "off"
    logging.getLogger("castscan").addHandler(logging.StreamHandler())
    params = Params.model_validate(build_project_params(["source"], arguments.preset, arguments.set))
    dataset = read_dataset(dataset_directory, params.data)
    if not all(sample.split for sample in dataset.samples):
        raise CastscanError(f"{dataset_directory} needs a split.csv that gives each image's group and split.")
    points: list[dict] = []
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        if arguments.seconds:
            overrides = {
                key: yaml.safe_load(value) for key, value in (override.split("=") for override in arguments.peer_set)
            }
            with isolate_ultralytics_import():
                points += benchmark_baseline(
                    dataset_directory, dataset.select_split("test"), arguments.seconds, baseline_checkpoint, overrides
                )
        runs = [(fraction, 0) for fraction in arguments.shares] + [(1, seed) for seed in range(arguments.seeds)]
        points += [benchmark_castscan(dataset, params, arguments.detector, fraction, seed) for fraction, seed in runs]
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "learning.json").write_text(json.dumps(points, indent=2))
    plot_learning_curves(points, dataset_directory.name, output_directory / "learning.png")
    print(*map(json.dumps, points), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except CastscanError as error:
        sys.exit(f"error: {error}")
