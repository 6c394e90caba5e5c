"""Benchmark the model of a running `castscan serve`."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx

from castscan.benchmark.batches import BenchmarkRow, RoundTrip, time_batches
from castscan.benchmark.profiler import BatchProfile
from castscan.errors import CastscanError
from castscan.loading import compute_model_id, compute_weights_id
from castscan.model_card import ModelCard
from castscan.params.bench import BenchDevice, BenchParams

HEALTH_TIMEOUT_SECONDS = 5
BATCH_TIMEOUT_SECONDS = 900


def time_remote_model(
    device: BenchDevice,
    model_directories: Mapping[str, Path],
    image_paths: Mapping[str, Sequence[Path]],
    params: BenchParams,
) -> list[BenchmarkRow]:
    token = os.environ.get(device.token_variable)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        # A proxy from the environment would receive the images and the token, and add its own latency.
        with httpx.Client(base_url=device.url or "", headers=headers, trust_env=False) as client:
            health = _check_response(client.get("health", timeout=HEALTH_TIMEOUT_SECONDS), device).json()
            name = _find_served_model(health, model_directories)
            rows = time_batches(lambda batch: _send_batch(client, batch, device), image_paths[name], params)
        return [{"model": name, "hardware": health["hardware"], "runtime": health["runtime"]} | row for row in rows]
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = "the token is not a valid header value" if isinstance(error, httpx.LocalProtocolError) else error
        raise CastscanError(f"{device.url} does not respond: {cause}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise CastscanError(f"{device.url} does not respond like `castscan serve`.") from error


def _find_served_model(health: dict[str, Any], model_directories: Mapping[str, Path]) -> str:
    """Return the name of the model with the server's model id or, failing that, with its trained weights."""
    for name, directory in model_directories.items():
        if compute_model_id(directory, ModelCard.read(directory)) == health["model"]:
            return name
    for name, directory in model_directories.items():
        if health["trained_weights"] and compute_weights_id(directory) == health["trained_weights"]:
            return name
    raise CastscanError(
        f"It runs another model ({health['detector']} {health['model']}). Copy models/release there, and restart it."
    )


def _send_batch(client: httpx.Client, batch: Sequence[Path], device: BenchDevice) -> RoundTrip:
    start_time = time.perf_counter()
    files = [("file", ("image", path.read_bytes())) for path in batch]
    send_time = time.perf_counter()
    response = _check_response(client.post("bench", files=files, timeout=BATCH_TIMEOUT_SECONDS), device)
    end_time = time.perf_counter()
    # The clocks are not synchronized, so the upload time is the round trip minus the server's processing time.
    server_seconds = float(response.headers["server-timing"].partition("dur=")[2]) / 1000
    return RoundTrip(
        BatchProfile.model_validate_json(response.content), end_time - send_time - server_seconds, end_time - start_time
    )


def _check_response(response: httpx.Response, device: BenchDevice) -> httpx.Response:
    if response.status_code == 401:
        raise CastscanError(f"{device.url} requires its token in the environment variable {device.token_variable}.")
    if response.status_code != 200:
        raise CastscanError(f"{device.url} responded with status {response.status_code}: {response.json()['error']}")
    return response
