"""Synthetic images with dark blobs, and an OpenCV stub network with known outputs that detects them."""

import io
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import cv2
import numpy as np
import PIL.Image

from castscan.inspector import Inspector
from castscan.model_card import ModelCard
from castscan.model_card.plan import Plan
from castscan.model_card.verdict import VerdictCard
from castscan.server.app import create_app
from castscan.server.settings import ServerSettings
from castscan.server.sockets import bind_socket, create_server, get_socket_url
from castscan.station.service import InspectionStation
from castscan.structures.record import AnomalyRegion

PLAN = Plan(scale=1, crop_size=64, stride=4, depth=16, batch_size=1, channels=1, anchors=[], class_weights=[1])
DEFECT_BOX = (20, 30, 36, 42)
CASTSCAN_COMMAND = [sys.executable, "-m", "castscan.cli"]


def detect_blobs(pixels):
    """Return a box for each dark connected component. The lower its intensity, the higher its score."""
    [image] = pixels[..., 0]
    _, _, stats, _ = cv2.connectedComponentsWithStats((image < 90).astype(np.uint8))
    boxes = [(x, y, x + width, y + height) for x, y, width, height, _ in stats[1:]]
    scores = [1 - image[y1:y2, x1:x2].min() / 90 for x1, y1, x2, y2 in boxes]
    return np.float32(boxes).reshape(1, -1, 4), np.float32(scores).reshape(1, -1, 1)


def make_inspector(network=detect_blobs, classes=("hole",), verdict=None, **card_fields):
    defaults = {"detector": "pinpoint", "settings": {}, "filter": "none", "plan": PLAN, "data_fingerprint": ""}
    return Inspector(
        ModelCard(**defaults | card_fields, classes=list(classes), verdict=verdict or VerdictCard()), network
    )


def draw_part(*boxes, size=(96, 80), intensity=10, seed=0):
    pixels = np.random.default_rng(seed).integers(112, 118, size[::-1], np.uint8)
    for x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = intensity
    return pixels


def encode_image(pixels, image_format="PNG", **options):
    PIL.Image.fromarray(pixels).save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def run_castscan(*arguments, **options):
    return subprocess.run(
        [*CASTSCAN_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )


def read_inspection_rows(database, columns="verdict"):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(f"SELECT {columns} FROM inspections ORDER BY id").fetchall()


def add_anomaly_model(inspector, score, box):
    """Return a copy of `inspector` with a stub anomaly model that returns `score` and `box` for every image."""
    anomaly_model = SimpleNamespace(find_anomaly=lambda pixels: AnomalyRegion(score=score, box=list(box)))
    return Inspector(
        inspector.card.model_copy(update={"anomaly_backbone": "fixed"}), inspector.network, anomaly_model=anomaly_model
    )


def wait_until(predicate, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, f"predicate was still false after timeout_seconds={timeout_seconds}"
        time.sleep(0.01)


@contextmanager
def run_server(inspector=None, database=None, weights_id=None, queue_size=16, **settings):
    """Run a real server on an ephemeral loopback port, and yield its URL and the `uvicorn.Server`."""
    with (
        InspectionStation(inspector or make_inspector(), database, queue_size) as station,
        bind_socket("127.0.0.1", 0, None) as listener,
    ):
        server = create_server(create_app(station, ServerSettings(**settings), weights_id))
        url = get_socket_url(listener)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield url, server
        finally:
            server.should_exit = True
            thread.join()
