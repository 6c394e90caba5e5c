"""Benchmark the data stages: near-duplicate accuracy, the run time of `check`, and time and memory scaling.

    python benchmarks/data.py [DATASET]... [--photos 2000 20000] [--large 300]

Each DATASET needs a split.csv with a `group` column, the ground truth for the groups predicted from pixels alone.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from castscan.dataset.loading.image_scan import map_in_threads
from castscan.dataset.loading.reader import read_dataset
from castscan.params.data import DataParams

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
STAGES = ("ingest", "denoise", "annotate_convert", "augment", "split")
CHECK_COMMAND = (sys.executable, "-m", "castscan.cli", "check")


def measure_command(command: Iterable[object], directory: Path) -> tuple[float, float]:
    """Return the wall time in seconds and the peak memory in GB."""
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "TMPDIR": str(directory)}
    start_time = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), cwd=directory, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{process.args!r} failed")
    return time.perf_counter() - start_time, usage.ru_maxrss / 2**20


def count_pairs(groups: Iterable[object]) -> int:
    return sum(count * (count - 1) // 2 for count in Counter(groups).values())


def score_groups(dataset_directory: Path, working_directory: Path) -> None:
    dataset = read_dataset(dataset_directory, DataParams())
    (working_directory / "images").mkdir()
    true_groups = {}
    for sample, index in zip(dataset.samples, np.random.default_rng(0).permutation(len(dataset.samples)), strict=True):
        true_groups[f"{index}.jpg"] = sample.group
        (working_directory / f"images/{index}.jpg").write_bytes(dataset.get_path(sample).read_bytes())
    result = subprocess.run(
        [*CHECK_COMMAND, "images", "--json", "--sheet", "sheet.jpg"], cwd=working_directory, capture_output=True
    )
    report = json.loads(result.stdout)
    predicted_groups = report["groups"]
    correct_pair_count = count_pairs((true_groups[file], predicted_groups[file]) for file in true_groups)
    duplicate_files = {file for files in report["copies"] for file in files}
    linked_files = duplicate_files.union(*report["overlaps"])
    seconds, _ = measure_command([*CHECK_COMMAND, dataset_directory.resolve()], working_directory)
    print(
        f"{dataset_directory.name}: pair recall {correct_pair_count / max(1, count_pairs(true_groups.values())):.3f}, "
        f"precision {correct_pair_count / max(1, count_pairs(predicted_groups.values())):.3f}; "
        f"{len(duplicate_files) / len(true_groups):.1%} of {len(true_groups)} images grouped, "
        f"{len(linked_files) / len(true_groups):.1%} with overlaps; check takes {seconds:.1f} s"
    )


def write_synthetic_parts(directory: Path, image_count: int, image_size: tuple[int, int]) -> None:
    """Write parts of one design. This is the worst case: every pair aligns, so each needs a texture comparison."""
    directory.mkdir()
    template = cv2.circle(np.full((200, 200), 60, np.float32), (100, 100), 80, (170,), -1)
    template = cv2.GaussianBlur(cv2.circle(template, (100, 100), 25, (50,), -1), (0, 0), 1)
    (directory / "classes.txt").write_text("pit\n")

    def write_part(index: int) -> None:
        rng = np.random.default_rng(index)
        pixels = template + 20 * cv2.GaussianBlur(rng.standard_normal((200, 200), np.float32), (0, 0), 1)
        x, y = rng.integers(50, 150, 2).tolist()
        pixels = cv2.circle(pixels, (x, y), 4, (30,), -1).clip(0, 255).astype(np.uint8)
        cv2.imwrite(str(directory / f"{index}.jpg"), cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR), image_size))
        (directory / f"{index}.txt").write_text(f"0 {x / 200} {y / 200} 0.04 0.04\n")

    list(map_in_threads(write_part, range(image_count)))


def time_stages(image_count: int, image_size: tuple[int, int]) -> float:
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_synthetic_parts(directory / "raw", image_count, image_size)
        (directory / "params.yaml").write_text("datasets: {source: raw}\n")
        measurements = {
            stage: measure_command([sys.executable, "-m", f"stages.{stage}", "source"], directory) for stage in STAGES
        }
    total_seconds, peak_memory = (
        sum(seconds for seconds, _ in measurements.values()),
        max(memory for _, memory in measurements.values()),
    )
    breakdown = ", ".join(f"{stage} {seconds:.1f}" for stage, (seconds, _) in measurements.items())
    print(
        f"{image_count} images of {image_size[0]} x {image_size[1]}: {total_seconds:.1f} s ({breakdown}); "
        f"peak {peak_memory:.2f} GB (target: under 2)"
    )
    return total_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="*", type=Path)
    parser.add_argument(
        "--photos", dest="image_counts", nargs="*", type=int, default=[2000, 20_000], help="counts of small images"
    )
    parser.add_argument("--large", dest="large_image_count", type=int, default=300, help="count of 18-megapixel images")
    arguments = parser.parse_args()
    for dataset_directory in arguments.datasets:
        with TemporaryDirectory() as temporary_directory:
            score_groups(dataset_directory, Path(temporary_directory))
    if arguments.datasets:
        print("Targets: impeller 0.95 and 0.90; tiles 0.90 and 0.90; neu under 3% grouped, and check within 10 s")
    durations = [time_stages(image_count, (200, 200)) for image_count in arguments.image_counts]
    if durations[1:]:
        print(f"Time grew {durations[-1] / durations[0]:.1f} times (target: at most 12 for 10 times the images)")
    if arguments.large_image_count:
        time_stages(arguments.large_image_count, (5184, 3456))


if __name__ == "__main__":
    main()
