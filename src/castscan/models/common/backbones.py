"""Pretrained timm backbones, by model name or from a local directory."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from torch import Tensor, nn

from castscan.errors import CastscanError
from castscan.models.common.weights import load_matching_weights
from castscan.transforms.preprocessing import PADDING_VALUE

_PIXEL_STD = 58  # of ImageNet, in gray levels


def create_timm_backbone(name: str, channel_count: int, strides: Sequence[int]) -> Any:
    """Create a randomly initialized network that returns one feature map per stride, truncated after the last.

    Its `feature_info.channels()` returns their channel counts.
    """
    _validate_backbone_name(name)
    architecture = resolve_architecture(name)
    try:
        full_model: Any = timm.create_model(architecture, features_only=True)
        reductions = full_model.feature_info.reduction()
        indices = [len(reductions) - 1 - reductions[::-1].index(stride) for stride in strides]
    except (RuntimeError, ValueError) as error:
        raise CastscanError(f"The backbone {name!r} has no feature maps at strides {list(strides)}.") from error
    network: Any = timm.create_model(architecture, features_only=True, in_chans=channel_count, out_indices=indices)
    if hasattr(network, "blocks"):  # timm's MobileNets and EfficientNets would still run their unused later stages
        network.blocks = network.blocks[: max(stage["stage"] for stage in network.feature_info.get_dicts())]
    return network


def load_pretrained_weights(module: nn.Module, name: str, channel_count: int) -> None:
    """Load ImageNet weights into a `module` from `create_timm_backbone`."""
    hint = (
        "the detector's `backbone` in params.yaml. To train without them, which needs far more images and time, "
        "set its `start: random`"
    )
    load_matching_weights(
        module, create_pretrained_model(name, hint, in_chans=channel_count, features_only=True).state_dict(), name
    )


def create_pretrained_model(name: str, hint: str, **options: Any) -> nn.Module:
    """`hint` ends the error for a failed download, and names the params.yaml key that accepts a directory."""
    source = f"local-dir:{name}" if Path(name).is_dir() else name
    _validate_backbone_name(name)
    try:
        logging.getLogger("timm").setLevel(logging.ERROR)  # suppress the warning about unused classifier weights
        return timm.create_model(source, pretrained=True, **options)
    except Exception as error:  # the hub client raises many unrelated exception types
        if source != name:
            raise CastscanError(f"The backbone {name} has no readable model.safetensors. Copy it again.") from error
        raise CastscanError(
            f"Could not get the pretrained weights of {name!r} ({type(error).__name__}).\n"
            f"On a computer with internet access, download config.json and model.safetensors from "
            f"https://huggingface.co/timm/{name} into a directory, and set that directory as {hint}."
        ) from error


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Scale gray levels to the input range of ImageNet pretraining."""
    return (pixels - PADDING_VALUE) / _PIXEL_STD


def _validate_backbone_name(name: str) -> None:
    if not timm.is_model(resolve_architecture(name)):
        raise CastscanError(f"The backbone {name!r} is neither a timm model nor a directory that contains one.")


def resolve_architecture(name: str) -> str:
    """Return timm's model name for the backbone `name`. The model card stores it instead of a local path."""
    if not (config_path := Path(name) / "config.json").is_file():
        return name
    try:
        return str(json.loads(config_path.read_bytes())["architecture"])
    except (ValueError, KeyError, TypeError) as error:
        raise CastscanError(
            f"{config_path} has no `architecture` key, so the backbone was not saved by timm."
        ) from error
