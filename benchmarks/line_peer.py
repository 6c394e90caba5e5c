"""From JPEG file to result, against ultralytics' YOLO26n in OpenVINO with ultralytics' own settings."""

import logging
import os
import shutil
import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import yaml

import castscan
from benchmarks.line_timing import print_metric, start_isolated_process, time_calls
from castscan.dataset.manifest import Dataset
from castscan.inference.runtimes import disable_telemetry

INPUT_SIZE = 512
ROUND_COUNT = 5


def compare_with_peer(model_directory: Path, dataset: Dataset, temporary_directory: Path) -> None:
    image_paths = [dataset.get_path(sample) for sample in dataset.samples]
    with start_isolated_process() as castscan_process, start_isolated_process() as peer_process:
        peers = peer_process.submit(_export_peers, image_paths, dataset.classes, temporary_directory).result()
        implementations = [
            ("castscan", castscan_process, _load_castscan, model_directory),
            *((name, peer_process, _load_peer, peers[name]) for name in peers),
        ]
        durations = defaultdict(list)
        # Interleaved, so that system noise affects all equally. The first round is a warm-up.
        for round_index in range(1 + ROUND_COUNT):
            for name, process, load_model, directory in implementations:
                round_durations = process.submit(_time_predictions, load_model, directory, image_paths).result()
                durations[name] += round_durations if round_index else []
    medians = {name: statistics.median(round_durations) for name, round_durations in durations.items()}
    for name, median in medians.items():
        print_metric(f"{name}, file to result, ms", median * 1000)
    for name in peers:
        print_metric(f"times as fast as {name}", medians[name] / medians["castscan"], minimum=2)


def _time_predictions(
    load_model: Callable[[Path], Callable[[Path], object]], model_directory: Path, image_paths: list[Path]
) -> list[float]:
    return time_calls(load_model(model_directory), image_paths)


@cache
def _load_castscan(model_directory: Path) -> Callable[[Path], object]:
    return castscan.load(model_directory, "cpu").inspect


@cache
def _load_peer(model_directory: Path) -> Callable[[Path], object]:
    from ultralytics import YOLO

    # No box passes, so the peer spends no time on its untrained head's false positives.
    return partial(
        YOLO(model_directory, task="detect").predict, imgsz=INPUT_SIZE, verbose=False, device="cpu", conf=1.0
    )


def _export_peers(image_paths: list[Path], classes: tuple[str, ...], temporary_directory: Path) -> dict[str, Path]:
    """Export an untrained YOLO26n: the weights do not affect the latency."""
    disable_telemetry()
    os.environ.update(
        YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(temporary_directory)
    )
    os.chdir(temporary_directory)
    import nncf
    import torch
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

    nncf.set_log_level(logging.ERROR)
    (temporary_directory / "images").mkdir()
    for index, image_path in enumerate(image_paths[:8]):  # copies, because ultralytics writes beside its data
        shutil.copyfile(image_path, temporary_directory / f"images/{index}.jpg")
    data = temporary_directory / "data.yaml"
    data.write_text(
        yaml.safe_dump({"path": str(temporary_directory), "train": "images", "val": "images", "names": list(classes)})
    )
    network = DetectionModel("yolo26n.yaml", nc=len(classes), verbose=False)
    # With real batch statistics its activations don't decay to the denormal numbers that would slow it down.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        network.train()(torch.rand(2, 3, 256, 256))
    torch.save({"model": network.eval(), "train_args": {}}, "peer.pt")
    export_options = {"YOLO26n in OpenVINO": {}, "YOLO26n in OpenVINO INT8": {"quantize": 8, "data": str(data)}}

    def export_program(model: torch.nn.Module, example: torch.Tensor, **_: object) -> object:
        return torch.export.export(model, (example,))

    # ultralytics calls torch.jit.trace, which torch no longer has. OpenVINO converts an exported program as well.
    with redirect_stdout(None), patch.object(torch.jit, "trace", export_program, create=True):
        return {
            name: temporary_directory / YOLO("peer.pt").export(format="openvino", imgsz=INPUT_SIZE, **options)
            for name, options in export_options.items()
        }
