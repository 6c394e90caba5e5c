"""A real `castscan serve` on loopback, logging to its database. The clients share its cores."""

import json
import re
import socket
import sqlite3
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import cycle, islice
from pathlib import Path

import psutil

import castscan
from benchmarks.line_timing import print_metric
from castscan.dataset.manifest import Dataset

REQUEST_COUNT, CLIENT_COUNT = 5000, 16
SOAK_QUEUE_SIZE = 13  # with two workers, one slot too few for the clients
_CONTENT_LENGTH_PATTERN = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def measure_throughput(model_directory: Path, dataset: Dataset, temporary_directory: Path) -> None:
    images = list(islice(cycle(dataset.get_path(sample).read_bytes() for sample in dataset.samples), 240))
    inspector, python_rates, http_rates = castscan.load(model_directory, "cpu"), [], []

    def send_request(connection: socket.socket, index: int) -> None:
        assert _post_image(connection, images[index])[0] == 200

    with _run_server(model_directory, temporary_directory) as (port, _):
        for _round in range(4):
            start_time = time.perf_counter()
            list(inspector.inspect_all(images))
            split_time = time.perf_counter()
            _run_clients(port, 4, len(images), send_request)
            python_rates.append(len(images) / (split_time - start_time))
            http_rates.append(len(images) / (time.perf_counter() - split_time))
    rates = statistics.median(python_rates[1:]), statistics.median(http_rates[1:])
    print_metric("Python inspect_all, images per second", rates[0])
    print_metric("HTTP from 4 clients, images per second", rates[1])
    print_metric("HTTP throughput as a fraction of Python", rates[1] / rates[0], minimum=0.8)


def run_soak_test(model_directory: Path, dataset: Dataset, temporary_directory: Path) -> None:
    inspector = castscan.load(model_directory, "cpu")
    valid_images = [dataset.get_path(sample).read_bytes() for sample in dataset.samples]
    expected = [inspector.inspect(image) for image in valid_images]
    invalid_uploads = [
        (b"", 422),
        (b"not an image" * 99, 422),
        (valid_images[0][: len(valid_images[0]) // 2], 422),
        (bytes(2_100_000), 413),
    ]
    outcomes, memory = [], []

    def send_request(connection: socket.socket, index: int) -> None:
        image, expected_status = (
            invalid_uploads[index // 10 % len(invalid_uploads)]
            if index % 10 == 0
            else (valid_images[index % len(valid_images)], 200)
        )
        status, body = _post_image(connection, image)
        record = json.loads(body)
        is_correct = (
            _is_same_result(record, expected[index % len(valid_images)])
            if status == 200
            else record["verdict"] == "error"
        )
        outcomes.append(status if is_correct and status in (expected_status, 503) else "wrong")
        if index % 50 == 0:
            memory.append(server.memory_info().rss / 1e6)
        if status == 503:
            time.sleep(0.1)

    with _run_server(model_directory, temporary_directory, "--queue", str(SOAK_QUEUE_SIZE), "--max-upload", "2") as (
        port,
        server,
    ):
        _run_clients(port, CLIENT_COUNT, REQUEST_COUNT, send_request)
    status_counts = Counter(outcomes)
    with closing(sqlite3.connect(temporary_directory / "inspections.db")) as database:
        (row_count,) = database.execute("SELECT count(*) FROM inspections").fetchone()
    print(f"{len(outcomes)} requests from {CLIENT_COUNT} clients, by status: {dict(status_counts)}")
    print_metric("incorrect responses", status_counts["wrong"], maximum=0)
    print_metric(
        "verdicts that are not in the database", status_counts[200] + status_counts[422] - row_count, maximum=0
    )
    initial_mb, final_mb = statistics.median(memory[20:40]), statistics.median(memory[-20:])
    print_metric(f"memory growth from {initial_mb:.0f} MB, second fifth to last, MB", final_mb - initial_mb, maximum=5)


def _is_same_result(record: dict, expected: dict) -> bool:
    has_same_verdict = all(record[key] == expected[key] for key in ("verdict", "sha256"))
    return (
        has_same_verdict
        and abs(record["score"] - expected["score"]) < 1e-4
        and len(record["defects"]) == len(expected["defects"])
    )


def _post_image(connection: socket.socket, image: bytes) -> tuple[int, bytes]:
    """Bare HTTP, as http.client's parsing would take time from the server on the same cores."""
    head = b"POST /inspect?part_id=%d HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    # An image keeps its part id, or it would be a frozen camera. Images share ids, so each request adds a row.
    connection.sendall(head % (len(image) % 4, len(image)) + image)
    response = b""
    while received := connection.recv(65536):
        response += received
        head, separator, body = response.partition(b"\r\n\r\n")
        if separator and len(body) == int(_CONTENT_LENGTH_PATTERN.findall(head)[0]):
            return int(head.split(maxsplit=2)[1]), body
    raise ConnectionError("the server closed the connection before the response was complete")


def _run_clients(
    port: int, client_count: int, request_count: int, send_request: Callable[[socket.socket, int], None]
) -> None:
    indices = iter(range(request_count))

    def run_client(_: int) -> None:
        with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for index in indices:
                send_request(connection, index)

    with ThreadPoolExecutor(client_count) as pool:
        list(pool.map(run_client, range(client_count)))


@contextmanager
def _run_server(
    model_directory: Path, temporary_directory: Path, *options: str
) -> Iterator[tuple[int, psutil.Process]]:
    command = [
        sys.executable,
        "-m",
        "castscan.cli",
        "serve",
        str(model_directory),
        "--port",
        "0",
        "--device",
        "cpu",
        *options,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=temporary_directory) as process:
        try:
            port = next(match[1] for line in process.stderr or () if (match := re.search(r"127.0.0.1:(\d+)", line)))
            yield int(port), psutil.Process(process.pid)
        finally:
            process.terminate()
