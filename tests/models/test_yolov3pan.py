import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.painted_dataset import PLAN, load_preset_params, make_target

from castscan.models import build_detector
from castscan.models.yolov3pan.grid import AnchorGrid
from castscan.models.yolov3pan.loss import compute_yolo_losses, match_anchors
from castscan.params.yolov3pan import YoloV3PanParams

STRIDES = [8, 16, 32]
ANCHOR_SIZES = torch.tensor(PLAN.anchors)


def count_preset_parameters(**overrides):
    with torch.device("meta"):
        detector = build_detector(
            "yolov3pan", 4, PLAN, load_preset_params("turbocharger").yolov3pan.model_dump() | overrides
        )
    return sum(weight.numel() for weight in detector.parameters())


def test_plain_yolov3_parameter_count_matches_published():
    assert count_preset_parameters(bottom_up=False) == 61_539_889


def test_bottom_up_path_parameter_count_approximates_published():
    assert count_preset_parameters() == pytest.approx(75_565_105, rel=0.02)
    assert count_preset_parameters(downsampling="ordinary") > count_preset_parameters() + 1_000_000


def make_grid(height, width, use_nearby=False):
    feature_maps = [torch.empty(1, 1, height // stride, width // stride) for stride in STRIDES]
    return AnchorGrid.from_feature_maps(feature_maps, STRIDES, ANCHOR_SIZES, 2 if use_nearby else 1)


def compute_losses(outputs, target, **overrides):
    params = YoloV3PanParams(
        anchor_matching="best", box_loss_weight=5, no_object_loss_weight=0.5, label_smoothing=0.1, **overrides
    )
    losses = compute_yolo_losses(
        outputs, make_grid(32, 32), match_anchors([target], ANCHOR_SIZES, STRIDES, (32, 32), False), [target], params
    )
    return {name: loss.item() for name, loss in losses.items()}


class TestClosedFormLosses:
    """A 32 px image has 16 + 4 + 1 cells, so 63 anchors. Its one defect, of class 1, is 12 x 14 centered at (10, 22).

    The best match is the 10 x 13 anchor in column 1 and row 2 of the finest grid: index (2 * 4 + 1) * 3 = 27.
    With outputs of 0, that anchor predicts 10 x 13 centered at (12, 20).
    """

    target = make_target([[4, 15, 16, 29]], [1])

    @pytest.fixture
    def outputs(self):
        outputs = torch.zeros(1, 63, 7)
        outputs[0, 27, 4:] = torch.tensor([math.log(3), -math.log(4), math.log(9)])  # logits of 0.75, 0.2 and 0.9
        return outputs

    def test_ciou_loss(self, outputs):
        iou = 9 * 11.5 / (130 + 168 - 9 * 11.5)
        distance_term = (2**2 + 2**2) / (13**2 + 15.5**2)
        aspect_term = 4 / math.pi**2 * (math.atan(12 / 14) - math.atan(10 / 13)) ** 2
        ciou = iou - distance_term - aspect_term**2 / (1 - iou + aspect_term)
        assert compute_losses(outputs, self.target) == pytest.approx(
            {
                "box": 5 * (1 - ciou),
                "objectness": -math.log(0.75) + 0.5 * 62 * math.log(2),
                # The smoothed labels are 0.05 and 0.95.
                "class": -(0.05 * math.log(0.2) + 0.95 * math.log(0.8) + 0.95 * math.log(0.9) + 0.05 * math.log(0.1)),
            },
            rel=1e-5,
        )

    def test_center_size_loss(self, outputs):
        outputs[0, 27, 0] = math.log(1 / 4)  # the predicted offsets are (0.2, 0.5), and the targets (0.25, 0.75)
        center_loss = -(0.25 * math.log(0.2) + 0.75 * math.log(0.8)) + math.log(2)
        size_loss = math.log(12 / 10) ** 2 + math.log(14 / 13) ** 2
        assert compute_losses(outputs, self.target, box_loss="yolo")["box"] == pytest.approx(
            5 * (center_loss + size_loss), rel=1e-5
        )

    def test_unmatched_overlapping_prediction_has_no_objectness_loss(self, outputs):
        outputs[0, 28, 2:4] = torch.tensor([12 / 16, 14 / 30]).log()
        expected = -math.log(0.75) + 0.5 * 61 * math.log(2)
        assert compute_losses(outputs, self.target)["objectness"] == pytest.approx(expected, rel=1e-5)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.floats(0, 94), st.floats(0, 62), st.floats(1, 96), st.floats(1, 64), st.booleans())
def test_defect_center_is_within_offset_range_of_matched_anchors(x, y, width, height, use_nearby):
    target = make_target([[x, y, min(96, x + width), min(64, y + height)]], [0])
    matches = match_anchors([make_target(), target], ANCHOR_SIZES, STRIDES, (64, 96), use_nearby)
    anchors = make_grid(64, 96, use_nearby).select_anchors(matches.anchor_indices)
    center = (target.boxes[:, :2] + target.boxes[:, 2:]) / 2
    assert len(set(matches.anchor_indices.tolist())) == len(matches.anchor_indices) >= (3 if use_nearby else 1)
    assert (matches.batch_indices == 1).all()
    assert ((center - anchors.centers).abs() <= anchors.offset_ranges / 2 + 1e-4).all()


@pytest.mark.parametrize(
    "overrides",
    [{"convolutions": 3}, {"bottom_up": False}, {"downsampling": "ordinary"}, {"box_loss": "yolo"}],
)
def test_all_weights_receive_gradients_with_each_option(overrides):
    detector = build_detector("yolov3pan", 2, PLAN, overrides)
    target = make_target([[2, 2, 12, 15], [10, 4, 60, 62], [0, 0, 128, 128]], [0, 1, 1])
    sum(detector.compute_losses(torch.rand(2, 3, 128, 128) * 255, [target, make_target()]).values()).backward()
    assert all(
        weight.grad.isfinite().all() and weight.grad.any() for weight in detector.parameters() if weight.ndim > 1
    )
