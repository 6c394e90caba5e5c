import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from castscan.dataset.manifest import Sample
from castscan.decision.verdict import decide_verdict
from castscan.errors import CastscanError
from castscan.evaluation.acceptance import convert_rules_to_pixels, get_nonconforming_classes
from castscan.model_card.verdict import AcceptanceRule, VerdictCard
from castscan.params.verdict import RuleParams
from castscan.structures.defects import Defects
from castscan.structures.prediction import Detection, StoredPrediction

CLASS_NAMES = ("pore", "chip", "crack")


def make_defect(score=0.9, class_name="pore", length=5):
    return Detection(class_name, score, (0, 0, 5, 5), length)


def compute_verdict(detections, card):
    defects = Defects.from_arrays(
        [detection.box for detection in detections],
        [CLASS_NAMES.index(detection.class_name) for detection in detections],
        [detection.score for detection in detections],
    )
    lengths = np.array([detection.length for detection in detections], float)
    return decide_verdict(StoredPrediction(CLASS_NAMES, defects, lengths), card)[:2]


def apply_rule(defects, **rule):
    return compute_verdict(defects, VerdictCard(threshold=0.3, rules={"pore": AcceptanceRule(**rule)}))[0]


def test_score_at_or_above_threshold_rejects():
    assert compute_verdict([], VerdictCard(threshold=0.3)) == ("pass", 0)
    assert compute_verdict([], VerdictCard(threshold=0))[0] == "reject"
    for score in np.float32([0.001, 0.1, 0.3, 0.7, 0.999]).tolist():
        assert compute_verdict([make_defect(score)], VerdictCard(threshold=score)) == ("reject", pytest.approx(score))
        assert compute_verdict([make_defect(score)], VerdictCard(threshold=score + 1e-6))[0] == "pass"


def test_near_threshold_scores_accumulate_but_low_scores_do_not():
    assert compute_verdict([make_defect(0.28)] * 2, VerdictCard(threshold=0.3))[0] == "reject"
    assert compute_verdict([make_defect(0.15)] * 300, VerdictCard(threshold=0.3))[0] == "pass"


@pytest.mark.parametrize(
    ("defect", "length_error", "expected"),
    [
        (make_defect(length=7.9), 2, "pass"),
        (make_defect(length=8), 2, "reject"),
        (make_defect(length=1), None, "reject"),
        (make_defect(length=None), 2, "reject"),
        (make_defect(length=1, class_name="crack"), 2, "reject"),
    ],
)
def test_ignore_below_requires_measured_length_plus_error(defect, length_error, expected):
    assert apply_rule([defect], ignore_below=10, length_error=length_error) == expected


def test_rule_accepts_max_count_defects_of_its_class_up_to_max_length():
    rule = {"max_count": 2, "max_length": 21, "length_error": 1}
    assert apply_rule([make_defect(), make_defect()], **rule) == "pass"
    assert apply_rule([make_defect(0.1), make_defect(), make_defect()], **rule) == "pass"
    assert apply_rule([make_defect(), make_defect(), make_defect()], **rule) == "reject"
    assert apply_rule([make_defect(class_name="crack")], **rule) == "reject"
    assert (
        apply_rule([make_defect(), make_defect(), make_defect(), make_defect(length=20)], **rule, ignore_below=10)
        == "pass"
    )
    assert apply_rule([make_defect(length=20.5)], **rule) == "reject"
    assert apply_rule([make_defect(length=None)], **rule) == "reject"
    assert apply_rule([make_defect()], max_count=2) == "reject"  # a format 1 model has no max_length


def test_count_without_max_length_raises_with_upgrade_hint():
    with pytest.raises(ValueError, match="Add `max_length_mm` or `max_length_px`"):
        RuleParams(max_count=3)
    rules = {"hole": RuleParams(max_count=3, max_length_mm=1.5)}
    assert convert_rules_to_pixels(rules, ["Hole"], 0.1)["Hole"].max_length == 15


def test_truncated_list_of_ignored_defects_rejects():
    assert apply_rule([make_defect()] * 99, ignore_below=10, length_error=0) == "pass"
    assert apply_rule([make_defect()] * 100, ignore_below=10, length_error=0) == "reject"


DETECTIONS = st.builds(make_defect, st.floats(0.001, 1), st.sampled_from(["pore", "chip"]), st.floats(1, 30))
CARDS = st.one_of(
    st.builds(VerdictCard, baseline_scores=st.fixed_dictionaries({"pore": st.floats(0, 1), "chip": st.floats(0, 1)})),
    st.just(VerdictCard(rules={"pore": AcceptanceRule(max_count=2, ignore_below=5, max_length=20, length_error=1)})),
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(DETECTIONS, min_size=4, max_size=9), DETECTIONS, CARDS)
def test_extra_detection_never_lowers_score(detections, extra_detection, card):
    assert compute_verdict([*detections, extra_detection], card)[1] >= compute_verdict(detections, card)[1] - 1e-12


def test_ground_truth_uses_same_rules_without_length_error():
    rules = {
        "pore": AcceptanceRule(ignore_below=10, length_error=5),
        "dent": AcceptanceRule(max_count=1, max_length=60),
    }

    def find_nonconforming_classes(*annotations):
        defects = Defects.from_arrays(
            [(0, 0, length, 2) for _, length in annotations], [label for label, _ in annotations]
        )
        return get_nonconforming_classes(Sample("a", 99, 99, defects), ["pore", "dent"], rules)

    assert find_nonconforming_classes((0, 9), (1, 50)) == []
    assert find_nonconforming_classes((0, 11), (1, 50)) == ["pore"]
    assert find_nonconforming_classes((1, 61)) == ["dent"]
    assert find_nonconforming_classes((0, 9), (1, 3), (1, 3)) == ["dent"]


def test_millimeters_convert_to_pixels_or_raise():
    rules = {"Pore": RuleParams(ignore_below_mm=0.5)}
    assert convert_rules_to_pixels(rules, ["pore"], 0.1)["pore"].ignore_below == pytest.approx(5)
    with pytest.raises(CastscanError, match="mm_per_pixel"):
        convert_rules_to_pixels(rules, ["pore"], None)
    with pytest.raises(CastscanError, match="Did you mean 'pores'"):
        convert_rules_to_pixels(rules, ["crack", "pores"], 0.1)
    with pytest.raises(ValueError, match="not both"):
        RuleParams(ignore_below_mm=1, ignore_below_px=1)
