"""Calibrate a model's verdict on val and evaluate it on test, from the prediction table alone."""

import logging

from castscan.dataset.manifest import Dataset
from castscan.evaluation.acceptance import convert_rules_to_pixels, score_parts, select_part_indices
from castscan.evaluation.confidence_intervals import Rate
from castscan.evaluation.part_metrics import compute_part_rates
from castscan.evaluation.results import ReleaseResult
from castscan.evaluation.scorecard import score_model
from castscan.model_card import ModelCard
from castscan.params import Params
from castscan.release.calibration import calibrate_verdict
from castscan.release.prediction_table import PredictionTable

logger = logging.getLogger(__name__)


def validate_model(
    model_name: str, card: ModelCard, table: PredictionTable, dataset: Dataset, params: Params
) -> tuple[ModelCard, ReleaseResult]:
    """Return `card` with its verdict, and its metrics. `table` holds the predictions of the model of `card`."""
    rules = convert_rules_to_pixels(params.verdict.rules, dataset.classes, card.segmentation.mm_per_pixel)
    verdict, val_parts = calibrate_verdict(table, dataset, rules, params.verdict.max_escape_rate)

    test = dataset.select_split("test")
    image_results = score_parts(test, table.select_predictions(test), verdict)
    test_parts = [image_results[index] for index in select_part_indices(test, verdict.rules)]
    result = ReleaseResult(
        dataset=params.datasets.release_dataset_name,
        model=model_name,
        test_fingerprint=test.compute_fingerprint(),
        test=score_model(test, table.select_detections(test), params.evaluate).metrics,
        val_rates=compute_part_rates(val_parts, verdict.threshold, dataset.classes),
        test_rates=compute_part_rates(test_parts, verdict.threshold, dataset.classes),
        test_parts=test_parts,
        passed_images=[image.file for image in image_results if image.score < verdict.threshold],
        validation_failures=Rate(
            count=sum(image.reason is not None for image in image_results), total=len(image_results)
        ),
    )
    unvalidated_classes = [name for name, escapes in result.test_rates.escapes_by_class.items() if not escapes.total]
    card = card.model_copy(update={"verdict": verdict.model_copy(update={"unvalidated_classes": unvalidated_classes})})
    _log_release(result, card)
    return card, result


def _log_release(result: ReleaseResult, card: ModelCard) -> None:
    logger.info("Released %s as %s, with rejection threshold %.3f.", result.model, card.runtime, card.verdict.threshold)
    logger.info("%s", card.verdict.statement)
    logger.info("On test: escapes %s; false alarms %s.", result.test_rates.escapes, result.test_rates.false_alarms)
    if card.verdict.unvalidated_classes:
        logger.warning("Unvalidated classes, absent from test: %s.", ", ".join(card.verdict.unvalidated_classes))
