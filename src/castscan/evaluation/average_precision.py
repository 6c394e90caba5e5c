"""Average precision (AP), computed by pycocotools."""

import contextlib
import io
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from castscan.dataset.manifest import Dataset
from castscan.structures.defects import MAX_DETECTIONS_PER_CLASS, Defects

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)


def compute_map50(ground_truth: Dataset, detections: Sequence[Defects]) -> float:
    """Return 0 if there are no ground-truth boxes.

    `detections` has one entry per sample, with labels that index `ground_truth.classes`.
    """
    return compute_nanmean(
        compute_average_precisions(run_coco_evaluation(ground_truth, detections, IOU_THRESHOLDS[:1]))[0]
    )


def run_coco_evaluation(
    ground_truth: Dataset, detections: Sequence[Defects], iou_thresholds: NDArray[np.float64] = IOU_THRESHOLDS
) -> COCOeval:
    """Exclude the samples with an image-level label. Image IDs are indices into `ground_truth.samples`."""
    pairs = enumerate(zip(ground_truth.samples, detections, strict=True))
    box_labeled = {index: pair for index, pair in pairs if not pair[0].has_image_level_label}
    with contextlib.redirect_stdout(io.StringIO()):
        coco_eval = COCOeval(
            _to_coco({index: sample.defects for index, (sample, _) in box_labeled.items()}, len(ground_truth.classes)),
            _to_coco({index: defects for index, (_, defects) in box_labeled.items()}, len(ground_truth.classes)),
            "bbox",
        )
        coco_eval.params.iouThrs = iou_thresholds
        coco_eval.params.maxDets = [MAX_DETECTIONS_PER_CLASS]
        coco_eval.params.areaRng, coco_eval.params.areaRngLbl = [[0, np.inf]], ["all"]
        coco_eval.evaluate()
        coco_eval.accumulate()
    return coco_eval


def get_precision_curves(coco_eval: COCOeval) -> NDArray[np.float64]:
    """Return shape (IoU thresholds, 101 recall thresholds, classes), with NaN for a class without ground truth."""
    precision = coco_eval.eval["precision"][..., 0, 0]
    return np.where(precision < 0, np.nan, precision)


def compute_average_precisions(coco_eval: COCOeval) -> NDArray[np.float64]:
    """Return shape (IoU thresholds, classes), with NaN for a class without ground truth."""
    return np.asarray(get_precision_curves(coco_eval).mean(axis=1))


def compute_nanmean(values: NDArray[np.float64]) -> float:
    return 0.0 if np.isnan(values).all() else float(np.nanmean(values))


def _to_coco(defects_by_image_id: dict[int, Defects], class_count: int) -> COCO:
    rows = [
        {"image_id": image_id, "category_id": label, "bbox": [x, y, w, h], "area": abs(w * h), "score": score}
        for image_id, defects in defects_by_image_id.items()
        for (x, y), (w, h), label, score in zip(
            defects.boxes[:, :2].tolist(),
            defects.box_sizes.tolist(),
            defects.labels.tolist(),
            defects.scores.tolist(),
            strict=True,
        )
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in defects_by_image_id],
        "categories": [{"id": label} for label in range(class_count)],
        # pycocotools reads an ID of 0 as "no match".
        "annotations": [row | {"id": annotation_id, "iscrowd": 0} for annotation_id, row in enumerate(rows, 1)],
    }
    coco.createIndex()
    return coco
