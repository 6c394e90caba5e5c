"""Benchmark every model on every device of `bench.devices`."""

import logging
import random
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from castscan.benchmark.batches import BenchmarkRow
from castscan.benchmark.local import time_local_model
from castscan.dataset.manifest import Dataset
from castscan.errors import CastscanError
from castscan.model_card import ModelCard
from castscan.params.bench import BenchDevice, BenchParams

logger = logging.getLogger(__name__)


class BenchmarkTarget(NamedTuple):
    model_directory: Path
    image_paths: Sequence[Path]
    calibration_paths: Sequence[Path] = ()

    @classmethod
    def from_dataset(cls, model_directory: Path, dataset: Dataset) -> Self:
        """Use the held-out images, shuffled with a fixed seed so that each batch is a representative sample."""
        train_paths = [dataset.get_path(sample) for sample in dataset.select_split("train").samples]
        held_out = [dataset.get_path(sample) for sample in dataset.samples if sample.split != "train"] or train_paths
        return cls(model_directory, random.Random(0).sample(held_out, len(held_out)), train_paths)


def benchmark_devices(targets: Mapping[str, BenchmarkTarget], params: BenchParams) -> dict[str, Any]:
    """Return the content of `bench.json`. If several `targets` have a remote's weights, the first one is named."""
    rows: list[BenchmarkRow] = []
    unavailable = []
    seconds_per_image: dict[str, float] = {}
    for device in params.devices:
        for name in [None] if device.url else targets:
            try:
                if name is None:
                    device_rows = _benchmark_remote(device, targets, params)
                else:
                    device_rows = [{"model": name} | row for row in _benchmark_local(device, targets[name], params)]
                    seconds_per_image.setdefault(
                        name, round(device_rows[0]["end_to_end_s"] / device_rows[0]["batch"], 6)
                    )
            except CastscanError as error:
                logger.info("%s is unavailable%s: %s", device.name, f" for {name}" if name else "", error)
                unavailable.append({"device": device.name, "model": name, "reason": str(error)})
                continue
            durations = ", ".join(f"{row['batch']} in {row['end_to_end_s'] * 1000:.0f} ms" for row in device_rows)
            logger.info("%s on %s (%s): %s", device_rows[0]["model"], device.name, device_rows[0]["runtime"], durations)
            rows += [{"device": device.name} | row for row in device_rows]
    return {"seconds_per_photo": seconds_per_image, "rows": rows, "absent": unavailable}


def _benchmark_remote(
    device: BenchDevice, targets: Mapping[str, BenchmarkTarget], params: BenchParams
) -> list[BenchmarkRow]:
    from castscan.benchmark.remote import time_remote_model

    model_directories = {name: target.model_directory for name, target in targets.items()}
    image_paths = {name: target.image_paths for name, target in targets.items()}
    return time_remote_model(device, model_directories, image_paths, params)


def _benchmark_local(device: BenchDevice, target: BenchmarkTarget, params: BenchParams) -> list[BenchmarkRow]:
    if device.runtime is None or device.runtime == ModelCard.read(target.model_directory).runtime:
        return time_local_model(target.model_directory, device.device, target.image_paths, params)
    from castscan.export.exporter import export_model

    with tempfile.TemporaryDirectory() as temporary_directory:
        export_directory = Path(temporary_directory, "model")
        export_model(target.model_directory, export_directory, device.runtime, target.calibration_paths)
        return time_local_model(export_directory, device.device, target.image_paths, params)
