"""Checkpoint download and loading, and the side effects of importing ultralytics."""

import os
import pickle
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from support.painted_dataset import PLAN

from castscan.errors import CastscanError
from castscan.models import build_detector
from castscan.models.common.downloads import fetch_checkpoint


class CheckpointHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        self.send_response(404 if "missing" in self.path else 200)
        self.send_header("Content-Length", "100" if "truncated" in self.path else "7")
        self.end_headers()
        self.wfile.write(b"weights")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), CheckpointHandler) as server:
        server.request_count, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_checkpoint_download_is_cached(server):
    path, cached_path = (fetch_checkpoint(f"{server.url}/zoo/model.pkl?version=2") for _ in range(2))
    assert (path, path.suffix, path.read_bytes(), server.request_count) == (cached_path, ".pkl", b"weights", 1)


@pytest.mark.parametrize("filename", ["missing.pt", "truncated.pt"])
def test_failed_download_raises_with_hint_and_leaves_no_file(server, tmp_path, filename):
    with pytest.raises(CastscanError, match=f"Download {server.url}/{filename} .* To train without them"):
        fetch_checkpoint(f"{server.url}/{filename}")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


class MkdirOnUnpickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(("detector_name", "suffix"), [("frcnn", ".pkl"), ("frcnn", ".pth"), ("yolov5", ".pt")])
def test_invalid_checkpoint_is_rejected_without_executing_code(detector_name, suffix, tmp_path):
    detector, path = build_detector(detector_name, 2, PLAN, {}), tmp_path / f"checkpoint{suffix}"
    unsafe_checkpoint = {"model": MkdirOnUnpickle(tmp_path / "executed")}
    for write_checkpoint in (
        lambda: path.write_bytes(b""),
        lambda: path.write_text("<html>Sign in to download</html>"),
        lambda: torch.save({"other": torch.zeros(2)}, path),
        lambda: path.write_bytes(pickle.dumps(unsafe_checkpoint, protocol=2)),
        lambda: torch.save(unsafe_checkpoint, path),
    ):
        write_checkpoint()
        with pytest.raises(CastscanError, match=f"checkpoint{suffix} is not a"):
            detector.read_checkpoint(path)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("detector_name", ["yolov3pan", "yolov5"])
def test_text_or_bare_tensor_checkpoint_is_rejected(detector_name, tmp_path):
    detector, path = build_detector(detector_name, 2, PLAN, {}), tmp_path / "checkpoint.pt"
    for write_checkpoint in (lambda: path.write_text("see the shared drive"), lambda: torch.save(torch.zeros(3), path)):
        write_checkpoint()
        with pytest.raises(CastscanError, match=r"checkpoint\.pt is not a"):
            detector.read_checkpoint(path)


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ('{"model_type": "resnet"}', "has no `architecture` key"),
        ('{"architecture": "test_resnet"}', "no readable model"),
    ],
)
def test_invalid_backbone_directory_raises(tmp_path, config, expected_message):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(CastscanError, match=expected_message):
        build_detector("yolov3pan", 2, PLAN, {"backbone": str(tmp_path)}).load_imagenet_weights()


def test_ultralytics_import_is_offline_and_has_no_side_effects(tmp_path):
    script = """
import os, cv2, numpy, torch, timm, PIL.Image
from castscan.models.yolov5 import isolate_ultralytics_import

def get_global_state():
    thread_counts = torch.get_num_threads(), cv2.getNumThreads()
    return dict(os.environ), torch.save, PIL.Image.open, thread_counts, numpy.get_printoptions()

initial_state = get_global_state()
with isolate_ultralytics_import():
    import castscan.models.yolov5.network
from ultralytics.utils import AUTOINSTALL, ONLINE
assert get_global_state() == initial_state and not ONLINE and not AUTOINSTALL
"""
    environment = {key: value for key, value in os.environ.items() if key not in ("OMP_NUM_THREADS", "XDG_CONFIG_HOME")}
    environment |= {"HOME": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert not list(tmp_path.rglob("*ltralytics*"))
