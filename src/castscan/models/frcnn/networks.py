"""detectron2's GeneralizedRCNN in two configurations: the model zoo's, and a lightweight one for CPUs."""

import math

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, Backbone, GeneralizedRCNN, StandardROIHeads, build_resnet_backbone
from detectron2.modeling.anchor_generator import BufferList
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN
from torch import Tensor, nn

from castscan.model_card.plan import Plan
from castscan.models.common.feature_extractor import FeatureExtractor
from castscan.params.frcnn import ZOO_BACKBONE, FrcnnParams

LIGHTWEIGHT_POOLER_RESOLUTION = 5
ANCHORS_PER_DEFECT = 9
OBJECTNESS_PRIOR_LOGIT = -4.5  # nearly every anchor is background


class TimmBackbone(Backbone):
    def __init__(self, name: str, channel_count: int, strides: list[int]) -> None:
        super().__init__()
        self.trunk = FeatureExtractor(name, channel_count, strides)  # `trunk` is a state_dict key in saved weights
        self._out_features = _get_level_names("res", strides)
        self._out_feature_channels = dict(zip(self._out_features, self.trunk.out_channels, strict=True))
        self._out_feature_strides = dict(zip(self._out_features, strides, strict=True))

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return dict(zip(self._out_features, self.trunk(pixels), strict=True))


def build_published_network(class_count: int, plan: Plan, params: FrcnnParams) -> GeneralizedRCNN:
    """Build the model zoo's faster_rcnn_R_50_FPN, with identical state_dict keys."""
    strides = [4, 8, 16, 32]
    config = _build_config(class_count, [*strides, 64], strides)
    model = config.MODEL
    model.ANCHOR_GENERATOR.SIZES = [[32], [64], [128], [256], [512]]
    model.RPN.PRE_NMS_TOPK_TRAIN, model.RPN.PRE_NMS_TOPK_TEST, model.RPN.POST_NMS_TOPK_TRAIN = 2000, 1000, 1000
    model.ROI_BOX_HEAD.POOLER_RESOLUTION = 7
    if params.backbone == ZOO_BACKBONE:
        model.RESNETS.OUT_FEATURES, model.BACKBONE.FREEZE_AT = _get_level_names("res", strides), 0
        backbone = build_resnet_backbone(config, ShapeSpec(channels=3))
    else:
        backbone = TimmBackbone(params.backbone, plan.channels, strides)
    return _build_rcnn(config, FPN(backbone, _get_level_names("res", strides), 256, top_block=LastLevelMaxPool()))


def build_lightweight_network(class_count: int, plan: Plan, params: FrcnnParams) -> GeneralizedRCNN:
    strides = [plan.stride, 2 * plan.stride, 4 * plan.stride]
    config = _build_config(class_count, strides, strides)
    model = config.MODEL
    # One size gives three anchors per cell. `plan.anchors` replaces their shapes below.
    model.ANCHOR_GENERATOR.SIZES, model.ANCHOR_GENERATOR.OFFSET = [[32]], 0.5
    model.RPN.NMS_THRESH, model.RPN.BBOX_REG_LOSS_WEIGHT = 0.6, 2.0
    # Train on every anchor of a crop: a sample of 256 would rarely include the few hard negatives.
    model.RPN.BATCH_SIZE_PER_IMAGE = anchor_count = sum(3 * (plan.crop_size // stride) ** 2 for stride in strides)
    model.RPN.LOSS_WEIGHT = anchor_count / 32
    model.ROI_HEADS.BATCH_SIZE_PER_IMAGE, model.ROI_HEADS.POSITIVE_FRACTION = params.rois_per_image, 0.5
    model.ROI_BOX_HEAD.POOLER_RESOLUTION, model.ROI_BOX_HEAD.FC_DIM = LIGHTWEIGHT_POOLER_RESOLUTION, params.box_head_dim
    model.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG, model.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT = True, 0.5

    backbone = TimmBackbone(params.backbone, plan.channels, strides)
    network = _build_rcnn(config, FPN(backbone, _get_level_names("res", strides), params.fpn_channels, norm="BN"))
    half_sizes = torch.tensor(plan.anchors, dtype=torch.float32) / 2
    rpn = network.proposal_generator
    rpn.anchor_generator.cell_anchors = BufferList(torch.cat([-half_sizes, half_sizes], 1).split(3))
    rpn.anchor_matcher = match_top_k_anchors
    nn.init.kaiming_normal_(rpn.rpn_head.conv.weight)
    nn.init.constant_(rpn.rpn_head.objectness_logits.bias, OBJECTNESS_PRIOR_LOGIT)
    # Pool each box from the level on which it spans four to eight cells. detectron2's default suits far larger objects.
    network.roi_heads.box_pooler = ROIPooler(
        LIGHTWEIGHT_POOLER_RESOLUTION,
        [1 / stride for stride in strides],
        sampling_ratio=1,
        pooler_type="ROIAlignV2",
        canonical_box_size=4 * plan.stride,
        canonical_level=int(math.log2(plan.stride)),
    )
    return network


def match_top_k_anchors(ious: Tensor) -> tuple[Tensor, Tensor]:
    """Return each anchor's defect index and label: 1 positive, 0 background, -1 ignored. `ious` is defects x anchors.

    Every defect gets ANCHORS_PER_DEFECT anchors. An IoU threshold would give a pore one, and a large defect dozens.
    """
    if not len(ious):
        return ious.new_zeros(ious.shape[1], dtype=torch.int64), ious.new_zeros(ious.shape[1], dtype=torch.int8)
    top_k_mask = torch.zeros_like(ious).scatter_(1, ious.topk(ANCHORS_PER_DEFECT).indices, 1)
    match_scores, defect_indices = (ious + top_k_mask).max(0)
    return defect_indices, torch.where(match_scores > 1, 1, torch.where(match_scores > 0.5, -1, 0)).to(torch.int8)


def _build_config(class_count: int, rpn_strides: list[int], roi_strides: list[int]) -> CfgNode:
    config = get_cfg()
    model = config.MODEL
    model.RPN.IN_FEATURES, model.ROI_HEADS.IN_FEATURES = (
        _get_level_names("p", rpn_strides),
        _get_level_names("p", roi_strides),
    )
    model.ROI_HEADS.NUM_CLASSES = class_count
    model.ROI_BOX_HEAD.NAME, model.ROI_BOX_HEAD.NUM_FC = "FastRCNNConvFCHead", 2
    return config


def _build_rcnn(config: CfgNode, fpn: FPN) -> GeneralizedRCNN:
    feature_shapes = fpn.output_shape()
    return GeneralizedRCNN(
        backbone=fpn,
        proposal_generator=RPN(config, feature_shapes),
        roi_heads=StandardROIHeads(config, feature_shapes),
        pixel_mean=config.MODEL.PIXEL_MEAN,
        pixel_std=config.MODEL.PIXEL_STD,
    )


def _get_level_names(prefix: str, strides: list[int]) -> list[str]:
    return [f"{prefix}{int(math.log2(stride))}" for stride in strides]
