"""The sensor files follow NVIDIA's Jetson developer guides and Linux's powercap documentation."""

import sys
import time
from types import SimpleNamespace

import pytest
from support.spot_model import detect_blobs, draw_part, encode_image, make_inspector

from castscan.benchmark.batches import RoundTrip, summarize_round_trips
from castscan.benchmark.power import SensorUnavailableError, find_sensor
from castscan.benchmark.profiler import BatchProfile, Profiler

ENERGY_RANGE_UJ = 262_143_328_850


def write_files(directory, **files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).write_text(f"{content}\n")
    return directory


def write_hwmon_sensor(root, address, *rails):
    for channel, (name, millivolts, milliamps) in enumerate(rails, 1):
        files = {f"in{channel}_label": name, f"in{channel}_input": millivolts, f"curr{channel}_input": milliamps}
        directory = write_files(root / f"bus/i2c/drivers/ina3221/1-00{address}/hwmon/hwmon{address % 10}", **files)
    return write_files(directory, in7_label="sum of shunt voltages", in7_input=5000)


def write_iio_sensor(root, address, **milliwatts):
    for channel, (name, power) in enumerate(milliwatts.items()):
        files = {f"rail_name_{channel}": name, f"in_power{channel}_input": power}
        write_files(root / f"bus/i2c/drivers/ina3221x/1-00{address}/iio:device{address % 10}", **files)


def write_rapl_zone(root, zone, name, energy):
    return write_files(root / "class/powercap" / zone, name=name, energy_uj=energy, max_energy_range_uj=ENERGY_RANGE_UJ)


def test_orin_nx_uses_total_rail_only(tmp_path):
    write_hwmon_sensor(tmp_path, 40, ("VDD_IN", 5000, 1400), ("VDD_CPU_GPU_CV", 5000, 400), ("VDD_SOC", 5000, 300))
    assert find_sensor("cuda", tmp_path).read_watts() == pytest.approx(7)


def test_agx_orin_sums_rails_and_counts_memory_once(tmp_path):
    write_hwmon_sensor(
        tmp_path, 40, ("VDD_GPU_SOC", 20000, 500), ("VDD_CPU_CV", 20000, 100), ("VIN_SYS_5V0", 5000, 800)
    )
    write_hwmon_sensor(tmp_path, 41, ("NC", 0, 0), ("VDDQ_VDD2_1V8AO", 5000, 200))
    assert find_sensor("cpu", tmp_path).read_watts() == pytest.approx(16)


def test_jetpack_4_milliwatts_are_converted(tmp_path):
    write_iio_sensor(tmp_path / "nano", 40, POM_5V_IN=4200, POM_5V_GPU=1000, POM_5V_CPU=900)
    write_iio_sensor(tmp_path / "agx", 40, GPU=3000, CPU=1000, SOC=1500)
    write_iio_sensor(tmp_path / "agx", 41, CV=0, VDDRQ=500, SYS5V=2000)
    assert [find_sensor("cuda", tmp_path / name).read_watts() for name in ("nano", "agx")] == pytest.approx([4.2, 8])


def test_rapl_sums_packages_across_counter_wraparound(tmp_path):
    zones = {"intel-rapl:0": "package-0", "intel-rapl:1": "package-1", "intel-rapl:0:0": "core"}
    zones |= {"intel-rapl:2": "psys", "intel-rapl-mmio:0": "package-0"}
    directories = [write_rapl_zone(tmp_path, zone, name, ENERGY_RANGE_UJ - 1_000_000) for zone, name in zones.items()]

    def consume_energy(pixels):
        for directory in directories:
            write_files(directory, next=2_000_000).joinpath("next").replace(directory / "energy_uj")
        time.sleep(0.05)
        return detect_blobs(pixels)

    profile = Profiler(make_inspector(consume_energy), tmp_path).profile_batch([encode_image(draw_part())])
    assert profile.joules == pytest.approx(6, rel=0.3)
    assert "RAPL" in profile.power_note


def test_energy_integrates_power_and_peak_is_sampled(tmp_path):
    directory = write_hwmon_sensor(tmp_path, 40, ("VDD_IN", 5000, 1000))

    def simulate_power_spike(pixels):
        for milliamps in (3000, 1000):
            write_files(directory, next=milliamps).joinpath("next").replace(directory / "curr1_input")
            time.sleep(0.2)
        return detect_blobs(pixels)

    profile = Profiler(make_inspector(simulate_power_spike), tmp_path).profile_batch([encode_image(draw_part())])
    assert profile.peak_watts == pytest.approx(15)
    assert 7 < profile.joules / profile.inference_s < 13


def test_nvml_reads_visible_gpu_and_is_not_used_for_cpu(tmp_path, monkeypatch):
    nvml = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetPowerUsage=[60_000, 250_500].__getitem__,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert [find_sensor(device, tmp_path).read_watts() for device in ("cuda", "cuda:1")] == [250.5, 60]
    with pytest.raises(SensorUnavailableError):
        find_sensor("cpu", tmp_path)


@pytest.mark.parametrize(("is_broken", "reason"), [(False, "no power sensor"), (True, "can't be read")])
def test_missing_sensor_gives_null_power_and_reason(tmp_path, is_broken, reason):
    if is_broken:
        write_rapl_zone(tmp_path, "intel-rapl:0", "package-0", "")
    row = summarize_round_trips(
        1, [RoundTrip(Profiler(make_inspector(), tmp_path).profile_batch([encode_image(draw_part())]), None, 1)]
    )
    assert (row["peak_watts"], row["joules_per_photo"], row["upload_s"]) == (None, None, None)
    assert reason in row["power_note"]


def test_row_has_median_p95_and_energy_per_image():
    profiles = [
        BatchProfile(inference_s=n, peak_memory_mb=n, peak_watts=n, joules=10, power_note="") for n in range(101)
    ]
    row = summarize_round_trips(5, [RoundTrip(profile, 2, profile.inference_s + 2) for profile in profiles])
    keys = ("inference_s", "inference_p95_s", "upload_s", "end_to_end_p95_s", "peak_watts", "joules_per_photo")
    assert [row[key] for key in keys] == [50, 95, 2, 97, 100, 2]
