"""Selection of the released model."""

from typing import Literal

from castscan.params.section import DetectorName, Section


class ReleaseParams(Section):
    detector: Literal[DetectorName, "best"] = "pinpoint"
    """The detector to release. `best` selects the one that scores highest on the val split."""
    runtimes: list[Literal["openvino-int8", "openvino", "onnx"]] = ["openvino-int8", "openvino", "onnx"]
    """The export formats to try, in order. The first that is as accurate on the val split as the trained model is
    released. If none is, the torch model is released."""
