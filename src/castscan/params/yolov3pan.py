"""YOLOv3 with a bottom-up path. The defaults suit a CPU; the `turbocharger` preset sets the published values."""

from typing import Literal

from pydantic import Field

from castscan.params.recipe import Recipe


class YoloV3PanParams(Recipe):
    learning_rate: float = Field(5e-3, gt=0, le=1, alias="rate")
    """The peak learning rate."""
    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    """A timm model's name, or a directory that holds one. Darknet53 is `darknet53.c2ns_in1k`."""
    width_multiplier: float = Field(0.25, ge=0.0625, le=2, alias="width")
    """The number of channels in the neck and heads, as a multiple of YOLOv3's."""
    convolution_count: Literal[1, 3, 5] = Field(1, alias="convolutions")
    """The number of convolutions in each block of the neck. YOLOv3 has 5."""
    use_bottom_up_path: bool = Field(True, alias="bottom_up")
    """Whether to add the bottom-up path. Without it, the network is plain YOLOv3."""
    downsampling: Literal["separable", "ordinary"] = "separable"
    """The type of the stride-2 convolution in the bottom-up path."""
    anchor_matching: Literal["best", "nearby"] = Field("nearby", alias="matching")
    """`best` assigns a defect to one anchor in one cell, as published. `nearby` assigns it to three anchors in three
    cells."""
    box_loss: Literal["ciou", "yolo"] = "ciou"
    """The box regression loss. `yolo` is cross-entropy on the center and squared error on the size."""
    box_loss_weight: float = Field(1, gt=0, le=100, alias="box_weight")
    """The weight of the box loss, λ_coord."""
    no_object_loss_weight: float = Field(1, gt=0, le=100, alias="empty_weight")
    """The weight of the objectness loss where there is no defect, λ_noobj."""
    label_smoothing: float = Field(0.01, ge=0, lt=1, alias="smoothing")
    """The label smoothing factor, α."""
