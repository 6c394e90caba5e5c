"""Drive a tiny project as a user would: through a shell, with the real git, DVC and MLflow."""

import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import yaml

REPOSITORY_ROOT = Path(__file__).parents[2]
TINY_OVERRIDES = [
    "pinpoint.steps=12",
    "pinpoint.start=random",
    "yolov3pan.enabled=false",
    "frcnn.enabled=false",
    "yolov5.enabled=false",
    "augment.copies=2",
    "plan.window=64",
    "plan.batch=4",
    "release.runtimes=[onnx]",
    "bench.batches=[1]",
    "bench.seconds=0",
]


def build_environment(**variables):
    defaults = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GIT_CONFIG_GLOBAL": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        **{f"GIT_{role}_NAME": "Quality Engineer" for role in ("AUTHOR", "COMMITTER")},
        **{f"GIT_{role}_EMAIL": "quality@example.com" for role in ("AUTHOR", "COMMITTER")},
    }
    return {name: str(value) for name, value in (os.environ | defaults | variables).items() if value is not None}


def run_shell(script, directory, expect_success=True, **variables):
    """Return the output of `script`. Its exit status must match `expect_success`, and it must print no traceback."""
    result = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=directory,
        env=build_environment(**variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert (result.returncode == 0) == expect_success, result.stdout
    assert "Traceback" not in result.stdout, result.stdout
    return result.stdout


def read_documented_commands():
    """Return the `sh` blocks of docs/teams.md, keyed by their section's heading."""
    segments = re.split(r"^#+ (.*)\n", (REPOSITORY_ROOT / "docs/teams.md").read_text(), flags=re.MULTILINE)
    section_blocks = (re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL) for text in segments[2::2])
    return {heading: "".join(blocks) for heading, blocks in zip(segments[1::2], section_blocks, strict=True) if blocks}


@dataclass
class Project:
    path: Path

    def run(self, script, **options):
        return run_shell(script, self.path, **options)

    def run_documented_commands(self, heading, **options):
        return self.run(read_documented_commands()[heading], **options)

    def copy_to(self, directory):
        return Project(Path(shutil.copytree(self.path, directory / "with space" / self.path.name, symlinks=True)))

    def get_head_commit(self):
        return self.run("git rev-parse HEAD").strip()

    def predict_records(self, image_directory, model_directory="models/release"):
        return [
            json.loads(line)
            for line in self.run(
                f"castscan predict {model_directory} '{image_directory}' --jsonl 2>/dev/null"
            ).splitlines()
        ]

    def read_output_hashes(self):
        stages = yaml.safe_load((self.path / "dvc.lock").read_text())["stages"].values()
        return {output["path"]: output["md5"] for stage in stages for output in stage["outs"]}

    def query_mlflow(self, query):
        with closing(sqlite3.connect(self.path / "mlflow.db")) as connection:
            return connection.execute(query).fetchall()


def parse_executed_stages(output):
    return re.findall(r"^Running stage '(.*)':", output, re.MULTILINE)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def shift_annotations(dataset_directory):
    """Shift every box by one pixel, writing the file in place as a labeling tool does."""
    with (dataset_directory / "annotations.json").open("r+") as file:
        coco = json.load(file)
        for annotation in coco["annotations"]:
            annotation.pop("segmentation", None)
            annotation["bbox"][0] = max(annotation["bbox"][0] - 1, 0)
        file.seek(0)
        json.dump(coco, file)
        file.truncate()


def find_free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def wait_for_port(port, server):
    for _ in range(1200):
        assert server.poll() is None, "the server has exited"
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens on port {port}")
