"""Helpers for the benchmarks of `benchmarks.line`."""

import multiprocessing
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def print_metric(name: str, value: float, minimum: float | None = None, maximum: float | None = None) -> None:
    target = ""
    if minimum is not None:
        target = f"at least {minimum:g}: {'met' if value >= minimum else 'MISSED'}"
    if maximum is not None:
        target = f"at most {maximum:g}: {'met' if value <= maximum else 'MISSED'}"
    print(f"{name:<66}{value:>9.4g}  {target}", flush=True)


def time_calls(function: Callable[[Any], object], items: Iterable[Any]) -> list[float]:
    durations = []
    for item in items:
        start_time = time.perf_counter()
        function(item)
        durations.append(time.perf_counter() - start_time)
    return durations


def start_isolated_process() -> ProcessPoolExecutor:
    """Spawn a process that shares no memory, threads or settings with another implementation."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
