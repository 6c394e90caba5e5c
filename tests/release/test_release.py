from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.plates import PLAN, draw_plate, make_plate_inspector, write_plate_dataset

from castscan.errors import CastscanError
from castscan.evaluation.comparison import compare_models
from castscan.evaluation.part_metrics import IMAGE_LEVEL_CLASS
from castscan.evaluation.segmentation import fit_segmentation
from castscan.export.format_selection import select_model
from castscan.images import convert_array_to_image
from castscan.inference.input_validation.validator import fit_input_validator
from castscan.inspector import Inspector
from castscan.params import Params
from castscan.params.evaluate import EvaluateParams
from castscan.params.measure import MeasureParams
from castscan.params.verdict import RuleParams, VerdictParams
from castscan.release.prediction_table import PredictionTable
from castscan.release.predictions import build_prediction_table
from castscan.release.validation import validate_model


def make_pore(contrast=0.8, radius=5):
    return [(60, 80, radius, contrast)]


def make_dent(contrast):
    """Return a blob in the image's right half, which the model classifies as a dent."""
    return [(110, 80, 5, contrast)]


def run_release(directory, image_specs, **verdict_params):
    dataset = write_plate_dataset(directory, image_specs)
    reference_pixels = (draw_plate(seed, [[], make_pore(), make_dent(0.8)][seed % 3]) for seed in range(100, 160))
    inspector = make_plate_inspector(
        input_validator=fit_input_validator(map(convert_array_to_image, reference_pixels), PLAN)
    )
    inspector = inspector.replace_card(
        segmentation=fit_segmentation(dataset.select_split("val"), MeasureParams(), dataset.select_split("train"))
    )
    build_prediction_table(inspector, dataset).save(directory / "table.npz")
    table, params = PredictionTable.read(directory / "table.npz"), Params(verdict=VerdictParams(**verdict_params))
    card, result = validate_model("pinpoint", inspector.card, table, dataset, params)
    return Inspector(card, inspector.network), result, dataset


VAL_SPECS = [{"split": "val", "blobs": make_pore(contrast)} for contrast in np.linspace(0.7, 0.9, 6)]


def test_reported_rates_match_inspection_and_count_each_group_once(tmp_path):
    test_specs = [
        *[{"blobs": make_pore(), "group": "duplicates"}] * 3,
        {"blobs": make_pore(0.5)},
        {"unlabeled_blobs": make_pore(), "has_image_level_label": True},
        {"unlabeled_blobs": make_pore()},
        {},
        {},
    ]
    inspector, release, dataset = run_release(tmp_path, VAL_SPECS + [spec | {"split": "test"} for spec in test_specs])
    verdicts = [inspector.inspect(dataset.get_path(sample))["verdict"] for sample in dataset.samples]
    assert verdicts == ["reject"] * 9 + ["pass", "reject", "reject", "pass", "pass"]
    rates = release.test_rates
    assert (rates.escapes.count, rates.escapes.total, rates.false_alarms.count, rates.false_alarms.total) == (
        1,
        3,
        1,
        3,
    )
    assert {name: rate.total for name, rate in rates.escapes_by_class.items()} == {
        "pore": 2,
        "dent": 0,
        IMAGE_LEVEL_CLASS: 1,
    }
    assert inspector.card.verdict.unvalidated_classes == ["dent"]
    assert inspector.card.verdict.escape_bound == pytest.approx(1 - 0.05 ** (1 / 6))


def test_calibration_ignores_test_split_and_duplicate_images(tmp_path):
    val_specs = [spec | {"group": "one part"} for spec in VAL_SPECS]
    val_only_inspector, release, _ = run_release(tmp_path / "a", val_specs)
    inspector, _, _ = run_release(tmp_path / "b", [*val_specs, {"split": "test", "blobs": make_pore(0.5)}])
    assert val_only_inspector.card.verdict.defective_part_count == 1
    assert val_only_inspector.card.verdict.threshold == inspector.card.verdict.threshold
    assert str(release.test_rates.false_alarms) == "not known"


def test_size_rule_applies_to_ground_truth_and_verdict(tmp_path):
    small_pore_specs = [{"split": split, "blobs": make_pore(radius=2)} for split in ("val", "val", "test")]
    specs = [*VAL_SPECS, *small_pore_specs, {"split": "test", "blobs": make_pore()}]
    inspector, release, dataset = run_release(tmp_path, specs, rules={"pore": RuleParams(ignore_below_px=9.5)})
    assert inspector.card.verdict.defective_part_count == 6
    assert 0 <= inspector.card.verdict.rules["pore"].length_error < 4
    assert (release.test_rates.escapes.value, release.test_rates.false_alarms.value) == (0, 0)
    record = inspector.inspect(dataset.get_path(dataset.samples[-2]))
    assert (record["verdict"], len(record["defects"])) == ("pass", 1)


def test_size_rule_accepts_no_defect_without_length_error(tmp_path):
    specs = [*VAL_SPECS[:2], {"split": "test", "blobs": make_pore(radius=2)}]
    _, release, _ = run_release(tmp_path, specs, rules={"pore": RuleParams(ignore_below_px=9.5)})
    assert release.test_rates.false_alarms.value == 1


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda pixels, severity: cv2.GaussianBlur(pixels, (0, 0), 0.3 * severity),
        lambda pixels, severity: cv2.convertScaleAbs(pixels, alpha=0.7**severity),
    ],
    ids=["blur", "underexposure"],
)
def test_input_validation_fails_before_corruption_causes_escape(tmp_path, corrupt):
    inspector, _, _ = run_release(tmp_path, VAL_SPECS)
    inspector_without_validator = inspector.replace_card(input_validator=None)
    corrupted_images = [corrupt(draw_plate(50, make_pore(radius=3)), severity) for severity in range(1, 20)]
    records = [inspector.inspect(pixels) for pixels in corrupted_images]
    assert {record["verdict"] for record in records} == {"reject"}
    assert any("reason" in record and record["defects"] for record in records)
    assert "pass" in {inspector_without_validator.inspect(pixels)["verdict"] for pixels in corrupted_images}


def test_best_model_is_selected_on_val_not_test(tmp_path):
    dataset = write_plate_dataset(tmp_path, [*VAL_SPECS, {"split": "test", "blobs": make_pore()}])
    mislabeled_sample = replace(dataset.samples[-1], defects=replace(dataset.samples[-1].defects, labels=np.array([1])))
    dataset = replace(dataset, samples=(*dataset.samples[:-1], mislabeled_sample))
    inspectors = {"frcnn": make_plate_inspector(("dent", "pore")), "yolov5": make_plate_inspector()}
    comparison = compare_models(inspectors, dataset, "source", EvaluateParams(), tmp_path)
    assert [result.test.map50.value for result in comparison.models.values()] == [1, 0]
    assert select_model("best", "source", comparison) == "yolov5"
    with pytest.raises(CastscanError, match=r"frcnn, yolov5.*transfer\.detectors"):
        select_model("pinpoint", "target", comparison)


def test_baseline_score_reduces_false_alarms_but_high_score_still_rejects(tmp_path):
    val_specs = [{"split": "val", "blobs": make_pore(0.6)}]
    test_specs = [{"split": "test", "unlabeled_blobs": make_dent(0.6)}, {"split": "test", "blobs": make_dent(0.95)}]
    _, control_release, _ = run_release(tmp_path / "a", val_specs + test_specs)
    inspector, release, dataset = run_release(
        tmp_path / "b", [{"split": "train", "unlabeled_blobs": make_dent(0.6)}] * 10 + val_specs + test_specs
    )
    assert inspector.card.verdict.baseline_scores == pytest.approx({"pore": 0, "dent": 0.6}, abs=0.05)
    assert [result.test_rates.false_alarms.count for result in (control_release, release)] == [1, 0]
    records = [inspector.inspect(dataset.get_path(sample)) for sample in dataset.select_split("test").samples]
    assert [record["verdict"] for record in records] == ["pass", "reject"]
    assert [record["score"] for record in records] == [part.score for part in release.test_parts]


@pytest.mark.parametrize(
    "extra_specs",
    [
        [{"split": "val", "unlabeled_blobs": make_dent(0.6)}, {"split": "test", "unlabeled_blobs": make_dent(0.6)}],
        [{"split": "train", "unlabeled_blobs": make_dent(0.6), "has_image_level_label": True}],
        [{"split": "train", "unlabeled_blobs": make_dent(0.6), "is_pseudo_labeled": True}],
        [{"split": "train", "group": "one part", key: make_dent(0.6)} for key in ("unlabeled_blobs", "blobs")],
    ],
)
def test_baseline_scores_use_only_verified_normal_train_parts(tmp_path, extra_specs):
    assert run_release(tmp_path, VAL_SPECS[:1] + extra_specs)[0].card.verdict.baseline_scores == {"pore": 0, "dent": 0}


def test_duplicated_unlabeled_defect_does_not_suppress_its_class(tmp_path):
    unlabeled_specs = [{"split": "train", "unlabeled_blobs": make_dent(0.9), "group": "one part"}] * 10
    assert 0 < run_release(tmp_path, VAL_SPECS[:1] + unlabeled_specs)[0].card.verdict.baseline_scores["dent"] < 0.15


def test_group_is_represented_by_image_with_rule_violation(tmp_path):
    group_specs = [{"blobs": make_pore(radius=2)}] * 7 + [{"blobs": make_pore()}]
    specs = VAL_SPECS + [spec | {"split": split, "group": split} for split in ("val", "test") for spec in group_specs]
    inspector, release, _ = run_release(tmp_path, specs, rules={"pore": RuleParams(ignore_below_px=9.5)})
    assert inspector.card.verdict.defective_part_count == len(VAL_SPECS) + 1
    assert [part.nonconforming_classes for part in release.test_parts] == [["pore"]]


def test_rule_accepting_defective_val_part_does_not_collapse_threshold(tmp_path):
    # The label is a long defect, of which the model detects only a short fragment.
    fragment_spec = {"split": "val", "blobs": make_pore(0.01, radius=20), "unlabeled_blobs": make_pore(radius=2)}
    inspector, _, dataset = run_release(
        tmp_path, [*VAL_SPECS, fragment_spec, {"split": "test"}], rules={"pore": RuleParams(ignore_below_px=9.5)}
    )
    assert inspector.card.verdict.threshold > 0.4
    verdicts = [inspector.inspect(dataset.get_path(sample))["verdict"] for sample in dataset.samples[-2:]]
    assert verdicts == ["reject", "pass"]
