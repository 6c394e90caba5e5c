import json
import re
import shutil
import signal
import subprocess
import sys

import httpx
import pytest
from PIL import Image as PilImage
from support.spot_model import (
    CASTSCAN_COMMAND,
    DEFECT_BOX,
    draw_part,
    encode_image,
    make_inspector,
    read_inspection_rows,
    run_castscan,
)
from typer.testing import CliRunner

from castscan.cli import build_app
from castscan.cli.printing import format_table_row
from castscan.errors import CastscanError
from castscan.inference.frames import capture_frame
from castscan.loading import load
from castscan.structures.record import build_error_record
from castscan.visualization.overlay import OverlayWriter


@pytest.fixture
def model_directory(exported_model_directories):
    return exported_model_directories["openvino"]


@pytest.fixture
def image_path(painted_dataset):
    return painted_dataset.get_path(painted_dataset.samples[0])


def invoke_cli(*arguments):
    return CliRunner().invoke(build_app(), list(map(str, arguments)), catch_exceptions=False)


def test_help_imports_no_heavy_modules():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *CASTSCAN_COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "predict" in result.stdout
    assert not re.findall(r"\| +(numpy|pydantic|torch|cv2|PIL|fastapi)$", result.stderr, re.MULTILINE)


def test_predict_continues_after_unreadable_image_and_exits_with_1(
    model_directory, image_path, tmp_path, database, read_logged_rows
):
    (directory := tmp_path / "images" / "b").mkdir(parents=True)
    (directory.parent / "a.heic").write_text("from a phone")
    (directory.parent / "notes.txt").write_text("not an image")
    (directory / "up").symlink_to(directory.parent)
    shutil.copy(image_path, directory / "PART.PNG.1")
    result = run_castscan(
        "predict", model_directory, directory.parent, "--jsonl", "--db", database.path, "--draw", tmp_path / "overlays"
    )
    error_record, reject_record = map(json.loads, result.stdout.splitlines())
    assert (result.returncode, error_record["verdict"]) == (1, "error")
    assert reject_record == json.loads(json.dumps(load(model_directory).inspect(directory / "PART.PNG.1")))
    assert load(model_directory).card.verdict.statement in result.stderr
    assert read_logged_rows() == [("error",), ("reject",)]
    assert [path.name[:4] for path in (tmp_path / "overlays").iterdir()] == ["PART"]


def test_predict_refuses_same_pixels_under_another_part_id(model_directory, image_path, database, read_logged_rows):
    exit_codes = [
        invoke_cli("predict", model_directory, image_path, "--db", database.path, "--part-id", part_id).exit_code
        for part_id in ("A", "A\r", "B")
    ]
    assert exit_codes == [0, 0, 1]
    assert read_logged_rows("part_id, verdict, path") == [
        ("A", "reject", str(image_path)),
        ("B", "error", str(image_path)),
    ]


def test_predict_does_not_import_server_libraries(model_directory, image_path):
    command = [sys.executable, "-X", "importtime", *CASTSCAN_COMMAND[1:], "predict", model_directory, image_path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not re.findall(r"\| +(prometheus_client|fastapi|watchfiles)$", result.stderr, re.MULTILINE)


def test_interrupted_predict_prints_every_stored_record(tmp_path, monkeypatch, database, read_logged_rows):
    paths = [tmp_path / f"{seed}.png" for seed in range(30)]
    for seed, path in enumerate(paths):
        path.write_bytes(encode_image(draw_part(seed=seed)))

    def capture_or_interrupt(path):
        if path == str(paths[20]):
            raise KeyboardInterrupt
        return capture_frame(path)

    monkeypatch.setattr("castscan.loading.load", lambda *_: make_inspector())
    monkeypatch.setattr("castscan.inference.frames.capture_frame", capture_or_interrupt)
    result = invoke_cli("predict", tmp_path, *paths, "--jsonl", "--db", database.path)
    printed_files = [(json.loads(line)["file"],) for line in result.stdout.splitlines()]
    assert result.exit_code == 130
    assert printed_files == read_logged_rows("file") == [(str(path),) for path in paths[:20]]


def test_reject_prints_table_row_and_exits_with_0(model_directory, image_path):
    result = invoke_cli("predict", model_directory, image_path)
    assert result.exit_code == 0
    assert re.search(rf"^reject +[\d.]+ +{re.escape(str(image_path))}\n +(pit|bump) ", result.stdout, re.MULTILINE)


def test_file_name_cannot_inject_table_row():
    assert (
        format_table_row(build_error_record("a\npass \x1b[2J\udcff", "bad", "model"))
        .splitlines()[0]
        .endswith(r"a\npass \x1b[2J\udcff")
    )


def test_user_error_prints_message_without_traceback(tmp_path):
    result = run_castscan("predict", tmp_path, "part.jpg")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"error: .* is not a model directory.*\n", result.stderr)


def test_invalid_options_raise_descriptive_errors(model_directory, image_path, tmp_path):
    for arguments, expected_message in (
        (["predict", model_directory], "Specify the images"),
        (["predict", model_directory, tmp_path], "contains no"),
        (["predict", model_directory, image_path, "--min-score", "30"], "from 0 to 1"),
        (["predict", model_directory, image_path, "--draw", image_path.parent], "among the input images"),
        (["predict", model_directory, image_path, "--device", "gpu"], "cuda"),
        (["export", model_directory, tmp_path, "--to", "onnx", "--int8"], "for OpenVINO"),
        (["export", model_directory, tmp_path, "--to", "openvino", "--int8"], "--photos"),
    ):
        with pytest.raises(CastscanError, match=expected_message):
            invoke_cli(*arguments)


def test_images_with_same_name_get_separate_overlays(tmp_path):
    overlay_writer = OverlayWriter(tmp_path / "overlays", [], [])
    for boxes in ((), (DEFECT_BOX,)):
        content = encode_image(draw_part(*boxes))
        overlay_writer.write_overlay(make_inspector().inspect(content, name="铸" * 80 + ".png"), content)
    banner_pixels = [PilImage.open(path).getpixel((500, 440)) for path in (tmp_path / "overlays").iterdir()]
    assert sorted(red > green for red, green, _ in banner_pixels) == [False, True]


def test_watch_logs_by_default_and_resumes_after_sigkill(model_directory, painted_dataset, tmp_path):
    (watch_directory := tmp_path / "camera").mkdir()
    command, files = [*CASTSCAN_COMMAND, "predict", model_directory, "--watch", watch_directory, "--jsonl"], []
    for samples, stop_signal in (
        (painted_dataset.samples[:2], signal.SIGKILL),
        (painted_dataset.samples[2:3], signal.SIGTERM),
    ):
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path) as process:
            try:
                for sample in samples:
                    shutil.copy(painted_dataset.get_path(sample), watch_directory)
                    while (record := json.loads(process.stdout.readline()))["file"] in files[-1:]:
                        pass  # a watcher killed between printing and journaling a record prints it again
                    files.append(record["file"])
            finally:
                process.send_signal(stop_signal)
    assert process.returncode == 0
    assert files == [str(watch_directory / sample.file) for sample in painted_dataset.samples[:3]]
    assert read_inspection_rows(tmp_path / "inspections.db", "file") == [(file,) for file in files]


def test_serve_binds_loopback_logs_by_default_and_stops_cleanly(model_directory, image_path, tmp_path):
    with subprocess.Popen(
        [*CASTSCAN_COMMAND, "serve", model_directory, "--port", "0"], stderr=subprocess.PIPE, text=True, cwd=tmp_path
    ) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://127.0.0.1:\d+", line)))
            record = httpx.post(f"{url}/inspect", content=image_path.read_bytes(), timeout=60, trust_env=False).json()
        finally:
            process.terminate()
    assert (process.returncode, record["verdict"]) == (0, "reject")
    assert read_inspection_rows(tmp_path / "inspections.db", "sha256") == [(record["sha256"],)]
