"""`castscan export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from castscan.cli.options import ModelArgument
from castscan.cli.project import require_training_extra
from castscan.errors import CastscanError


class ExportFormat(StrEnum):
    onnx = "onnx"
    openvino = "openvino"


def run_export(
    model_directory: ModelArgument,
    output_directory: Annotated[Path, typer.Argument(metavar="OUT", help="The model directory to write.")],
    export_format: Annotated[ExportFormat, typer.Option("--to", help="The runtime to export to.")],
    use_int8: Annotated[bool, typer.Option("--int8", help="Quantize to INT8; OpenVINO only.")] = False,
    image_directory: Annotated[
        Path | None,
        typer.Option(
            "--photos", metavar="DIR", help="Calibration images for --int8. Default: the project's training images."
        ),
    ] = None,
    bit_depth: Annotated[
        int | None, typer.Option(min=8, max=32, metavar="N", help="The bits that the camera's 16-bit images use.")
    ] = None,
) -> None:
    """Write a model directory that runs without torch."""
    if use_int8 and export_format is ExportFormat.onnx:
        raise CastscanError("--int8 is only for OpenVINO. Use --to openvino, or omit --int8.")
    if image_directory and not use_int8:
        raise CastscanError("--photos is only used to calibrate --int8.")

    require_training_extra()
    from castscan.export.calibration import find_training_images
    from castscan.export.exporter import export_model
    from castscan.images.discovery import iter_image_paths
    from castscan.images.pixel_range import get_bit_depth_range
    from castscan.model_card import ModelCard

    calibration_paths = []
    if image_directory:
        calibration_paths = (
            [Path(path) for path in iter_image_paths(image_directory)] if image_directory.is_dir() else []
        )
        if not calibration_paths:
            raise CastscanError(f"--photos must be a directory of images, and {image_directory} is not.")
    elif use_int8 and ModelCard.read(model_directory).runtime != "openvino-int8":
        calibration_paths = find_training_images(model_directory)
    pixel_range = get_bit_depth_range(bit_depth) if bit_depth else None
    export_model(
        model_directory,
        output_directory,
        "openvino-int8" if use_int8 else export_format.value,
        calibration_paths,
        pixel_range=pixel_range,
    )
    print(f"Wrote {output_directory}. {ModelCard.read(output_directory).verdict.statement}")
