"""A released model on the line: against YOLO26n, on large images, from a cold start and over HTTP.

    python -m benchmarks.line MODEL DATASET [peer] [large] [tiles] [start] [http] [soak]

MODEL is a release for DATASET, whose images are square JPEGs. Run it on an idle machine.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import line_http, line_large, line_peer
from benchmarks.line_timing import print_metric
from castscan.benchmark.hardware import describe_hardware
from castscan.dataset.loading.reader import read_dataset
from castscan.dataset.manifest import Dataset
from castscan.model_card import ModelCard
from castscan.params.data import DataParams


def time_cold_start(model_directory: Path, dataset: Dataset, _: Path) -> None:
    command, image_path = str(Path(sys.executable).with_name("castscan")), dataset.get_path(dataset.samples[0])
    for name, arguments, limit in (
        ("predict, one image", ["predict", model_directory, image_path], 1.5),
        ("--help", ["--help"], 0.3),
    ):
        durations = []
        for _repeat in range(7):
            start_time = time.perf_counter()
            subprocess.run([command, *arguments], check=True, capture_output=True)
            durations.append(time.perf_counter() - start_time)
        print_metric(f"castscan {name}, s", statistics.median(durations), maximum=limit)


BENCHMARKS = {
    "peer": line_peer.compare_with_peer,
    "large": line_large.time_large_images,
    "tiles": line_large.compare_tiles,
    "start": time_cold_start,
    "http": line_http.measure_throughput,
    "soak": line_http.run_soak_test,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("benchmarks", nargs="*", help=f"of {', '.join(BENCHMARKS)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.benchmarks) - set(BENCHMARKS):
        parser.error(f"unknown benchmark: {', '.join(unknown)}")
    card = ModelCard.read(arguments.model)
    dataset = read_dataset(arguments.dataset.resolve(), DataParams()).select_split("test")
    print(f"{card.detector} in {card.runtime}, {card.plan.level_count} level(s), on {describe_hardware('cpu')}")
    for name in arguments.benchmarks or BENCHMARKS:
        with TemporaryDirectory() as temporary_directory:
            BENCHMARKS[name](arguments.model.resolve(), dataset, Path(temporary_directory))


if __name__ == "__main__":
    main()
