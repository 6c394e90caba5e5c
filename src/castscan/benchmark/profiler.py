"""Time one batch and sample memory and power, on the machine that runs it."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, ConfigDict

from castscan.benchmark.power import SYSFS, PowerSensor, SensorUnavailableError, find_sensor
from castscan.errors import CastscanError
from castscan.inspector import Inspector

SAMPLE_INTERVAL_SECONDS = 0.01


class BatchProfile(BaseModel):
    """The measurements of one batch, taken on the device."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    inference_s: float
    """From the images' bytes to their records."""
    peak_memory_mb: float
    """The resident memory of the process."""
    peak_watts: float | None
    joules: float | None
    power_note: str
    """The name of the power sensor, or why there is none."""


class Profiler:
    def __init__(self, inspector: Inspector, sysfs: Path = SYSFS) -> None:
        self._inspector = inspector
        self._sensor: PowerSensor | SensorUnavailableError
        try:
            self._sensor = find_sensor(inspector.device, sysfs)
        except SensorUnavailableError as error:
            self._sensor = error

    def profile_batch(self, images: Sequence[bytes]) -> BatchProfile:
        inspector = self._inspector
        with ResourceSampler(self._sensor) as sampler:
            start_time = time.perf_counter()
            records = [inspector.inspect(images[0])] if len(images) == 1 else list(inspector.inspect_all(images))
            seconds = time.perf_counter() - start_time
        if cause := next((record["error"] for record in records if record["verdict"] == "error"), None):
            raise CastscanError(f"An image of the batch was not inspected: {cause}")
        return sampler.build_profile(seconds)


class ResourceSampler:
    """A context manager that samples memory and power in a background thread."""

    def __init__(self, sensor: PowerSensor | SensorUnavailableError) -> None:
        self._sensor = sensor
        self._process = psutil.Process()
        self._peak_memory_bytes = 0
        self._power_samples: list[tuple[float, float]] = []  # seconds since the previous sample, and watts
        self._last_sample_time = time.perf_counter()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_sampling_loop)

    def __enter__(self) -> Self:
        self._add_sample()
        self._power_samples.clear()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()
        self._add_sample()

    def build_profile(self, seconds: float) -> BatchProfile:
        peak_watts = joules = None
        if isinstance(self._sensor, PowerSensor):
            # An energy counter updates about once per millisecond, so a short last interval can show a spurious peak.
            peak_watts = max(watts for _, watts in self._power_samples[:-1] or self._power_samples)
            joules = sum(interval * watts for interval, watts in self._power_samples)
        note = self._sensor.name if isinstance(self._sensor, PowerSensor) else str(self._sensor)
        return BatchProfile(
            inference_s=seconds,
            peak_memory_mb=self._peak_memory_bytes / 1e6,
            peak_watts=peak_watts,
            joules=joules,
            power_note=note,
        )

    def _run_sampling_loop(self) -> None:
        while not self._stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            self._add_sample()

    def _add_sample(self) -> None:
        self._peak_memory_bytes = max(self._peak_memory_bytes, self._process.memory_info().rss)
        if isinstance(self._sensor, PowerSensor):
            try:
                watts, now = self._sensor.read_watts(), time.perf_counter()
            except Exception as error:  # any driver error invalidates the whole power measurement
                self._sensor = SensorUnavailableError(f"the power sensor failed during the run: {error}")
                return
            self._power_samples.append((now - self._last_sample_time, watts))
            self._last_sample_time = now
