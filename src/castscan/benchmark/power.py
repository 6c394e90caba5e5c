"""Power sensors: NVML, a Jetson's INA3221 and RAPL. Without a sensor, power is not reported, never estimated."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from castscan.benchmark.hardware import open_nvml_device

SYSFS = Path("/sys")
TOTAL_RAILS = ("VDD_IN", "POM_5V_IN")
# Unconnected, the chip's own sum, and AGX Orin's memory rail, which VIN_SYS_5V0 includes.
EXCLUDED_RAILS = ("NC", "sum of shunt voltages", "VDDQ_VDD2_1V8AO")

type PowerReader = Callable[[], float]


class PowerSensor(NamedTuple):
    name: str  # includes the components that it measures
    read_watts: PowerReader  # instantaneous; for an energy counter, the mean since the previous call


class SensorUnavailableError(Exception):
    """No readable power sensor measures the device."""


def find_sensor(device: str, sysfs: Path = SYSFS) -> PowerSensor:
    """Return the sensor that measures `device`. A GPU's sensor is never used for a CPU, or vice versa."""
    try:
        sensor = _find_jetson_sensor(sysfs) or (
            _find_rapl_sensor(sysfs) if device == "cpu" else _find_nvml_sensor(device)
        )
        sensor.read_watts()
    except PermissionError as error:
        raise SensorUnavailableError(f"no permission to read {error.filename}") from error
    except (OSError, ValueError) as error:
        raise SensorUnavailableError(f"the power sensor can't be read: {error}") from error
    return sensor


def _find_jetson_sensor(sysfs: Path) -> PowerSensor | None:
    drivers = sysfs / "bus/i2c/drivers"
    rails: dict[str, PowerReader] = {}
    for label in sorted(drivers.glob("ina3221/*/hwmon/hwmon*/in?_label")):  # JetPack 5 and later
        millivolts, milliamps = (label.with_name(f"{kind}{label.name[2]}_input") for kind in ("in", "curr"))
        rails[label.read_text().strip()] = _make_product_reader(1e-6, millivolts, milliamps)
    for label in sorted(drivers.glob("ina3221x/*/iio*/rail_name_?")):  # JetPack 4
        rails[label.read_text().strip()] = _make_product_reader(
            1e-3, label.with_name(f"in_power{label.name[-1]}_input")
        )
    names = [name for name in rails if name in TOTAL_RAILS] or [name for name in rails if name not in EXCLUDED_RAILS]
    if not names:
        return None
    return PowerSensor(f"Jetson INA3221: {' + '.join(names)}", lambda: sum(rails[name]() for name in names))


def _make_product_reader(factor: float, *paths: Path) -> PowerReader:
    return lambda: factor * math.prod(int(path.read_text()) for path in paths)


def _find_rapl_sensor(sysfs: Path) -> PowerSensor:
    # The other zones are subsets or supersets of a package.
    zones = sorted(sysfs.glob("class/powercap/intel-rapl:*"))
    packages = [_EnergyCounter(zone) for zone in zones if (zone / "name").read_text().startswith("package")]
    if not packages:
        raise SensorUnavailableError("no power sensor: this machine exposes neither RAPL nor a Jetson's INA3221")
    return PowerSensor("RAPL: the CPU packages", lambda: sum(package.read_watts() for package in packages))


class _EnergyCounter:
    """One RAPL zone's counter of microjoules, which wraps around at `max_energy_range_uj`."""

    def __init__(self, zone: Path) -> None:
        self._path = zone / "energy_uj"
        self._range = int((zone / "max_energy_range_uj").read_text())
        self._energy, self._time = int(self._path.read_text()), time.perf_counter()

    def read_watts(self) -> float:
        energy, now = int(self._path.read_text()), time.perf_counter()
        watts = (energy - self._energy) % self._range / 1e6 / (now - self._time)
        self._energy, self._time = energy, now
        return watts


def _find_nvml_sensor(device: str) -> PowerSensor:
    try:
        nvml, handle = open_nvml_device(device)
        nvml.nvmlDeviceGetPowerUsage(handle)
    except ImportError as error:
        raise SensorUnavailableError("no power sensor: NVML requires the nvidia-ml-py package") from error
    except Exception as error:  # NVML's exception classes are not available before it is imported
        raise SensorUnavailableError(f"no power sensor: NVML reports {error}") from error
    return PowerSensor("NVML: the GPU board", lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000)
