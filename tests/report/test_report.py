import base64
import json
import shutil
from contextlib import chdir, nullcontext
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from support.browser import Browser
from support.plates import make_plate_inspector, write_plate_dataset

from castscan.dataset.formats.coco import write_coco
from castscan.dataset.prepared import load_prepared_dataset
from castscan.evaluation.comparison import compare_models
from castscan.evaluation.confidence_intervals import Rate
from castscan.evaluation.part_metrics import PartRates
from castscan.evaluation.results import EVALUATION_DIRECTORY
from castscan.files import write_json
from castscan.inspector import Inspector
from castscan.model_card import ModelCard
from castscan.model_card.verdict import AcceptanceRule
from castscan.params import Params
from castscan.paths import RELEASE_DIRECTORY, SELECTED_MODEL_PATH, UNCALIBRATED_DIRECTORY, PreparedPaths
from castscan.release.prediction_table import PREDICTION_TABLE_PATH
from castscan.release.predictions import build_prediction_table
from castscan.release.thresholds import calibrate_threshold
from castscan.report import summary
from castscan.report.data import EvaluatedModel
from castscan.report.error_analysis import find_false_alarms, find_missed_defects
from castscan.structures.defects import Defects
from stages import annotate_convert, augment, denoise, ingest, release, report, split

CLASSES = ("<b>&", "=1+1 $\\frac{$ 气孔")
MISSED_FILE, UNLABELED_FILE = "<img src=x onerror=alert(1)>.png", "=1+1 {{7*7}}.png"


def iter_image_specs():
    def make_blobs(index, depth):
        return [(50 + 60 * (index % 2), 50 + 7 * index, 4 + index % 3, depth)]

    yield from ({"split": "train", "blobs": make_blobs(index, 0.8)} for index in range(3))
    for name in ("val", "test"):
        yield from ({"split": name, "blobs": make_blobs(i, depth)} for i, depth in enumerate(np.linspace(0.7, 0.9, 6)))
        yield {"split": name}
    yield {"split": "test", "file": MISSED_FILE, "blobs": make_blobs(0, 0.2)}
    yield {"split": "test", "file": UNLABELED_FILE, "unlabeled_blobs": make_blobs(1, 0.95)}


def prepare_dataset(params, name, is_synthetic):
    dataset = write_plate_dataset(Path(name), list(iter_image_specs()), CLASSES)
    write_coco(replace(dataset, is_synthetic=is_synthetic), Path(name, "annotations.json"))
    Path(name, "split.csv").write_text("file,split\n" + "".join(f"{s.file},{s.split}\n" for s in dataset.samples))
    for stage in (ingest, denoise, annotate_convert, augment, split):
        stage.main(params, name)
    return load_prepared_dataset(PreparedPaths(name))


def build_report(directory, datasets, is_synthetic):
    params = Params.model_validate({"datasets": {name: name for name in datasets}})
    with chdir(directory):
        for name in datasets:
            dataset = prepare_dataset(params, name, is_synthetic)
            inspector = make_plate_inspector(CLASSES)
            empty_inspector = Inspector(
                inspector.card, lambda batch: (np.zeros((1, 1, 4), "f4"), np.zeros((1, 1, 2), "f4"))
            )
            other_models = (
                {"yolov5": inspector, "frcnn": empty_inspector}
                if name == "source"
                else {"pinpoint-control": empty_inspector}
            )
            compare_models(
                {"pinpoint": inspector, **other_models}, dataset, name, params.evaluate, EVALUATION_DIRECTORY
            )
        inspector.card.model_copy(update={"evaluated_formats": [{"runtime": "onnx", "val_map50": 1}]}).save(
            UNCALIBRATED_DIRECTORY
        )
        build_prediction_table(inspector, dataset).save(PREDICTION_TABLE_PATH)
        write_json(SELECTED_MODEL_PATH, {"model": "pinpoint"})
        release.main(params)
        card = ModelCard.read(RELEASE_DIRECTORY)
        verdict = card.verdict.model_copy(update={"baseline_scores": dict(zip(CLASSES, (0.4, 0.05), strict=True))})
        card.model_copy(update={"verdict": verdict}).save(RELEASE_DIRECTORY)
        Path("results/device_bench").mkdir()
        Path("results/device_bench/bench.json").write_text(json.dumps({"seconds_per_photo": {"release": 1.5}}))
        report.main(params)
    # Copied away from the other outputs, like an email attachment.
    return Path(shutil.copy(directory / "reports/index.html", directory / "attachment.html"))


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """A browser that shows the report of a project with a target."""
    path = build_report(tmp_path_factory.mktemp("report"), ["source", "target"], is_synthetic=True)
    with Browser() as browser:
        browser.get(path.as_uri())
        yield browser


def test_anomaly_false_alarm_shows_anomaly_region(tmp_path):
    dataset = write_plate_dataset(tmp_path, [{"split": "test"}] * 2)
    detections = dict.fromkeys(["0.png", "1.png"], Defects.from_arrays([[1, 1, 5, 5]], [0], [0.1]))
    model = EvaluatedModel(
        "pinpoint", "source", dataset, None, detections, 0.3, set(), set(detections), is_released=True
    )
    cases = find_false_alarms(replace(model, anomaly_regions={"0.png": {"score": 0.8, "box": [40, 50, 80, 90]}}))
    assert [(case.name, case.box.tolist()) for case in cases] == [
        ("anomaly", [40, 50, 80, 90]),
        ("pore", [1, 1, 5, 5]),
    ]


def test_escape_is_listed_even_if_defect_was_detected(tmp_path):
    dataset = write_plate_dataset(tmp_path, [{"split": "test", "blobs": [(60, 80, 5, 0.8)]}] * 2)
    detections = {sample.file: Defects.from_arrays(sample.defects.boxes, [0], [0.4]) for sample in dataset.samples}
    model = EvaluatedModel(
        "pinpoint", "source", dataset, None, detections, 0.3, {"1.png"}, set(), True, escaped_files={"1.png"}
    )
    assert [case.sample.file for case in find_missed_defects(model)] == ["1.png"]


def test_report_is_self_contained_and_loads_without_errors(page):
    assert not page.console_messages
    assert set(page.requested_urls) <= {page.current_url}
    widths = page.execute_script("return [...document.images].map(image => image.naturalWidth)")
    assert len(widths) > 15
    assert min(widths) > 0
    assert page.execute_script("return [...document.links].every(link => document.querySelector(link.hash))")


def test_header_states_result_and_flags_synthetic_data(page):
    assert "caught 6 of 7 defective parts and wrongly rejected 1 of 2 good parts" in page.get_text("h1")
    assert "at most 39%" in page.get_text(".lead")
    assert "Synthetic data" in page.get_text("header")
    statuses = page.get_texts("#specification .badge")
    assert statuses == ["unproven", "not met", "not met", "not met"]


def test_user_text_is_escaped_in_page_and_charts(page):
    assert not page.query_selector_all("#accuracy b, img[onerror], script")
    assert all(name in page.get_text("#accuracy") for name in CLASSES)
    assert "traces of <b>& on good parts" in page.get_text("#threshold")
    chart = base64.b64decode(page.query_selector("#accuracy img").get_dom_attribute("src").partition(",")[2])
    assert set(CLASSES) <= set(ElementTree.fromstring(chart).itertext())


def test_galleries_show_miss_false_alarm_and_missing_label(page):
    assert page.get_texts("#mistakes .file") == [MISSED_FILE, UNLABELED_FILE] * 2
    assert page.get_texts("#labels .file") == [UNLABELED_FILE] * 2


def test_comparisons_state_significance(page):
    cell_texts = [
        cell.text
        for cell in page.find_elements("xpath", "//*[@id='detectors']//tr[contains(., 'Against pinpoint')]/td")
    ]
    assert [cell.splitlines()[0] for cell in cell_texts[2:]] == ["no clear difference", "worse"]
    assert "better" in page.get_text("#transfer")


@pytest.mark.parametrize(("media", "width"), [("print", 690), ("screen", 390)])
def test_no_horizontal_overflow_in_print_or_on_phone(page, media, width):
    page.set_viewport_width(width)
    with page.emulate_print_media() if media == "print" else nullcontext():
        assert page.query_selector("nav").is_displayed() == (media == "screen")
        assert page.execute_script("return document.documentElement.scrollWidth") <= width


def test_real_data_without_target_is_not_flagged_synthetic(tmp_path):
    text = build_report(tmp_path, ["source"], is_synthetic=False).read_text(encoding="utf-8").partition("<body>")[2]
    assert "ynthetic" not in text
    assert "this project has one kind of part" in text


def make_rates(escape_count, defective_count, false_alarm_count, normal_count):
    return PartRates(
        escapes=Rate(count=escape_count, total=defective_count),
        false_alarms=Rate(count=false_alarm_count, total=normal_count),
        escapes_by_class={},
        auc=None,
    )


def test_summary_states_unknown_and_contradicted_rates():
    verdict = calibrate_threshold([0.9] * 60, 0.05)
    assert "not known" in summary.describe_test_result(make_rates(0, 9, 0, 0))
    assert "not been tested" in summary.describe_test_result(make_rates(0, 0, 0, 9))
    assert "within the 5% asked for" in summary.describe_escape_bound(verdict, make_rates(1, 20, 0, 9))
    assert "contradicts" in summary.describe_escape_bound(verdict, make_rates(6, 20, 0, 9))
    assert "rejects every part" in summary.describe_escape_bound(calibrate_threshold([0], 0.05), make_rates(0, 9, 9, 9))
    assert "too many good parts" in summary.describe_false_alarm_risk(verdict, make_rates(0, 9, 5, 9))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "none"),
        ({"max_count": 2, "max_length": 30}, "none: validation did not show"),
        ({"ignore_below": 10, "length_error": 12}, "none: measured lengths can be 1.2 mm too short"),
        (
            {"ignore_below": 10, "max_count": 2, "max_length": 30, "length_error": 4},
            "any under 1 mm, and up to 2 on a part of at most 3 mm each, after adding 0.4 mm",
        ),
        ({"ignore_below": 10, "max_count": 2, "max_length": 30, "length_error": 12}, "up to 2 on a part"),
    ],
)
def test_rule_description_states_only_what_is_accepted(fields, expected):
    assert summary.describe_rule(AcceptanceRule(**fields), mm_per_pixel=0.1).startswith(expected)
