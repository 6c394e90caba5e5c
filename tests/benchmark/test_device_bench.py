import socket
import threading
import time
from contextlib import contextmanager, suppress

import httpx
import pytest
from pydantic import ValidationError
from support.spot_model import run_server

from castscan.benchmark.devices import BenchmarkTarget, benchmark_devices
from castscan.loading import compute_weights_id, load
from castscan.params.bench import BenchParams


@pytest.fixture
def run_benchmark(exported_model_directories, painted_dataset):
    def run_on_devices(*devices):
        params = BenchParams(batch_sizes=[1, 5], duration_seconds=0, devices=list(devices))
        return benchmark_devices(
            {"release": BenchmarkTarget.from_dataset(exported_model_directories["openvino"], painted_dataset)}, params
        )

    return run_on_devices


@contextmanager
def run_throttled_proxy(url, bytes_per_second):
    """Proxy one connection to the test's server at `url`, limiting the upload rate."""

    def transfer_bytes(source, sink, max_rate):
        with suppress(OSError):
            while chunk := source.recv(1024):
                time.sleep(len(chunk) / max_rate)
                sink.sendall(chunk)
            sink.shutdown(socket.SHUT_WR)

    def serve_connection():
        with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as upstream:
            threading.Thread(target=transfer_bytes, args=(upstream, client, 1e12), daemon=True).start()
            transfer_bytes(client, upstream, bytes_per_second)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_connection, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_local_devices_are_timed_and_unavailable_device_is_reported(run_benchmark):
    results = run_benchmark({"name": "cpu"}, {"name": "ort", "runtime": "onnx"}, {"name": "gpu", "device": "cuda:99"})
    rows = results["rows"]
    assert [(row["device"], row["runtime"], row["batch"]) for row in rows] == [
        (*runtime, batch) for runtime in (("cpu", "openvino"), ("ort", "onnx")) for batch in (1, 5)
    ]
    assert all(0 < row["inference_s"] < row["end_to_end_s"] <= row["end_to_end_p95_s"] for row in rows)
    assert results["seconds_per_photo"] == {"release": rows[0]["end_to_end_s"]}
    assert [(entry["device"], entry["model"]) for entry in results["absent"]] == [("gpu", "release")]


def test_throttling_increases_upload_time_and_no_record_is_stored(
    run_benchmark, exported_model_directories, painted_dataset, database, read_logged_rows, monkeypatch
):
    monkeypatch.setenv("EDGE_TOKEN", "secret")
    rate, min_file_size = (
        30_000,
        min(painted_dataset.get_path(sample).stat().st_size for sample in painted_dataset.samples),
    )
    with (
        run_server(load(exported_model_directories["openvino"]), database, token="secret") as (url, _),
        run_throttled_proxy(url, rate) as proxy_url,
    ):
        rows = run_benchmark({"name": "cloud", "url": proxy_url, "token_variable": "EDGE_TOKEN"})["rows"]
    assert [(row["model"], row["batch"]) for row in rows] == [("release", 1), ("release", 5)]
    for row in rows:
        assert row["upload_s"] > row["batch"] * min_file_size / rate
        assert row["end_to_end_s"] > row["upload_s"] + row["inference_s"] > row["upload_s"]
        assert row["peak_memory_mb"] > 0 and row["power_note"]
    assert read_logged_rows() == []


def test_remote_may_run_same_weights_in_another_runtime(run_benchmark, exported_model_directories):
    with run_server(
        load(exported_model_directories["onnx"]), weights_id=compute_weights_id(exported_model_directories["onnx"])
    ) as (url, _):
        assert {row["runtime"] for row in run_benchmark({"name": "edge", "url": url})["rows"]} == {"onnx"}


def test_mismatched_unauthorized_or_offline_remote_is_unavailable(run_benchmark, monkeypatch):
    monkeypatch.delenv("CASTSCAN_TOKEN", raising=False)
    with (
        run_server(weights_id="other") as (other_url, _),
        run_server(token="x") as (protected_url, _),
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        closed_url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        results = run_benchmark(*({"name": url, "url": url} for url in (other_url, protected_url, closed_url)))
    assert not results["rows"]
    for absent, cause in zip(results["absent"], ("another model", "CASTSCAN_TOKEN", "does not respond"), strict=True):
        assert cause in absent["reason"]


@pytest.mark.parametrize(
    "devices",
    [
        [{"name": "a"}, {"name": "a"}],
        [{"name": "a", "url": "jetson:8000"}],
        [{"name": "a", "url": "http://me:secret@jetson"}],
        [{"name": "a", "url": "http://jetson", "runtime": "onnx"}],
    ],
)
def test_invalid_device_list_is_rejected(devices):
    with pytest.raises(ValidationError):
        BenchParams(devices=devices)
