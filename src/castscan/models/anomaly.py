"""The anomaly model's network: a frozen vision transformer and a small classifier of its patch features."""

import math

import torch
import torch.nn.functional as F
from timm.models import VisionTransformer
from torch import Tensor, nn

from castscan.errors import CastscanError
from castscan.models.common.backbones import create_pretrained_model, normalize_pixels
from castscan.models.common.weights import to_network_input

_HIDDEN_DIM = 128
# Patch logits range from about -3 on normal parts to 9 on obvious defects. These map them to the detection score scale.
_LOGIT_OFFSET, _TEMPERATURE = 3, 2


class AnomalyNetwork(nn.Module):
    """Maps uint8 pixels (batch x height x width x channels) to patch anomaly scores (batch x rows x columns)."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone_name: str, channel_count: int) -> None:
        super().__init__()
        hint = "`verdict.referee` in params.yaml. To release without an anomaly model, set that key to null"
        backbone = create_pretrained_model(backbone_name, hint, in_chans=channel_count)
        if not isinstance(backbone, VisionTransformer) or not _is_standard_vit(backbone):
            raise CastscanError(
                f"verdict.referee is {backbone_name}, which is not a vision transformer with one class token and "
                "learned position embeddings. Use vit_small_patch14_dinov2.lvd142m, or null."
            )
        self.backbone = backbone.requires_grad_(False)
        # Early blocks encode texture, and late blocks encode shape.
        self._output_depths = {math.ceil(len(backbone.blocks) * quarter / 4) for quarter in (1, 2, 3, 4)}
        feature_dim = len(self._output_depths) * backbone.embed_dim
        self.register_buffer("mean", torch.zeros(feature_dim))
        self.register_buffer("std", torch.ones(feature_dim))
        self.patch_classifier = nn.Sequential(
            nn.Linear(feature_dim, _HIDDEN_DIM),
            nn.ReLU(),
            nn.Linear(_HIDDEN_DIM, _HIDDEN_DIM),
            nn.ReLU(),
            nn.Linear(_HIDDEN_DIM, 1),
        )
        self.eval()

    def extract_features(self, pixels: Tensor) -> Tensor:
        """Return batch x rows x columns x feature_dim. timm's equivalent cannot be exported with a dynamic size."""
        model = self.backbone
        assert model.pos_embed is not None and model.cls_token is not None
        patch_size = model.patch_embed.patch_size[0]
        row_count, column_count = ((size + patch_size - 1) // patch_size for size in pixels.shape[1:3])
        images = normalize_pixels(to_network_input(pixels, pixels.device))
        patches = model.patch_embed.proj(
            F.interpolate(images, (row_count * patch_size, column_count * patch_size), mode="bilinear")
        )
        position_embedding = model.pos_embed[:, 1:].unflatten(1, model.patch_embed.grid_size).permute(0, 3, 1, 2)
        patches = patches + F.interpolate(position_embedding, (row_count, column_count), mode="bicubic")
        class_token = (model.cls_token + model.pos_embed[:, :1]).expand(pixels.shape[0], -1, -1)
        tokens, outputs = model.norm_pre(torch.cat([class_token, patches.flatten(2).transpose(1, 2)], dim=1)), []
        for depth, block in enumerate(model.blocks, 1):
            tokens = block(tokens)
            if depth in self._output_depths:
                outputs.append(model.norm(tokens[:, 1:]))
        return torch.cat(outputs, dim=-1).reshape(-1, row_count, column_count, len(self.mean))

    def standardize_features(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.patch_classifier(self.standardize_features(self.extract_features(pixels)))[..., 0]
        return ((logits - _LOGIT_OFFSET) / _TEMPERATURE).sigmoid()


def _is_standard_vit(model: VisionTransformer) -> bool:
    has_one_class_token = model.cls_token is not None and model.num_prefix_tokens == 1
    return has_one_class_token and model.pos_embed is not None and not model.no_embed_class
