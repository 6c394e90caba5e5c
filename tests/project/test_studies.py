import json
import re

import dvc.api
import numpy as np
import pytest
from support.painted_dataset import create_painted_dataset
from support.projects import run_shell

from castscan.errors import CastscanError
from castscan.evaluation.scorecard import score_model
from castscan.params import Params
from castscan.params.section import DETECTORS
from castscan.project.studies.arms import PUBLISHED_CLAIMS, arms_of
from castscan.project.studies.table import study_table
from castscan.structures.defects import Defects

PARAMS_WITH_TARGET = Params.model_validate({"datasets": {"source": "a", "target": "b"}, "augment": {"copies": 7}})


def apply_changes(changes):
    content = PARAMS_WITH_TARGET.model_dump()
    for path, value in changes.items():
        section, key = path.split(".")
        content[section][key] = value
    return Params.model_validate(content)


def build_arm_params(study, **options):
    return {arm.name: apply_changes(arm.changes) for arm in arms_of(study, PARAMS_WITH_TARGET, **options)}


@pytest.mark.parametrize("study", PUBLISHED_CLAIMS)
def test_arms_enable_only_studied_detector(study):
    for params in build_arm_params(study, detector="yolov3pan").values():
        assert [name for name in DETECTORS if params.get_recipe(name).enabled] == ["yolov3pan"]
        assert params.transfer.detectors == (["yolov3pan"] if study == "transfer" else [])


def test_arms_match_published_studies():
    filters = [params.denoise.filter for params in build_arm_params("filters").values()]
    assert filters[0] == "none" and sorted(filters[1:]) == ["bilateral", "dct", "gaussian", "mean", "median"]
    assert [1 + params.augment.augmentation_count for params in build_arm_params("augmentation").values()] == [
        1,
        4,
        6,
        8,
    ]
    necks = [
        params.yolov3pan.use_bottom_up_path and params.yolov3pan.downsampling
        for params in build_arm_params("pan").values()
    ]
    assert necks == [False, "separable", "ordinary"]


@pytest.mark.parametrize(
    ("study", "detector", "message"),
    [
        ("leakage", None, "The studies are filters, augmentation, pan, transfer"),
        ("filters", "yolo", "The detectors are yolov3pan"),
        ("pan", "frcnn", "about yolov3pan"),
        ("transfer", None, "datasets.target"),
        ("augmentation", None, "augment.copies of 3 or more"),
    ],
)
def test_invalid_study_raises_descriptive_error(study, detector, message):
    with pytest.raises(CastscanError, match=message):
        arms_of(study, Params.model_validate({"augment": {"copies": 0}}), detector)


def parse_table_rows(table):
    return {
        row[0]: row[1:] for line in table.splitlines()[2:] if (row := [cell.strip() for cell in line.split("|")[1:-1]])
    }


def test_table_pairs_arms_and_averages_seeds(tmp_path):
    test_dataset = create_painted_dataset(tmp_path, ["test"] * 20)

    def score_detections(detected_image_count):
        detections = [
            sample.defects if index < detected_image_count else Defects.from_arrays()
            for index, sample in enumerate(test_dataset.samples)
        ]
        return score_model(test_dataset, detections, Params().evaluate)

    runs = {
        "half": [score_detections(10)] * 2,
        "same": [score_detections(10)] * 2,
        "more": [score_detections(16), score_detections(20)],
    }
    rows = parse_table_rows(study_table(runs))
    assert rows["same"][2:] == ["+0.000 (+0.000 to +0.000)", "no"]
    assert rows["more"][0].startswith("0.901 (") and rows["more"][1] == "0.802 1.000" and rows["more"][3] == "yes"
    # The binomial 95% interval for 10 of 20.
    np.testing.assert_allclose(np.array(re.findall(r"[\d.]+", rows["half"][0]), float), [0.5, 0.3, 0.7], atol=0.06)
    assert "+0.000 (-0." in parse_table_rows(study_table(runs, paired=False))["same"][2]


def test_study_command_runs_dvc_experiments_without_modifying_workspace(tmp_path):
    overrides = ["demo.source_photos=16", "demo.target_photos=16", "plan.window=64", "plan.batch=2"]
    overrides += ["pinpoint.steps=5", "pinpoint.start=random", "pinpoint.enabled=false"]
    run_shell(f"castscan init project --set {' --set '.join(overrides)}", tmp_path)
    project = tmp_path / "project"
    run_shell("castscan study transfer --detector pinpoint > ../table.md", project)
    claim, table, _ = (tmp_path / "table.md").read_text().split("\n\n")
    assert PUBLISHED_CLAIMS["transfer"] in claim
    assert list(parse_table_rows(table)) == ["generic-start", "transfer"]
    [experiment] = run_shell("dvc exp list --name-only", project).split()
    metrics = json.loads(dvc.api.read("metrics/evaluate.json", repo=str(project), rev=experiment))
    assert [name for name in DETECTORS if name in metrics] == ["pinpoint"]
    assert not run_shell("git status --porcelain", project)
