"""Every stage and command, on synthetic castings and on ten times as many.

    python -m benchmarks.commands [--photos 60]

Each training has 20 steps, so the result is mostly its overhead. `benchmarks.line` times the server.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.data import STAGES, measure_command
from castscan.params.section import DETECTORS

DATASET_PATH = "data/demo/source"
PIPELINE = (
    "demo_data",
    *(f"{stage} {dataset}" for dataset in ("source", "target") for stage in STAGES),
    "check_release",
    *(f"train {detector}" for detector in DETECTORS),
    *("transfer", "evaluate", "export", "train_anomaly", "predict", "release", "register"),
    *("postprocess", "device_bench", "report"),
)
COMMANDS = (
    f"check {DATASET_PATH}",
    f"init ../own --data {DATASET_PATH}",
    f"convert {DATASET_PATH} ../yolo --to yolo",
    "export models/transfer/pinpoint ../onnx --to onnx",
    f"predict models/release {DATASET_PATH} --db ../log.db",
    "export-db ../log.db ../log.csv --to csv",
    "export-db ../log.db ../coco --to coco",
)


def measure_commands(image_count: int) -> dict[str, tuple[float, float]]:
    castscan = (sys.executable, "-m", "castscan.cli")
    overrides = [f"demo.source_photos={image_count}", f"demo.target_photos={image_count}"]
    overrides += [f"{detector}.steps=20" for detector in DETECTORS]
    stages = {f"stage {stage}": (sys.executable, "-m", *f"stages.{stage}".split()) for stage in PIPELINE}
    commands = {f"castscan {command}": (*castscan, *command.split()) for command in COMMANDS}
    with TemporaryDirectory() as directory:
        measure_command(
            [*castscan, "init", "project", *(f"--set={override}" for override in overrides)], Path(directory)
        )
        return {
            name: measure_command(command, Path(directory, "project")) for name, command in (stages | commands).items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=int, default=60, help="the image count of each dataset in the smaller run")
    image_count = parser.parse_args().photos
    small, large = measure_commands(image_count), measure_commands(10 * image_count)
    print(f"{'':<70}{image_count:>6} images{10 * image_count:>9} images")
    for name in small:
        print(f"{name:<70}" + "  ".join("{:5.1f} s {:.2f} GB".format(*run[name]) for run in (small, large)))


if __name__ == "__main__":
    main()
