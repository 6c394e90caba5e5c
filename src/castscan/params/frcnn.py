"""detectron2's Faster R-CNN. The defaults suit a CPU; the `diecast` preset sets the published values."""

from typing import Literal, Self

from pydantic import Field, model_validator

from castscan.params.recipe import Recipe

ZOO_BACKBONE = "R-50"
ZOO_BACKBONE_ERROR_MESSAGE = (
    f"The backbone {ZOO_BACKBONE} has frozen batch norm and no pretrained weights, so it needs `heads: published` and "
    "a detectron2 checkpoint as `start`. To train without a checkpoint, set `backbone: resnet50.a1_in1k`."
)


class FrcnnParams(Recipe):
    learning_rate: float = Field(3e-3, gt=0, le=1, alias="rate")
    """The peak learning rate."""
    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    """A timm model's name, or a directory that holds one. For detectron2's checkpoints, use `R-50`, its ResNet-50."""
    head_type: Literal["lean", "published"] = Field("lean", alias="heads")
    """`published` uses detectron2's feature pyramid, anchors and heads unchanged. `lean` uses lightweight ones, which
    are sized by the keys below."""
    fpn_channels: int = Field(32, ge=8, le=512, alias="channels")
    """The number of channels in the feature pyramid, with `heads: lean`."""
    box_head_dim: int = Field(128, ge=16, le=2048, alias="hidden")
    """The width of the box head's two hidden layers, with `heads: lean`."""
    rois_per_image: int = Field(16, ge=4, le=512, alias="regions")
    """The number of proposals per training crop that the box head is trained on, with `heads: lean`."""

    @model_validator(mode="after")
    def _check_zoo_backbone(self) -> Self:
        if self.backbone == ZOO_BACKBONE and (self.head_type != "published" or self.initial_weights == "random"):
            raise ValueError(ZOO_BACKBONE_ERROR_MESSAGE)
        return self
