import pytest
from support.plates import write_plate_dataset

from castscan.errors import CastscanError
from castscan.params import Params
from castscan.params.section import DETECTORS
from castscan.release.preflight import check_release

DISABLED = {"enabled": False}
BEST = {"release": {"detector": "best"}}
TARGET = {"datasets": {"target": "cases"}}


@pytest.fixture
def dataset(tmp_path):
    return write_plate_dataset(tmp_path, [{"split": "val"}, {"split": "val", "blobs": [(60, 80, 5, 0.8)]}])


@pytest.mark.parametrize(
    ("overrides", "expected_candidates"),
    [
        ({"verdict": {"rules": {"dent": {"allow": 1, "max_length_px": 99}}}}, ["pinpoint"]),
        (BEST | {"pinpoint": DISABLED, "frcnn": DISABLED}, ["yolov3pan", "yolov5"]),
        (BEST | TARGET | {"transfer": {"detectors": ["frcnn", "pinpoint"]}, "pinpoint": DISABLED}, ["frcnn"]),
    ],
)
def test_check_release_returns_candidate_detectors(dataset, overrides, expected_candidates):
    assert check_release(Params.model_validate(overrides), dataset) == expected_candidates


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"pinpoint": DISABLED}, "pinpoint.enabled is false"),
        (BEST | dict.fromkeys(DETECTORS, DISABLED), "every detector is disabled"),
        (TARGET | {"transfer": {"detectors": ["frcnn"]}}, "Add pinpoint to transfer.detectors"),
        ({"verdict": {"rules": {"pores": {"allow": 1, "max_length_px": 99}}}}, "Did you mean 'pore'"),
        ({"verdict": {"rules": {"pore": {"allow": 1, "max_length_px": 99}}}}, "no defective part"),
    ],
)
def test_check_release_rejects_unreleasable_params(dataset, overrides, expected_message):
    with pytest.raises(CastscanError, match=expected_message):
        check_release(Params.model_validate(overrides), dataset)
