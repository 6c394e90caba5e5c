"""Reject an image whose size, quality metrics or global descriptor lie outside the training distribution."""

from collections.abc import Iterable
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from castscan.images import Image
from castscan.inference.input_validation.image_statistics import compute_image_statistics
from castscan.model_card.input_validator import InputValidatorCard, OodModel
from castscan.model_card.plan import Plan


class MetricCheck(NamedTuple):
    metric: str
    margin: float  # in log units, beyond the most extreme training image, however low the variance is
    low_reason: str
    high_reason: str | None = None
    score_attenuation: float = 0  # the fraction of its score that a low-contrast defect loses at the lower limit


# Clients match on these failure reasons and on `OOD_REASON`, so their wording is fixed.
METRIC_CHECKS = (
    MetricCheck("brightness", 0.08, "too dark", "too bright", score_attenuation=0.1),
    MetricCheck("headroom", 0.3, "blown out"),
    MetricCheck("contrast", 0.1, "too little contrast: no part in view, or a dim or blurred photo"),
    MetricCheck("sharpness", 0.1, "blurred", score_attenuation=0.3),
    MetricCheck("detail", 0.2, "blurred", score_attenuation=0.15),
    MetricCheck("focus", 0.1, "blurred", score_attenuation=0.3),
    MetricCheck("colour", 0.7, "no colour, and the model was trained on colour photos"),
)
OOD_REASON = "unlike the training photos: another kind of part, or no part in view"

RANGE_Z_SCORE = 3.1  # a normally distributed metric exceeds this in one image per thousand
OOD_DISTANCE_FACTOR = 1.7  # times the 90th percentile of the training images' distances
EXCLUDED_NEIGHBOR_COUNT = 5
MAX_FIT_IMAGE_COUNT = 1000  # high, because the ranges depend on the most extreme images, which subsampling may drop


def fit_input_validator(images: Iterable[Image], plan: Plan | None = None) -> InputValidatorCard:
    """`images` must be decoded as they are at inference."""
    scale = plan.scale if plan else 1.0
    sizes, samples = zip(
        *(((image.width, image.height), compute_image_statistics(image, scale)) for image in images), strict=True
    )
    is_color = plan is not None and plan.channels == 3
    return InputValidatorCard(
        image_size=sizes[0] if len(set(sizes)) == 1 else None,
        scale=scale,
        ranges={
            check.metric: _fit_range(np.array([sample.quality_metrics[check.metric] for sample in samples]), check)
            for check in METRIC_CHECKS
            if is_color or check.metric != "colour"
        },
        medians={
            check.metric: round(float(np.median([sample.quality_metrics[check.metric] for sample in samples])), 3)
            for check in METRIC_CHECKS
            if check.score_attenuation
        },
        ood_model=_fit_ood_model(np.array([sample.descriptor for sample in samples], np.float64)),
    )


class ValidationResult(NamedTuple):
    failure_reason: str | None = None
    quality_factor: float = 1  # the fraction of its score that a low-contrast defect retains in this image


class InputValidator:
    """Validates images against an `InputValidatorCard`, whose lists it converts to arrays once."""

    def __init__(self, card: InputValidatorCard | None) -> None:
        self._card = card
        if card and card.ood_model:
            self._gaussian = np.array(card.ood_model.center), np.array(card.ood_model.whitening)

    def validate_image(self, image: Image) -> ValidationResult:
        if (card := self._card) is None:
            return ValidationResult()
        if card.image_size and card.image_size != (image.width, image.height):
            width, height = card.image_size
            return ValidationResult(
                f"new size: {image.width}×{image.height}, and every training photo was {width}×{height}"
            )
        statistics, quality_factor = compute_image_statistics(image, card.scale), 1.0
        for check in METRIC_CHECKS:
            value, (low, high) = statistics.quality_metrics[check.metric], card.ranges.get(check.metric, (None, None))
            if low is not None and value < low:
                return ValidationResult(check.low_reason)
            if high is not None and value > high:
                return ValidationResult(check.high_reason)
            if low is not None and value < (median := card.medians.get(check.metric, low)):
                quality_factor = min(quality_factor, 1 - check.score_attenuation * (median - value) / (median - low))
        if card.ood_model and _compute_distances(statistics.descriptor, *self._gaussian) > card.ood_model.max_distance:
            return ValidationResult(OOD_REASON)
        return ValidationResult(None, quality_factor)


def _fit_range(values: NDArray[np.float64], check: MetricCheck) -> tuple[float, float | None]:
    # The smaller the sample, the more its extremes underestimate the population's.
    extra_z_score = max(RANGE_Z_SCORE - NormalDist().inv_cdf(len(values) / (len(values) + 1)), 0.3)
    margin = check.margin + extra_z_score * values.std()
    return round(values.min() - margin, 3), round(values.max() + margin, 3) if check.high_reason else None


def _fit_ood_model(descriptors: NDArray[np.float64]) -> OodModel:
    center, whitening = _fit_gaussian(descriptors)
    # Leave-one-out distances. An image's nearest neighbors are held out too, as they may be near-duplicates of it.
    held_out_count = min(1 + EXCLUDED_NEIGHBOR_COUNT, len(descriptors) // 2)
    held_out_distances = [
        _compute_distances(
            query,
            *_fit_gaussian(descriptors[np.argsort(_compute_distances(descriptors, query, whitening))[held_out_count:]]),
        )
        for query in descriptors
    ]
    max_distance = max(OOD_DISTANCE_FACTOR * np.quantile(held_out_distances, 0.9), np.sqrt(descriptors.shape[1]))
    return OodModel(
        center=center.round(4).tolist(), whitening=whitening.round(3).tolist(), max_distance=round(max_distance, 2)
    )


def _fit_gaussian(descriptors: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the mean and the whitening matrix."""
    sample_count, feature_count = descriptors.shape
    covariance = np.cov(descriptors.T, ddof=0)
    # Shrinkage: the correlations of a small sample are unreliable.
    covariance += np.diag(0.3 * (feature_count / sample_count + 0.1) * covariance.diagonal() + 0.04**2)
    return descriptors.mean(axis=0), np.linalg.inv(np.linalg.cholesky(covariance))


def _compute_distances(descriptors: NDArray[Any], center: NDArray[Any], whitening: NDArray[Any]) -> NDArray[np.float64]:
    """Return the Mahalanobis distances from `center`."""
    whitened = (descriptors - center) @ whitening.T
    return np.asarray(np.sqrt(np.vecdot(whitened, whitened)))
