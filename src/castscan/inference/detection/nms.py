"""Non-maximum suppression (NMS), box voting and soft-NMS: from overlapping candidates to one box per defect."""

import cv2
import numpy as np
from numpy.typing import NDArray

from castscan.structures.defects import Defects, MinScore, compute_box_ious, convert_to_xywh

NMS_IOU_THRESHOLD = 0.55
_PRE_NMS_TOP_K = 2000
_MIN_VOTE_RATIO = 0.3  # of the selected box's score; relative, so that box coordinates don't depend on `min_score`
_SOFT_NMS_DECAY = 1.5  # score *= exp(-decay * iou**2)


def decode_detections(boxes: NDArray[np.float32], scores: NDArray[np.float32], min_score: MinScore) -> Defects:
    """Convert one image's `boxes` (N x 4) and `scores` (N x classes) to detections, by descending score."""
    flat_scores = scores.T.ravel()
    (indices,) = (np.asarray(min_score, np.float32).reshape(-1, 1) * _MIN_VOTE_RATIO <= scores.T).ravel().nonzero()
    if len(indices) > _PRE_NMS_TOP_K:
        indices = indices[np.argpartition(flat_scores[indices], -_PRE_NMS_TOP_K)[-_PRE_NMS_TOP_K:]]
    labels, box_indices = np.divmod(indices, len(scores))
    return apply_box_voting(
        Defects.from_arrays(boxes.take(box_indices, axis=0), labels, flat_scores[indices]), min_score
    )


def apply_box_voting(candidates: Defects, min_score: MinScore) -> Defects:
    """Apply per-class NMS, then move each selected box to the score-weighted mean of its cluster."""
    selected = _apply_nms(candidates[candidates.is_above(min_score)])
    (pair_indices,) = (compute_box_ious(selected.boxes, candidates.boxes).ravel() >= NMS_IOU_THRESHOLD).nonzero()
    cluster_indices, member_indices = np.divmod(pair_indices, len(candidates))
    weights = candidates.scores[member_indices]
    weights *= (candidates.labels[member_indices] == selected.labels[cluster_indices]) & (
        weights >= selected.scores[cluster_indices] * _MIN_VOTE_RATIO
    )
    fractions = weights / (np.bincount(cluster_indices, weights)[cluster_indices] + 1e-12)
    boxes = selected.boxes.astype(np.float64)
    np.add.at(boxes, cluster_indices, fractions[:, None] * (candidates.boxes[member_indices] - boxes[cluster_indices]))
    return selected.replace_boxes(boxes)


def apply_soft_nms(detections: Defects, min_score: MinScore) -> Defects:
    """Apply NMS, decay each score by its IoU with a higher-scoring box of its class, and sort by descending score."""
    selected = _apply_nms(detections)
    ranks = np.arange(len(selected))
    is_outranked = (ranks[:, None] > ranks) & (selected.labels[:, None] == selected.labels)
    max_ious = (compute_box_ious(selected.boxes, selected.boxes) * is_outranked).max(axis=1, initial=0)
    scores = selected.scores * np.exp(-_SOFT_NMS_DECAY * max_ious**2)
    order, rescored = (-scores).argsort(kind="stable"), Defects(selected.boxes, selected.labels, scores, selected.masks)
    return rescored[order[rescored.is_above(min_score)[order]]]


def select_top_per_class(detections: Defects, max_count: int) -> Defects:
    """Keep the `max_count` highest-scoring detections of each class, in their input order."""
    if len(detections) <= max_count:
        return detections
    order = np.argsort(-detections.scores, kind="stable")
    keep_mask = np.zeros(len(detections), bool)
    for label in np.unique(detections.labels):
        keep_mask[order[detections.labels[order] == label][:max_count]] = True
    return detections[keep_mask]


def _apply_nms(candidates: Defects) -> Defects:
    """Apply per-class NMS. The result is sorted by descending score."""
    if len(candidates) < 2:
        return candidates
    boxes, scores, labels = convert_to_xywh(candidates.boxes), candidates.scores, candidates.labels
    keep_indices = cv2.dnn.NMSBoxesBatched(boxes.tolist(), scores.tolist(), labels.tolist(), 0, NMS_IOU_THRESHOLD)
    return candidates[np.asarray(keep_indices, np.int64)]
