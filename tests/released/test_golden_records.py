"""The stored model's full records on its synthetic images. A refactoring must not change them."""

import json
from pathlib import Path

import pytest

import castscan

DIRECTORY = Path(__file__).parent
GOLDEN_RECORDS = [json.loads(line) for line in (DIRECTORY / "golden_records.jsonl").read_text().splitlines()]
# Another CPU's arithmetic can move one cell of a polygon.
TOLERANCES = {"score": {"abs": 1e-4}, "box": {"abs": 0.05}, "area": {"rel": 0.05}, "length": {"rel": 0.05}}


@pytest.mark.parametrize("expected", GOLDEN_RECORDS, ids=lambda record: record["file"])
def test_record_matches_golden_record(expected, monkeypatch):
    monkeypatch.chdir(DIRECTORY / "0.1.0")
    record = castscan.load("model").inspect(expected["file"])
    assert record | {"defects": []} == expected | {"defects": [], "score": pytest.approx(expected["score"], abs=1e-4)}
    for defect, expected_defect in zip(record["defects"], expected["defects"], strict=True):
        assert defect.keys() == expected_defect.keys()
        assert (defect["class"], defect["outlined_by"]) == (expected_defect["class"], expected_defect["outlined_by"])
        for key, tolerance in TOLERANCES.items():
            assert defect[key] == pytest.approx(expected_defect[key], **tolerance)
