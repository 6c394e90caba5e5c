"""Peak memory and step time of training on 300 synthetic 18-megapixel images, compared with small images.

    python benchmarks/training_memory.py [--photos 300]

The defects are small, so the plan keeps the images at full resolution. It needs about 6 GB of disk.
"""

import argparse
import json
import os
import resource
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from castscan.dataset.manifest import Dataset, Sample
from castscan.params import Params
from castscan.structures.defects import Defects
from castscan.training.job import train_model
from castscan.transforms.augmentation import build_augmentations


def measure_training(width: int, height: int, image_count: int) -> dict:
    rng = np.random.default_rng(0)
    pixels = cv2.resize(rng.integers(120, 200, (height // 4, width // 4), np.uint8), (width, height))
    corners = rng.integers(0, (width - 12, height - 12), (8, 2))
    for x, y in corners:
        pixels[y : y + 12, x : x + 12] //= 3
    defects = Defects.from_arrays(np.hstack([corners, corners + 12]), [0] * len(corners))
    with TemporaryDirectory(dir=".") as working_directory, chdir(working_directory):
        # All samples share one file, but each is still decoded and cached separately.
        cv2.imwrite("image.jpg", pixels)
        samples = tuple(
            Sample("image.jpg", width, height, defects, str(index), str(index), "train") for index in range(image_count)
        )
        params = Params.model_validate({"pinpoint": {"steps": 200}})
        augmentations = build_augmentations((sample.digest for sample in samples), params.augment, 0)
        train_model(
            "pinpoint", Dataset(Path(), ("hole",), samples), augmentations, "none", params, Path("model"), Path("logs")
        )
        timing = json.loads(Path("logs/timing.json").read_text())
    return timing | {"peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", dest="image_count", type=int, default=300)
    image_count = parser.parse_args().image_count
    os.environ["CASTSCAN_TRACKING"] = "off"
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        small_result, large_result = pool.map(measure_training, (512, 5184), (512, 3456), (image_count, image_count))
    print(f"512x512:   {small_result}\n5184x3456: {large_result}")
    print(
        f"peak {large_result['peak_gb']} GB (target: under 4); "
        f"step x{large_result['step_ms'] / small_result['step_ms']:.2f} (target: 1.5)"
    )


if __name__ == "__main__":
    main()
