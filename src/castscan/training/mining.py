"""Hard-negative mining: collect false-positive boxes on the training images for oversampling."""

import numpy as np

from castscan.inference.detection.multiscale import find_defects
from castscan.inference.detection.tiling import Network
from castscan.structures.defects import compute_box_areas, compute_box_intersections
from castscan.training.crop_sampler import CropAnchor, CropSampler
from castscan.transforms.warping import get_box_corners

_PIXEL_BUDGET = 30_000_000  # per mining round, regardless of the dataset's size
_MIN_SCORE = 0.1
_MAX_NEGATIVES_PER_IMAGE = 4
# A false positive on a defective part is often an unlabeled defect. On a normal part it causes a false alarm.
_NORMAL_IMAGE_WEIGHT = 20


def mine_hard_negatives(network: Network, crop_sampler: CropSampler, seed: list[int]) -> list[CropAnchor]:
    anchors: list[CropAnchor] = []
    remaining_pixels = _PIXEL_BUDGET
    for image_index in np.random.default_rng(seed).permutation(len(crop_sampler.annotations)).tolist():
        annotations = crop_sampler.annotations[image_index]
        detections = find_defects(
            network, crop_sampler.image_cache.get_pixels(image_index, 0), crop_sampler.plan, _MIN_SCORE
        )
        intersection_areas = compute_box_intersections(detections.boxes, annotations.boxes).sum(axis=1)
        overlaps_defect = intersection_areas > 0.1 * compute_box_areas(detections.boxes)
        weight = 1 if len(annotations.boxes) else _NORMAL_IMAGE_WEIGHT
        anchors += [
            CropAnchor(image_index, get_box_corners(box), weight)
            for box in detections.boxes[~overlaps_defect][:_MAX_NEGATIVES_PER_IMAGE]
        ]
        remaining_pixels -= annotations.image_size[0] * annotations.image_size[1]
        if remaining_pixels <= 0:
            break
    return anchors
