"""ultralytics' YOLOv5. The defaults suit a CPU; the `diecast` preset sets the published values."""

from pydantic import Field

from castscan.params.recipe import Recipe


class YoloV5Params(Recipe):
    learning_rate: float = Field(5e-3, gt=0, le=1, alias="rate")
    """The peak learning rate."""
    backbone: str = "mobilenetv4_conv_small.e2400_r224_in1k"
    """A timm model's name, or a directory that holds one. `yolov5n`, `s`, `m`, `l` or `x` selects that whole
    network instead."""
    width_multiplier: float = Field(0.125, ge=0.0625, le=1.25, alias="width")
    """With a timm backbone, the number of channels in the neck, as a multiple of YOLOv5l's."""
    dfl_bin_count: int = Field(8, ge=4, le=32, alias="bins")
    """With a timm backbone, the maximum distance from a cell to a box's edge, in cells. YOLOv5 has 16."""
