import copy
import shutil

import pytest
import timm
import torch
from safetensors.torch import load
from support.spotted_dataset import make_plan
from support.tiny_training import BACKBONE, train_tiny_model, write_tiny_dataset
from timm.models._hub import save_for_hf

import castscan
from castscan.errors import CastscanError
from castscan.models import build_detector
from castscan.models.common.backbones import create_timm_backbone
from castscan.models.pinpoint.fusion import FusedConv, fuse_early_layers
from castscan.models.pinpoint.refinement_head import RefinementHead


@pytest.mark.parametrize("backbone_name", ["mobilenetv4_conv_small", "resnet18"])
def test_conv_bn_fusion_preserves_features(backbone_name):
    torch.manual_seed(0)
    backbone, pixels = create_timm_backbone(backbone_name, 1, [8, 16]), torch.randn(4, 1, 64, 64)
    backbone(pixels * 3 + 1)  # updates the batch norm statistics
    fused_backbone = copy.deepcopy(backbone)
    fuse_early_layers(fused_backbone, 1)
    assert any(isinstance(layer, FusedConv) for layer in fused_backbone.modules())
    torch.testing.assert_close(fused_backbone.eval()(pixels), backbone.eval()(pixels), atol=1e-4, rtol=1e-4)


def test_tta_boxes_are_flip_equivariant():
    torch.manual_seed(0)
    detector = build_detector("pinpoint", 2, make_plan(stride=8), {"flips": True})
    torch.nn.init.normal_(detector.head.weight, std=1)
    pixels = torch.rand(2, 1, 32, 64) * 255
    for _ in range(20):
        detector(pixels)  # updates the batch norm statistics, without which the output is nearly constant
    boxes, flipped_boxes = (detector.eval()(batch)[0].view(2, 4, 8, 4) for batch in (pixels, pixels.flip(3)))
    x1, y1, x2, y2 = flipped_boxes.flip(2).unbind(-1)
    torch.testing.assert_close(torch.stack([64 - x2, y1, 64 - x1, y2], -1), boxes, atol=0.01, rtol=1e-3)


def test_unknown_backbone_error_includes_name():
    with pytest.raises(CastscanError, match="mobilenet9"):
        build_detector("pinpoint", 1, make_plan(), {"backbone": "mobilenet9"})


@pytest.mark.usefixtures("in_tmp_path")
def test_backbone_directory_is_loaded_and_not_needed_for_inference(tmp_path):
    backbone = timm.create_model(BACKBONE)
    save_for_hf(backbone, tmp_path / "backbone", safe_serialization=True)
    dataset = write_tiny_dataset(tmp_path / "data")
    weights = load(
        train_tiny_model(dataset, tmp_path, {"backbone": str(tmp_path / "backbone"), "start": None, "steps": 2})
    )
    torch.testing.assert_close(weights["backbone.conv_stem.weight"], backbone.conv_stem.weight.sum(1, keepdim=True))
    shutil.rmtree(tmp_path / "backbone")
    assert castscan.load(tmp_path / "model").inspect(dataset.get_path(dataset.samples[0]))["verdict"] != "error"


def test_missing_backbone_weights_raise_with_hint(tmp_path):
    save_for_hf(timm.create_model(BACKBONE), tmp_path, safe_serialization=True)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(CastscanError, match=r"model\.safetensors.*Copy it again"):
        build_detector("pinpoint", 1, make_plan(), {"backbone": str(tmp_path)}).load_imagenet_weights()


def compute_refinement_deltas(logits):
    torch.manual_seed(0)
    head, features = RefinementHead(8, 1, 8).eval(), torch.randn(1, 8, 8, 8)
    torch.nn.init.normal_(head.change.weight)
    boxes = torch.tensor([20.0, 20, 40, 44]).repeat(1, 64, 1)
    return [refined - initial for refined, initial in zip(head(features, boxes, logits), (boxes, logits), strict=True)]


def test_refinement_changes_only_top_k_cells():
    for deltas in compute_refinement_deltas(torch.arange(64.0).view(1, 64, 1)):
        assert deltas[0].any(dim=1).tolist() == [False] * 33 + [True] * 31


def test_refinement_is_continuous_at_top_k_cutoff():
    logits = torch.arange(64.0).view(1, 64, 1).repeat(2, 1, 1)
    logits[0, 31], logits[1, 31] = 32 - 1e-4, 32 + 1e-4
    torch.testing.assert_close(
        compute_refinement_deltas(logits[:1]), compute_refinement_deltas(logits[1:]), atol=0.02, rtol=0
    )


def test_refinement_samples_features_at_box_location():
    torch.manual_seed(0)
    features = torch.randn(1, 8, 8, 16, requires_grad=True)
    boxes = torch.tensor([88.0, 8, 104, 24]).repeat(1, 128, 1)  # columns 11 and 12, rows 1 and 2
    RefinementHead(8, 1, 8).eval()(features, boxes, torch.arange(128.0).view(1, 128, 1))[1].sum().backward()
    sampled_cells = features.grad[0].any(dim=0).nonzero()
    assert [sampled_cells.amin(0).tolist(), sampled_cells.amax(0).tolist()] == [[0, 10], [3, 13]]
