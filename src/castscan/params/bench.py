"""The devices and batch sizes to benchmark."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from castscan.params.section import Section

MAX_BATCH_SIZE = 100


class BenchDevice(Section):
    name: str = Field(min_length=1)
    """The device's name in the results."""
    device: str = Field("cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    """For a local device, this is `cpu`, `cuda` or `cuda:N`."""
    runtime: Literal["torch", "onnx", "openvino", "openvino-int8"] | None = None
    """For a local device, the format that each model is exported to. With null, each is timed in its own format."""
    url: str | None = Field(None, pattern=r"^https?://[^\s/?#]+(/[^\s?#]*)?$")
    """For a remote device, the URL at which its `castscan serve` listens."""
    token_variable: str = "CASTSCAN_TOKEN"
    """For a remote device, the environment variable that holds its token."""

    @model_validator(mode="after")
    def _check_remote_options(self) -> Self:
        if self.url and (self.runtime or self.device != "cpu"):
            raise ValueError("a device with a `url` uses its server's settings: remove `device` and `runtime`")
        if self.url and "@" in urlsplit(self.url).netloc:
            raise ValueError(
                "`url` contains credentials, and params.yaml is stored in git: put the token in the environment "
                "variable that `token_variable` names"
            )
        return self


class BenchParams(Section):
    batch_sizes: list[Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)]] = Field(
        [1, 5, 10, 25], min_length=1, alias="batches"
    )
    """The batch sizes to time."""
    duration_seconds: float = Field(0.4, ge=0, le=600, alias="seconds")
    """The approximate time, in seconds, for which each batch size is repeated on each model and device."""
    min_repeats: int = Field(2, ge=1, le=1000)
    """The minimum number of timed runs of each batch size. A meaningful 95th percentile needs 20."""
    devices: list[BenchDevice] = [BenchDevice(name="cpu"), BenchDevice(name="cuda", device="cuda")]
    """The local and remote devices to benchmark. A device that is absent is reported as absent."""

    @model_validator(mode="after")
    def _check_unique_names(self) -> Self:
        if len({device.name for device in self.devices}) < len(self.devices):
            raise ValueError("two devices have the same name")
        return self
