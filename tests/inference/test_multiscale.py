import cv2
import numpy as np
import pytest
from support.spotted_dataset import make_plan

from castscan.inference.detection.multiscale import find_defects
from castscan.inference.detection.nms import apply_box_voting, apply_soft_nms
from castscan.structures.defects import Defects


def detect_small_blobs(pixels):
    """Detect dark blobs of 3 to 48 pixels, like a network with a small receptive field."""
    _, _, stats, _ = cv2.connectedComponentsWithStats((pixels[0, ..., 0] < 64).astype(np.uint8))
    boxes = [[x, y, x + w, y + h] for x, y, w, h, _ in stats[1:] if 3 <= max(w, h) <= 48]
    return np.float32(boxes).reshape(1, -1, 4), np.full((1, len(boxes), 1), 0.9, np.float32)


def test_defects_of_every_size_are_detected_once():
    boxes = [[4, 4, 8, 8], [20, 20, 40, 36], [60, 8, 100, 48], [120, 100, 296, 240]]
    pixels = np.full((301, 333, 1), 128, np.uint8)
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = 0
    detections = find_defects(detect_small_blobs, pixels, make_plan(level_count=3), 0.3)
    np.testing.assert_allclose(sorted(detections.boxes.tolist()), boxes, atol=0.01)


def test_box_voting_averages_clusters_per_class():
    candidates = Defects.from_arrays([[0, 0, 20, 20], [3, 0, 23, 20], [0, 0, 20, 20]], [0, 0, 1], [0.9, 0.6, 0.7])
    detections = apply_box_voting(candidates, 0.1)
    assert detections.labels.tolist() == [0, 1]
    np.testing.assert_allclose(detections.boxes, [[1.2, 0, 21.2, 20], [0, 0, 20, 20]], atol=1e-4)


def test_min_score_filters_without_moving_boxes():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 100, (400, 2))
    boxes = np.float32(np.hstack([corners, corners + rng.uniform(10, 40, (400, 2))]))
    scores = np.float32(rng.random((400, 2)) ** 3)

    def detect_defects(min_score):
        pixels = np.zeros((160, 160, 1), np.uint8)
        return find_defects(lambda _: (boxes[None], scores[None]), pixels, make_plan(level_count=2), min_score)

    unfiltered, filtered = detect_defects(0.001), detect_defects(0.5)
    assert 0 < len(filtered) < len(unfiltered)
    np.testing.assert_allclose(filtered.boxes, unfiltered[unfiltered.scores >= 0.5].boxes, atol=1e-3)


def test_soft_nms_decays_overlapping_box_and_drops_duplicate():
    boxes = [[0, 0, 20, 20], [1, 0, 21, 20], [10, 0, 30, 20], [50, 0, 70, 20]]
    detections = apply_soft_nms(Defects.from_arrays(boxes, [0] * 4, [0.9, 0.85, 0.8, 0.7]), 0.1)
    assert detections.boxes[:, 0].tolist() == [0, 50, 10]
    assert detections.scores[:2].tolist() == pytest.approx([0.9, 0.7])


def test_segmentation_component_is_detected_without_box_prediction():
    segmentation_map = np.zeros((16, 32, 2), np.float32)
    segmentation_map[4:6, 2:30, 1] = 0.9

    def run_network(pixels):
        scores = np.concatenate([np.zeros_like(segmentation_map), segmentation_map], axis=2).reshape(1, -1, 4)
        return np.zeros((1, 16 * 32, 4), np.float32), scores

    detections = find_defects(
        run_network, np.zeros((128, 256, 1), np.uint8), make_plan(stride=8, use_segmentation=True), 0.3
    )
    assert detections.labels.tolist() == [1]
    np.testing.assert_allclose(detections.boxes, [[16, 32, 240, 48]])
