"""Select the model to release, and the fastest export format that preserves its val mAP50."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from castscan.dataset.manifest import Dataset
from castscan.errors import CastscanError
from castscan.evaluation.average_precision import compute_map50
from castscan.evaluation.comparison import predict_dataset
from castscan.evaluation.results import Comparison
from castscan.export.exporter import export_model
from castscan.files import copy_directory, write_atomically
from castscan.loading import load
from castscan.model_card import ModelCard, Runtime

logger = logging.getLogger(__name__)

MAP50_TOLERANCE = 0.01
# On a small val split, one box that drops below IoU 0.5 exceeds MAP50_TOLERANCE, so INT8 is retried with other seeds.
MAX_CALIBRATION_ATTEMPTS = 3


def select_model(requested_detector: str, dataset_name: str, comparison: Comparison) -> str:
    """Return the name of the trained model that `release.detector` specifies."""
    model_name = (
        comparison.select_best_model() if requested_detector == "best" and comparison.models else requested_detector
    )
    if model_name not in comparison.models:
        hint = "Enable it" + (" and list it in transfer.detectors" if dataset_name == "target" else "")
        raise CastscanError(
            f"release.detector is {requested_detector}, but the models trained on the {dataset_name} dataset are: "
            f"{', '.join(comparison.models) or 'none'}. {hint}, or change release.detector."
        )
    return model_name


def export_fastest_format(
    model_directory: Path,
    trained_map50: float | None,
    dataset: Dataset,
    runtimes: Sequence[Runtime],
    output_directory: Path,
) -> None:
    """Write the first of `runtimes` that is accurate enough, or else a copy. Its card lists the attempts."""
    with write_atomically(output_directory) as temporary_directory:
        attempts = _try_runtimes(model_directory, trained_map50, dataset, runtimes, temporary_directory)
        card = ModelCard.read(temporary_directory)
        card.model_copy(update={"evaluated_formats": attempts}).save(temporary_directory)


def _try_runtimes(
    model_directory: Path,
    trained_map50: float | None,
    dataset: Dataset,
    runtimes: Sequence[Runtime],
    output_directory: Path,
) -> list[dict[str, Any]]:
    val = dataset.select_split("val")
    calibration_paths = [dataset.get_path(sample) for sample in dataset.select_split("train").samples]
    attempts: list[dict[str, Any]] = []
    for runtime in runtimes:
        is_quantized = runtime == "openvino-int8"
        try:
            if is_quantized and not trained_map50:
                raise CastscanError("val has no mAP50 against which to measure the quantization loss")
            for seed in range(MAX_CALIBRATION_ATTEMPTS if is_quantized else 1):
                export_model(model_directory, output_directory, runtime, calibration_paths, seed)
                map50 = compute_map50(val, predict_dataset(load(output_directory, "cpu"), val))
                attempts.append({"runtime": runtime, "val_map50": round(map50, 4), "trained_val_map50": trained_map50})
                logger.info("%s: val mAP50 %.3f (trained model: %.3f)", runtime, map50, trained_map50 or 0)
                if map50 >= (trained_map50 or 0) - MAP50_TOLERANCE:
                    return attempts
        except CastscanError as error:
            attempts.append({"runtime": runtime, "error": str(error)})
            logger.info("%s: %s", runtime, error)
        shutil.rmtree(output_directory, ignore_errors=True)
    copy_directory(model_directory, output_directory)
    return [*attempts, {"runtime": "torch", "val_map50": trained_map50, "trained_val_map50": trained_map50}]
