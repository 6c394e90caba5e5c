"""Repeat each batch size after a warm-up, and summarize the measurements. Shared by local and remote devices."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from castscan.benchmark.profiler import BatchProfile
from castscan.params.bench import BenchParams

type BenchmarkRow = dict[str, Any]

WARMUP_IMAGE_COUNT = 5
MAX_REPEAT_COUNT = 1000


class RoundTrip(NamedTuple):
    """The measurement of one batch, from reading its files to the response."""

    profile: BatchProfile
    upload_seconds: float | None
    end_to_end_seconds: float


def time_batches(
    send_batch: Callable[[Sequence[Path]], RoundTrip], image_paths: Sequence[Path], params: BenchParams
) -> list[BenchmarkRow]:
    path_iterator = cycle(image_paths)
    send_batch(list(islice(cycle(image_paths), WARMUP_IMAGE_COUNT)))
    rows = []
    # Largest first: a runtime compiles for recurring input shapes, which would dominate the time of a small batch.
    for batch_size in sorted(set(params.batch_sizes), reverse=True):
        round_trips: list[RoundTrip] = []
        deadline = time.perf_counter() + params.duration_seconds
        while len(round_trips) < params.min_repeats or (
            time.perf_counter() < deadline and len(round_trips) < MAX_REPEAT_COUNT
        ):
            round_trips.append(send_batch(list(islice(path_iterator, batch_size))))
        rows.append(summarize_round_trips(batch_size, round_trips))
    return rows[::-1]


def summarize_round_trips(batch_size: int, round_trips: Sequence[RoundTrip]) -> BenchmarkRow:
    profiles = [round_trip.profile for round_trip in round_trips]
    row: BenchmarkRow = {"batch": batch_size, "repeats": len(round_trips)}
    for name, durations in (
        ("upload", [round_trip.upload_seconds for round_trip in round_trips if round_trip.upload_seconds is not None]),
        ("inference", [profile.inference_s for profile in profiles]),
        ("end_to_end", [round_trip.end_to_end_seconds for round_trip in round_trips]),
    ):
        percentiles = np.percentile(durations, [50, 95]).round(6).tolist() if durations else (None, None)
        row[f"{name}_s"], row[f"{name}_p95_s"] = percentiles
    row["peak_memory_mb"] = round(max(profile.peak_memory_mb for profile in profiles), 1)
    if unmeasured := next((profile for profile in profiles if profile.joules is None), None):
        return row | {"peak_watts": None, "joules_per_photo": None, "power_note": unmeasured.power_note}
    return row | {
        "peak_watts": round(max(profile.peak_watts or 0 for profile in profiles), 2),
        "joules_per_photo": round(sum(profile.joules or 0 for profile in profiles) / (batch_size * len(profiles)), 5),
        "power_note": profiles[0].power_note,
    }
