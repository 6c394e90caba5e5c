"""After any interruption, the next run produces the same files as an uninterrupted run."""

import os
import random
import re
import signal
import subprocess
import time

import pytest
from support.projects import build_environment, parse_executed_stages, read_files

# These outputs contain timings or timestamps.
NONDETERMINISTIC_OUTPUTS = re.compile(
    "data/prepared/source/denoise|metrics/training/|results/device_bench|results/postprocess|reports/"
)

# DVC runs each command with $SHELL. This shell blocks after one stage, so on any machine SIGKILL arrives while DVC
# waits for that stage: not in a later stage, nor during DVC's own writes, whose recovery the last test covers.
BLOCKING_SHELL = """#!/bin/bash
[ "${DVC_STAGE%@*}" = "$BLOCKED_STAGE" ] || exec bash "$@"
echo blocking
bash "$@"
sleep 900
"""


def terminate_during_stage(project, stage, delay_seconds):
    """Run `dvc repro`, and kill its process group at the first partial file of `stage`, or after `delay_seconds`."""
    shell_path = project.path.parent / "blocking-shell"
    shell_path.write_text(BLOCKING_SHELL)
    shell_path.chmod(0o755)
    with subprocess.Popen(
        ["dvc", "repro"],
        cwd=project.path,
        env=build_environment(SHELL=shell_path, BLOCKED_STAGE=stage),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as dvc_process:
        output_lines = []
        for line in dvc_process.stdout:
            output_lines.append(line)
            if line.endswith("blocking\n"):
                break
        else:
            pytest.fail(f"{stage} never ran:\n{''.join(output_lines)}")
        deadline = time.monotonic() + delay_seconds
        while time.monotonic() < deadline and not any(project.path.glob("[dmr]*/**/.*.partial*")):
            time.sleep(0.005)
        os.killpg(dvc_process.pid, signal.SIGKILL)


def test_outputs_are_identical_after_sigkill_and_full_disk(
    initialized_project, finished_project, demo_image_directory, tmp_path
):
    project = initialized_project.copy_to(tmp_path)
    rng = random.Random(0)
    for stage in ("ingest", "annotate-convert", "split"):
        terminate_during_stage(project, stage, rng.uniform(0.3, 1))

    # A 1 MB file size limit simulates a disk that fills up while the weights are saved.
    project.run("dvc repro split")
    assert "disk is full" in project.run("trap '' XFSZ; ulimit -f 1000; dvc repro train_pinpoint", expect_success=False)
    assert not (project.path / "models/pinpoint").exists()

    for stage in ("train_pinpoint", "evaluate", "release"):
        terminate_during_stage(project, stage, rng.uniform(1, 4))
    project.run("dvc repro")

    assert read_files(project.path / "data/raw/source") == read_files(demo_image_directory)
    expected_hashes = {
        path: md5
        for path, md5 in finished_project.read_output_hashes().items()
        if not NONDETERMINISTIC_OUTPUTS.match(path)
    }
    assert "models/release" in expected_hashes
    assert {path: project.read_output_hashes()[path] for path in expected_hashes} == expected_hashes
    comparison_path = "data/prepared/source/denoise/comparison.json"
    assert (project.path / comparison_path).read_text() == (finished_project.path / comparison_path).read_text()


def test_truncated_lock_file_recovers_without_retraining(project, finished_project):
    project.run("truncate --size 4096 dvc.lock; : > .dvc/tmp/rwlock")
    assert parse_executed_stages(project.run_documented_commands("If DVC's own files were cut short")) == [
        "split@source"
    ]
    assert project.read_output_hashes() == finished_project.read_output_hashes()
