"""Runs a GeneralizedRCNN stage by stage.

Its own `forward` returns losses only in training mode, does not support ignored regions and cannot skip a stage.
"""

import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from detectron2.modeling.proposal_generator.proposal_utils import find_top_rpn_proposals
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from castscan.errors import CastscanError
from castscan.model_card.plan import Plan
from castscan.models.common.ignore_mask import compute_ignore_mask
from castscan.models.common.protocol import Detector, Target
from castscan.models.frcnn.checkpoints import read_detectron2_checkpoint
from castscan.models.frcnn.networks import build_lightweight_network, build_published_network
from castscan.params.frcnn import ZOO_BACKBONE, ZOO_BACKBONE_ERROR_MESSAGE, FrcnnParams

LIGHTWEIGHT_PIXELS_PER_PROPOSAL = 1024


class RpnOutput(NamedTuple):
    """The region proposal network's predictions for each anchor, with one list item per pyramid level."""

    anchors: list[Boxes]
    logits: list[Tensor]  # batch x anchors
    deltas: list[Tensor]  # batch x anchors x 4


class FasterRcnn(Detector):
    def __init__(self, class_count: int, plan: Plan, params: FrcnnParams) -> None:
        super().__init__()
        self.params, self.is_lightweight = params, params.head_type == "lean"
        self.network = (build_lightweight_network if self.is_lightweight else build_published_network)(
            class_count, plan, params
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        features = self._extract_features(pixels)
        rpn_output = self._run_rpn_head(features)
        if not all(level.isfinite().all() for level in (*rpn_output.logits, *rpn_output.deltas)):
            # detectron2 would drop non-finite proposals. Return NaN instead, so that the inspection fails.
            return pixels.new_full((len(pixels), 1, 4), torch.nan), pixels.new_full((len(pixels), 1, 1), torch.nan)
        proposals = self._generate_proposals(rpn_output, pixels, is_training=False)
        predictor = self.network.roi_heads.box_predictor
        predictions = self._run_box_head(features, proposals)
        boxes = pad_sequence(list(predictor.predict_boxes(predictions, proposals)), batch_first=True)
        scores = pad_sequence(list(predictor.predict_probs(predictions, proposals)), batch_first=True)[..., :-1]
        if self.is_lightweight:
            # The RPN is trained on far more background than the box head, so the score combines both.
            objectness = pad_sequence(
                [instances.objectness_logits.sigmoid() for instances in proposals], batch_first=True
            )
            return boxes, scores * objectness[..., None].sqrt()
        # The published head regresses one box per class. Each becomes a prediction with a score for that class only.
        return boxes.unflatten(2, (-1, 4)).flatten(1, 2), torch.diag_embed(scores).flatten(1, 2)

    def compute_losses(self, pixels: Tensor, targets: list[Target]) -> dict[str, Tensor]:
        image_size = tuple(pixels.shape[2:])
        ground_truth = [
            Instances(image_size, gt_boxes=Boxes(target.boxes), gt_classes=target.labels) for target in targets
        ]
        rpn, roi_heads = self.network.proposal_generator, self.network.roi_heads
        features = self._extract_features(pixels)
        rpn_output = self._run_rpn_head(features)
        with EventStorage():
            anchor_labels, matched_boxes = rpn.label_and_sample_anchors(rpn_output.anchors, ground_truth)
            anchor_centers = Boxes.cat(rpn_output.anchors).get_centers()
            for labels, target in zip(anchor_labels, targets, strict=True):
                labels[compute_ignore_mask(anchor_centers, target) & (labels == 0)] = -1
            losses: dict[str, Tensor] = rpn.losses(
                rpn_output.anchors, rpn_output.logits, anchor_labels, rpn_output.deltas, matched_boxes
            )
            # In the RPN phases of alternating training, the frozen box head must not send gradients to the backbone.
            if any(parameter.requires_grad for parameter in roi_heads.parameters()):
                proposals = [
                    instances[~compute_ignore_mask(instances.proposal_boxes.get_centers(), target)]
                    for instances, target in zip(
                        self._generate_proposals(rpn_output, pixels, is_training=True), targets, strict=True
                    )
                ]
                rois = roi_heads.label_and_sample_proposals(proposals, ground_truth)
                losses |= roi_heads.box_predictor.losses(self._run_box_head(features, rois), rois)
        return {name.removeprefix("loss_"): loss for name, loss in losses.items()}

    def get_parameter_groups(self) -> dict[str, list[nn.Module]]:
        fpn = self.network.backbone
        return {
            "backbone": [fpn.bottom_up],
            "neck": [*fpn.lateral_convs, *fpn.output_convs],
            "proposals": [self.network.proposal_generator],
            "box_head": [self.network.roi_heads],
        }

    def load_imagenet_weights(self) -> None:
        if self.params.backbone == ZOO_BACKBONE:
            raise CastscanError(ZOO_BACKBONE_ERROR_MESSAGE)
        self.network.backbone.bottom_up.trunk.load_imagenet_weights()

    def read_checkpoint(self, path: Path) -> dict[str, Tensor]:
        if path.suffix not in (".pkl", ".pth"):
            return super().read_checkpoint(path)
        return {f"network.{key}": weight for key, weight in read_detectron2_checkpoint(path).items()}

    def _extract_features(self, pixels: Tensor) -> dict[str, Tensor]:
        if self.params.backbone == ZOO_BACKBONE:  # Caffe weights expect BGR
            pixels = (pixels.flip(1) - self.network.pixel_mean) / self.network.pixel_std
        features: dict[str, Tensor] = self.network.backbone(pixels)
        return features

    def _run_rpn_head(self, features: dict[str, Tensor]) -> RpnOutput:
        rpn = self.network.proposal_generator
        feature_maps = [features[name] for name in rpn.in_features]
        logits, deltas = rpn.rpn_head(feature_maps)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.meshgrid")  # detectron2 0.6 relies on its default indexing
            anchors = rpn.anchor_generator(feature_maps)
        return RpnOutput(
            anchors,
            [level.permute(0, 2, 3, 1).flatten(1).float() for level in logits],
            [level.permute(0, 2, 3, 1).reshape(len(level), -1, 4).float() for level in deltas],
        )

    @torch.no_grad()
    def _generate_proposals(self, rpn_output: RpnOutput, pixels: Tensor, *, is_training: bool) -> list[Instances]:
        rpn = self.network.proposal_generator
        batch_size, _, height, width = pixels.shape
        pre_nms_topk, post_nms_topk = rpn.pre_nms_topk[is_training], rpn.post_nms_topk[is_training]
        if self.is_lightweight:
            post_nms_topk = (
                2 * self.params.rois_per_image
                if is_training
                else min(post_nms_topk, height * width // LIGHTWEIGHT_PIXELS_PER_PROPOSAL)
            )
            pre_nms_topk = 2 * post_nms_topk
        boxes, logits = [], []
        for anchors, level_logits, deltas in zip(*rpn_output, strict=True):  # decode only the top-k anchors, for speed
            top_logits, top_indices = level_logits.topk(min(pre_nms_topk, len(anchors)))
            top_deltas = deltas.take_along_dim(top_indices[..., None], 1).flatten(0, 1)
            boxes.append(
                rpn.box2box_transform.apply_deltas(top_deltas, anchors.tensor[top_indices.flatten()]).view(
                    batch_size, -1, 4
                )
            )
            logits.append(top_logits)
        # training=False drops non-finite boxes, where True would raise. The trainer detects divergence from the loss.
        proposals: list[Instances] = find_top_rpn_proposals(
            boxes,
            logits,
            [(height, width)] * batch_size,
            rpn.nms_thresh,
            pre_nms_topk,
            post_nms_topk,
            0.0,
            training=False,
        )
        return proposals

    def _run_box_head(self, features: dict[str, Tensor], rois: list[Instances]) -> tuple[Tensor, Tensor]:
        roi_heads = self.network.roi_heads
        feature_maps = [features[name].float() for name in roi_heads.box_in_features]
        roi_features = roi_heads.box_pooler(feature_maps, [instances.proposal_boxes for instances in rois])
        logits, deltas = roi_heads.box_predictor(roi_heads.box_head(roi_features))
        return logits.float(), deltas.float()
