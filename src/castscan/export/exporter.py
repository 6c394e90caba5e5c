"""Export a trained model as a model directory for another runtime."""

import io
import shutil
from collections.abc import Sequence
from pathlib import Path

from castscan.errors import CastscanError
from castscan.files import write_atomically
from castscan.images import PixelRange
from castscan.inference.runtimes import disable_telemetry
from castscan.model_card import (
    ANOMALY_MODEL_FILENAME,
    CARD_FILENAME,
    ONNX_FILENAME,
    OPENVINO_FILENAME,
    TORCH_WEIGHTS_FILENAME,
    WEIGHTS_FILENAMES,
    ModelCard,
    Runtime,
)

MODEL_FILES = {CARD_FILENAME, ANOMALY_MODEL_FILENAME}.union(*WEIGHTS_FILENAMES.values())


def export_model(
    model_directory: Path,
    output_directory: Path,
    runtime: Runtime,
    calibration_paths: Sequence[Path] = (),
    seed: int = 0,
    pixel_range: PixelRange | None = None,
) -> None:
    """Convert the model to `runtime`, and copy the trained weights too, so that the result can be exported again.

    INT8 is calibrated on a sample of `calibration_paths` drawn with `seed`. Without any, an INT8 model is copied.
    """
    card = ModelCard.read(model_directory)
    _check_output_directory(model_directory, output_directory)
    if pixel_range:
        card = card.model_copy(update={"plan": card.plan.model_copy(update={"pixel_range": pixel_range})})
    is_converted = runtime != card.runtime or (runtime == "openvino-int8" and bool(calibration_paths))
    copied_files = {TORCH_WEIGHTS_FILENAME} | set(card.runtime_files).difference(
        WEIGHTS_FILENAMES[card.runtime] if is_converted else ()
    )
    for filename in sorted(copied_files):
        card.verify_file(model_directory, filename)
    if card.detector == "frcnn" and runtime != "torch":
        raise CastscanError(
            "Faster R-CNN can't be exported: its proposal count depends on the image. "
            f"It runs in torch, so use {model_directory} directly."
        )
    with write_atomically(output_directory.resolve()) as temporary_directory:
        temporary_directory.mkdir()
        for filename in copied_files:
            shutil.copyfile(model_directory / filename, temporary_directory / filename)
        if is_converted and runtime != "torch":
            _convert_model(model_directory, card, runtime, calibration_paths, seed, temporary_directory)
        (_build_export_card(card, runtime) if is_converted else card).save(temporary_directory)


def _check_output_directory(model_directory: Path, output_directory: Path) -> None:
    """Raise unless `output_directory` is absent, empty or a previous export."""
    if output_directory.resolve() == model_directory.resolve():
        raise CastscanError(f"{output_directory} is the input model's directory. Specify a new directory.")
    if not output_directory.exists() or (output_directory.is_dir() and not any(output_directory.iterdir())):
        return
    filenames = {path.name for path in output_directory.iterdir()} if output_directory.is_dir() else set()
    if not (filenames & {ONNX_FILENAME, OPENVINO_FILENAME} and CARD_FILENAME in filenames and filenames <= MODEL_FILES):
        raise CastscanError(
            f"{output_directory} exists and is not just an exported model, so it was not modified. "
            "Specify a new directory."
        )


def _convert_model(
    model_directory: Path,
    card: ModelCard,
    runtime: Runtime,
    calibration_paths: Sequence[Path],
    seed: int,
    output_directory: Path,
) -> None:
    from castscan.export.calibration import sample_calibration_crops
    from castscan.export.onnx import export_detector, verify_export

    crops = sample_calibration_crops(calibration_paths, card, seed) if runtime == "openvino-int8" else []
    onnx_export = export_detector(model_directory, card)
    if runtime == "onnx":
        (output_directory / ONNX_FILENAME).write_bytes(onnx_export.graph)
        verify_export(output_directory, runtime, onnx_export)
        return
    disable_telemetry()
    import openvino

    try:
        graph = openvino.convert_model(io.BytesIO(onnx_export.graph))
        openvino.save_model(graph, output_directory / OPENVINO_FILENAME, compress_to_fp16=False)
        verify_export(output_directory, "openvino", onnx_export)
        if crops:
            from castscan.export.quantization import quantize_graph

            openvino.save_model(
                quantize_graph(graph, crops, seed), output_directory / OPENVINO_FILENAME, compress_to_fp16=False
            )
    except RuntimeError as error:
        raise CastscanError(f"OpenVINO can't convert this network: {error}") from error


def _build_export_card(card: ModelCard, runtime: Runtime) -> ModelCard:
    """Clear `escape_bound` when converting to or from INT8: it holds only for the scores that set the threshold."""
    verdict = card.verdict
    if verdict.escape_bound is not None and "openvino-int8" in (runtime, card.runtime):
        statement = f"The threshold was set on another export ({card.runtime}), so this one's escape rate is not known."
        verdict = verdict.model_copy(update={"escape_bound": None, "missing_part_count": None, "statement": statement})
    return card.model_copy(update={"runtime": runtime, "verdict": verdict})
