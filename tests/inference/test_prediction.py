"""The lazy prediction of production and the stored one of `release` must give the same decision."""

import numpy as np
import pytest
from support.spot_model import PLAN, add_anomaly_model, draw_part, make_inspector

from castscan.decision.verdict import decide_verdict
from castscan.images import convert_array_to_image
from castscan.inference import prediction as lazy_prediction
from castscan.inference.input_validation.validator import fit_input_validator
from castscan.model_card.verdict import AcceptanceRule, VerdictCard
from castscan.release.prediction_table import PredictionTable

CLASS_NAMES = ("chip", "hole")
VERDICT_CARDS = [
    VerdictCard(threshold=threshold, **fields)
    for threshold in (0.001, 0.05, 0.4)
    for fields in (
        {},
        {"baseline_scores": {"chip": 0.8, "hole": 0.1}},
        {"rules": {"hole": AcceptanceRule(ignore_below=14, length_error=1)}},
        {"rules": dict.fromkeys(CLASS_NAMES, AcceptanceRule(max_count=3, max_length=20, length_error=2))},
    )
]


def make_random_case(seed):
    """Return an image with blobs, and an inspector that proposes hundreds of overlapping boxes near them."""
    rng = np.random.default_rng(seed)
    origins = rng.integers(2, 60, (8, 2))
    blob_boxes = np.hstack([origins, origins + rng.integers(5, 18, (8, 2))])
    boxes = np.float32(rng.choice(blob_boxes, (1, 600)) + rng.normal(0, 2, (1, 600, 4)))
    scores = np.float32(rng.choice([0.01, 0.2, 0.95]) * rng.random((1, 600, 2)) ** 40)
    image = convert_array_to_image(draw_part(*blob_boxes))
    reference_images = [convert_array_to_image(draw_part(seed=index)) for index in range(10)]
    validator = fit_input_validator(reference_images, PLAN) if seed % 5 == 0 else None
    inspector = make_inspector(lambda _: (boxes, scores), CLASS_NAMES, input_validator=validator)
    return image, add_anomaly_model(inspector, rng.random(), (80, 70, 95, 79)) if seed % 2 else inspector


def test_lazy_and_stored_predictions_give_same_decision(tmp_path):
    cases = {str(seed): make_random_case(seed) for seed in range(20)}
    PredictionTable(
        {key: inspector.predict_image(image).to_stored() for key, (image, inspector) in cases.items()}
    ).save(tmp_path / "table.npz")
    table, decisions = PredictionTable.read(tmp_path / "table.npz"), []
    for key, (image, inspector) in cases.items():
        for card in VERDICT_CARDS:
            decisions.append(decide_verdict(inspector.predict_image(image), card))
            assert decisions[-1] == decide_verdict(table[key], card), (key, card)
    assert {decision.verdict for decision in decisions} == {"pass", "reject"}
    assert any(decision.anomaly_region for decision in decisions)
    assert any(decision.failure_reason for decision in decisions)


@pytest.mark.parametrize("card", VERDICT_CARDS[-4:])
def test_inspection_measures_each_listed_defect_once_and_no_faint_one(card, monkeypatch):
    measure_defects, measured_scores = lazy_prediction.measure_defects, []

    def record_measurement(image, defects, *arguments):
        measured_scores.extend(defects.scores.tolist())
        return measure_defects(image, defects, *arguments)

    monkeypatch.setattr(lazy_prediction, "measure_defects", record_measurement)
    image, inspector = make_random_case(2)
    record = inspector.replace_card(verdict=card).inspect(image)
    assert 0 < len(measured_scores) < len(inspector.detect_defects(image))
    assert sorted(measured_scores, reverse=True) == [defect["score"] for defect in record["defects"]]
