"""Benchmark a model on this machine, in a subprocess so that the peak memory is that model's alone."""

import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from castscan.benchmark.batches import BenchmarkRow, RoundTrip, time_batches
from castscan.benchmark.hardware import describe_hardware
from castscan.benchmark.profiler import Profiler
from castscan.errors import CastscanError
from castscan.loading import load
from castscan.model_card import ModelCard
from castscan.params.bench import BenchParams


def time_local_model(
    model_directory: Path, device: str, image_paths: Sequence[Path], params: BenchParams
) -> list[BenchmarkRow]:
    # The fork server imports torch once for all torch models. An exported model is spawned without it.
    uses_forkserver = (
        ModelCard.read(model_directory).runtime == "torch" and "forkserver" in multiprocessing.get_all_start_methods()
    )
    context = multiprocessing.get_context("forkserver" if uses_forkserver else "spawn")
    if uses_forkserver:
        context.set_forkserver_preload(["torch", "timm", __name__])
    with ProcessPoolExecutor(1, context) as executor:
        try:
            return executor.submit(_time_in_process, model_directory, device, image_paths, params).result()
        except BrokenProcessPool as error:
            raise CastscanError("The benchmark process was killed; it may have run out of memory.") from error


def _time_in_process(
    model_directory: Path, device: str, image_paths: Sequence[Path], params: BenchParams
) -> list[BenchmarkRow]:
    inspector = load(model_directory, device)
    profiler = Profiler(inspector)

    def send_batch(batch: Sequence[Path]) -> RoundTrip:
        start_time = time.perf_counter()
        contents = [path.read_bytes() for path in batch]
        read_seconds = time.perf_counter() - start_time
        profile = profiler.profile_batch(contents)
        return RoundTrip(profile, None, read_seconds + profile.inference_s)

    environment = {"hardware": describe_hardware(device), "runtime": inspector.card.runtime}
    return [environment | row for row in time_batches(send_batch, image_paths, params)]
