import json

import cv2
import numpy as np
import pytest
from PIL import Image as PilImage

from castscan.dataset.manifest import Dataset, Sample
from castscan.inspector import Inspector
from castscan.model_card import ModelCard
from castscan.model_card.plan import Plan
from castscan.model_card.segmentation import SegmentationCard
from castscan.release.postprocess import (
    archive_defects,
    render_class_mask,
    score_dataset_segmentations,
    summarize_scores,
)
from castscan.storage.coco_export import export_coco
from castscan.storage.database import open_read_only
from castscan.structures.defects import Defects
from castscan.structures.masks import encode_mask

PLAN = Plan(
    scale=1, crop_size=128, stride=4, depth=16, batch_size=4, channels=1, anchors=[(9, 9)] * 9, class_weights=[1, 1]
)
CARD = ModelCard(
    detector="pinpoint",
    settings={},
    classes=["blow", "hole"],
    filter="none",
    plan=PLAN,
    data_fingerprint="",
    segmentation=SegmentationCard(mm_per_pixel=0.5),
)
DISK_MASK = np.hypot(*(np.indices((96, 128)) + 0.5 - np.reshape((40, 70), (2, 1, 1)))) < 12


def detect_dark_region(batch):
    boxes, scores = np.zeros((len(batch), 1, 4), np.float32), np.zeros((len(batch), 1, 2), np.float32)
    for index, pixels in enumerate(batch):
        x, y, width, height = cv2.boundingRect((pixels[..., 0] < 80).astype(np.uint8))
        boxes[index], scores[index, 0, 1] = (x, y, x + width, y + height), 0.9 * (width > 0)
    return boxes, scores


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "images/day").mkdir(parents=True)
    PilImage.fromarray(np.where(DISK_MASK, 30, 160).astype(np.uint8)).save(tmp_path / "images/day/part.png")
    PilImage.fromarray(np.full(DISK_MASK.shape, 160, np.uint8)).save(tmp_path / "images/day/part.bmp")
    hole = Defects.from_arrays([(58, 28, 82, 52)], [1], masks=[encode_mask(DISK_MASK)])
    samples = (
        Sample("day/part.png", 128, 96, hole, split="test"),
        Sample("day/part.bmp", 128, 96, Defects.from_arrays()),
    )
    return Dataset(tmp_path / "images", ("blow", "hole"), samples)


def test_masks_overlays_and_database_are_consistent(dataset, tmp_path):
    output_directory = tmp_path / "output"
    archive_defects(Inspector(CARD, detect_dark_region), dataset, output_directory)

    mask = np.asarray(PilImage.open(output_directory / "masks/day/part.png.png"))
    assert json.loads((output_directory / "masks/classes.json").read_text())[str(mask.max())] == "hole"
    assert ((mask > 0) != DISK_MASK).sum() < 0.1 * DISK_MASK.sum()
    assert not np.asarray(PilImage.open(output_directory / "masks/day/part.bmp.png")).any()
    assert [path.name for path in (output_directory / "overlays/day").iterdir()] == ["part.png.jpg"]
    with open_read_only(output_directory / "defects.db") as connection:
        assert [row["verdict"] for row in connection.execute("SELECT * FROM inspections")] == ["reject", "pass"]
        (defect,) = connection.execute("SELECT * FROM defects")
    assert (defect["outlined_by"], defect["diameter_mm"]) == ("hough_circle", pytest.approx(12, rel=0.05))
    assert export_coco(output_directory / "defects.db", tmp_path / "coco") == 2
    assert sorted(path.name for path in output_directory.iterdir()) == ["defects.db", "masks", "overlays"]


def test_higher_score_takes_precedence_in_mask_overlap():
    defects = [
        {"class": "b", "score": 0.9, "outline": [[2, 0], [4, 0], [4, 1], [2, 1]]},
        {"class": "a", "score": 0.5, "outline": [[-3, 0], [3, 0], [3, 1], [-3, 1]]},
    ]
    mask = render_class_mask({"width": 5, "height": 1, "defects": defects}, ["a", "b"])
    assert np.asarray(mask).tolist() == [[1, 1, 2, 2, 0]]


def test_segmentation_metrics_omit_dataset_without_masks(dataset):
    maskless_dataset = Dataset(dataset.root, dataset.classes, dataset.samples[1:])
    scores = summarize_scores(
        score_dataset_segmentations({"source": maskless_dataset, "target": dataset}, "target", CARD)
    )
    assert list(scores) == ["target"]
    assert scores["target"]["dice"] > 0.95 > scores["target"]["box_dice"]
