"""A simulated camera writes into a directory of old files, and every image must get a record.

    python -m benchmarks.watch MODEL IMAGE [--rate 20] [--seconds 60] [--old-files 50000] [--mosaic 1]

IMAGE is a JPEG. With `--mosaic N` it is tiled N x N, which makes inspection slower than the camera.
"""

import argparse
import hashlib
import io
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from PIL import Image as PilImage

NAME_PATTERNS = {"one name": "latest.jpg", "many names, each removed after 0.2 s": "{}.jpg"}


def encode_frames(image_path: Path, frame_count: int, mosaic_size: int) -> list[bytes]:
    """Draw each frame's index as a row of bits, so that no two have the same pixels."""
    pixels, frames = np.tile(np.asarray(PilImage.open(image_path).convert("L")), (mosaic_size, mosaic_size)), []
    for index in range(frame_count):
        pixels[:8, :128] = np.repeat([100 + 30 * (index >> bit & 1) for bit in range(16)], 8)
        PilImage.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=90)
        frames.append(file.getvalue())
    return frames


def write_frames(frames: list[bytes], directory: Path, name_pattern: str, frame_rate: float) -> None:
    lifetime_frame_count, start_time = round(0.2 * frame_rate), time.monotonic()
    for index, frame in enumerate(frames):
        (directory / name_pattern.format(index)).write_bytes(frame)
        if "{}" in name_pattern and index >= lifetime_frame_count:
            (directory / name_pattern.format(index - lifetime_frame_count)).unlink()
        # A delayed camera does not catch up with a burst of frames.
        time.sleep(max(0.8 / frame_rate, start_time + (index + 1) / frame_rate - time.monotonic()))


def measure_watcher(
    model_directory: Path, frames: list[bytes], name_pattern: str, frame_rate: float, old_file_count: int
) -> str:
    pending_digests, error_count = {hashlib.sha256(frame).hexdigest() for frame in frames}, 0
    with TemporaryDirectory() as temporary_directory:
        (directory := Path(temporary_directory, "camera")).mkdir()
        for index in range(old_file_count):
            (path := directory / f"old{index}.jpg").write_bytes(b"an old file, which gets an error record")
            os.utime(path, (index, index))
        command = [sys.executable, "-m", "castscan.cli", "predict", model_directory, "--watch", directory, "--jsonl"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd=temporary_directory
        ) as process:
            assert process.stdout is not None
            camera_thread = threading.Thread(target=write_frames, args=(frames, directory, name_pattern, frame_rate))
            threading.Timer(3, camera_thread.start).start()
            timeout_timer = threading.Timer(3 * len(frames) / frame_rate, process.terminate)
            timeout_timer.start()
            start_time = time.monotonic()
            for record in map(json.loads, process.stdout):
                if not Path(record["file"]).name.startswith("old"):
                    error_count += record["verdict"] == "error"
                    pending_digests.discard(record["sha256"])
                if not pending_digests:
                    memory_mb = psutil.Process(process.pid).memory_info().rss / 1e6
                    print(
                        f"  the last record came after {time.monotonic() - start_time - 3:.0f} s, at {memory_mb:.0f} MB"
                    )
                    break
            timeout_timer.cancel()
            process.terminate()
            process.stdout.read()
            camera_thread.join()
    return f"{len(frames) - len(pending_digests)} of {len(frames)} images have a record; {error_count} error records"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--rate", type=float, default=20, help="images per second")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--old-files", type=int, default=50_000)
    parser.add_argument("--mosaic", type=int, default=1)
    arguments = parser.parse_args()
    frames = encode_frames(arguments.image, round(arguments.rate * arguments.seconds), arguments.mosaic)
    for case_name, name_pattern in NAME_PATTERNS.items():
        print(case_name)
        print(
            f"  {measure_watcher(arguments.model.resolve(), frames, name_pattern, arguments.rate, arguments.old_files)}"
        )


if __name__ == "__main__":
    main()
