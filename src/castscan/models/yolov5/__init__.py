"""YOLOv5, from ultralytics, which is under AGPL-3.0. Only `network` imports it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
import PIL.Image
import torch

from castscan.model_card.plan import Plan
from castscan.models.common.protocol import Detector
from castscan.params.yolov5 import YoloV5Params


def build_detector(class_count: int, plan: Plan, settings: dict[str, Any]) -> Detector:
    with isolate_ultralytics_import():
        from castscan.models.yolov5.network import YoloV5

    return YoloV5(class_count, plan, YoloV5Params.model_validate(settings, by_name=False))


@contextmanager
def isolate_ultralytics_import() -> Iterator[None]:
    """Keep ultralytics offline and out of the user's config directory, and revert its import's side effects."""
    original_environment, original_save, original_open = dict(os.environ), torch.save, PIL.Image.open
    torch_thread_count, opencv_thread_count = torch.get_num_threads(), cv2.getNumThreads()
    with TemporaryDirectory() as config_directory, np.printoptions():
        os.environ.update(
            YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=config_directory
        )
        try:
            yield
        finally:
            for name in os.environ.keys() - original_environment.keys():
                del os.environ[name]
            os.environ.update(original_environment)
            torch.save, PIL.Image.open = original_save, original_open
            torch.set_num_threads(torch_thread_count)
            cv2.setNumThreads(opencv_thread_count)
