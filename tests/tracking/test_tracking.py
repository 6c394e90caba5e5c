import json
import shutil
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
from filelock import FileLock
from support.projects import REPOSITORY_ROOT, Project, build_environment, find_free_ports, wait_for_port

import castscan

RELEASED_DIRECTORY = REPOSITORY_ROOT / "tests/released/0.1.0"
# As castscan 0.1.0 wrote it, without the IDs and timestamps.
RELEASED_MLMODEL = """
flavors:
  python_function:
    code: null
    data: data/release
    env: {conda: conda.yaml, virtualenv: python_env.yaml}
    loader_module: castscan.training.tracking_pyfunc
    python_version: 3.12.15
    streamable: false
mlflow_version: 3.19.0
"""
TRAINING_SCRIPT = """
import os
from castscan import tracking
%s
with tracking.track_run("pinpoint", {"plan": {"window": 64, "class_weights": {"<b>&": 2}}}, "abc") as run:
    for step in range(3000):
        run.log_metrics(step, {"loss": 1 / (step + 1)})
    %s
"""


def run_training_script(directory, last_statement="pass", setup="", expect_success=True, **variables):
    (directory / "train.py").write_text(TRAINING_SCRIPT % (setup, last_statement))
    return Project(directory).run("python train.py", expect_success=expect_success, CASTSCAN_TRACKING=None, **variables)


def test_run_records_parameters_loss_commit_and_data_fingerprint(finished_project, initialized_project):
    card = json.loads((finished_project.path / "models/pinpoint/model.json").read_text())
    run_filter = "run_uuid = (SELECT run_uuid FROM runs WHERE name = 'pinpoint' AND status = 'FINISHED')"
    tags = dict(finished_project.query_mlflow(f"SELECT key, value FROM tags WHERE {run_filter}"))
    assert tags["mlflow.source.git.commit"] == initialized_project.get_head_commit()
    assert tags["data_fingerprint"] == card["data_fingerprint"]
    assert ("pinpoint.steps", "12") in finished_project.query_mlflow(
        f"SELECT key, value FROM params WHERE {run_filter}"
    )
    assert finished_project.query_mlflow(f"SELECT step FROM metrics WHERE key = 'loss' AND {run_filter}")


def test_release_loads_from_registry(finished_project, demo_image_directory):
    image_path = min((demo_image_directory / "images").iterdir())
    assert finished_project.query_mlflow("SELECT name, version FROM model_versions") == [("foundry", 1)]
    output = finished_project.run_documented_commands("MLflow", PHOTO=image_path)
    assert output.split()[-1] == finished_project.predict_records(image_path)[0]["verdict"]


def test_model_registered_by_version_0_1_0_loads(tmp_path):
    shutil.copytree(RELEASED_DIRECTORY / "model", tmp_path / "pyfunc/data/release")
    (tmp_path / "pyfunc/MLmodel").write_text(RELEASED_MLMODEL)
    (tmp_path / "predict.py").write_text(
        "import json, os, mlflow\n"
        "print(json.dumps(mlflow.pyfunc.load_model('pyfunc').predict([os.environ['IMAGE_PATH']])))"
    )
    image_path = RELEASED_DIRECTORY / "images/housing_0000.jpg"
    output = Project(tmp_path).run("python predict.py 2>/dev/null", IMAGE_PATH=image_path)
    (record,) = json.loads(output)
    expected = castscan.load(RELEASED_DIRECTORY / "model").inspect(image_path)
    assert (record["model"], record["verdict"]) == (expected["model"], expected["verdict"])


def test_release_falls_back_to_local_registry_when_experiment_name_is_path(tmp_path):
    shutil.copytree(RELEASED_DIRECTORY / "model", tmp_path / "release")
    (tmp_path / "register.py").write_text(
        "import pathlib, castscan.tracking\ncastscan.tracking.register_release(pathlib.Path('release'))"
    )
    with socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.1", 0))
        Project(tmp_path).run(
            "python register.py",
            CASTSCAN_TRACKING=None,
            MLFLOW_EXPERIMENT_NAME="/plant:2/pumps",
            MLFLOW_TRACKING_URI=f"http://127.0.0.1:{refusing_socket.getsockname()[1]}",
        )
    assert Project(tmp_path).query_mlflow("SELECT name FROM model_versions") == [("plant-2-pumps",)]


def test_unresponsive_server_falls_back_to_local_database(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        output = run_training_script(
            tmp_path, MLFLOW_TRACKING_URI=f"http://me:hunter2@127.0.0.1:{listener.getsockname()[1]}"
        )
    assert "is saved in the project's mlflow.db" in output and "hunter2" not in output
    assert Project(tmp_path).query_mlflow("SELECT count(*) FROM metrics") == [(3000,)]


def test_corrupt_database_does_not_fail_training(tmp_path):
    (tmp_path / "mlflow.db").write_text("not a database " * 100)
    assert "not recorded" in run_training_script(tmp_path)


def test_blocked_store_does_not_stall_training(tmp_path):
    (tmp_path / ".castscan").mkdir()
    with FileLock(tmp_path / ".castscan/mlflow.lock"):
        assert "MLflow timed out" in run_training_script(tmp_path, setup="tracking.FINISH_TIMEOUT_SECONDS = 1")


def test_concurrent_runs_create_database_and_only_completed_run_is_finished(tmp_path):
    kill_after_run_creation = "import mlflow; mlflow.MlflowClient.log_batch = lambda *_, **__: os.kill(os.getpid(), 9)"
    (tmp_path / "completed.py").write_text(TRAINING_SCRIPT % ("", "pass"))
    (tmp_path / "interrupted.py").write_text(TRAINING_SCRIPT % ("", "raise KeyboardInterrupt"))
    (tmp_path / "killed.py").write_text(TRAINING_SCRIPT % (kill_after_run_creation, "pass"))
    Project(tmp_path).run(
        "python completed.py & python interrupted.py 2>/dev/null & python killed.py & wait", CASTSCAN_TRACKING=None
    )
    statuses = Project(tmp_path).query_mlflow("SELECT status FROM runs ORDER BY status")
    assert statuses == [("FAILED",), ("FINISHED",), ("RUNNING",)]


def test_kill_during_database_creation_does_not_affect_next_run(tmp_path):
    kill_during_migration = "import alembic.op; alembic.op.create_table = lambda *_, **__: os.kill(os.getpid(), 9)"
    run_training_script(tmp_path, setup=kill_during_migration, expect_success=False)
    assert (tmp_path / ".mlflow.partial.db").exists() and not (tmp_path / "mlflow.db").exists()
    run_training_script(tmp_path)
    assert Project(tmp_path).query_mlflow("SELECT status FROM runs") == [("FINISHED",)]


def test_tracking_does_not_change_trained_weights(tmp_path):
    script = (
        "from pathlib import Path\n"
        "from support.tiny_training import train_tiny_model, write_tiny_dataset\n"
        f"train_tiny_model(write_tiny_dataset(Path({str(tmp_path / 'data')!r})), Path('.'))"
    )
    weights = []
    for tracking_mode in ("on", "off"):
        (directory := tmp_path / tracking_mode).mkdir()
        (directory / "train.py").write_text(
            f"import sys; sys.path.append({str(REPOSITORY_ROOT / 'tests')!r})\n{script}"
        )
        Project(directory).run("python train.py", CASTSCAN_TRACKING=tracking_mode)
        weights.append((directory / "model/weights.safetensors").read_bytes())
    assert weights[0] == weights[1]
    assert [path.parent.name for path in tmp_path.glob("*/mlflow.db")] == ["on"]


@pytest.fixture
def mlflow_server_url(project):
    """The URL of `mlflow ui`, started in the project's directory as documented."""
    (port,) = find_free_ports(1)
    command = [sys.executable, "-m", "mlflow", "ui", "--port", str(port), "--workers", "1"]
    environment = build_environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    with subprocess.Popen(command, cwd=project.path, env=environment) as server_process:
        try:
            wait_for_port(port, server_process)
            yield f"http://127.0.0.1:{port}"
        finally:
            for process in [*psutil.Process(server_process.pid).children(recursive=True), server_process]:
                process.kill()


def test_mlflow_ui_lists_project_runs_and_accepts_remote_runs(mlflow_server_url, tmp_path):
    run_training_script(
        tmp_path, MLFLOW_TRACKING_URI=mlflow_server_url, MLFLOW_EXPERIMENT_NAME="foundry", DVC_EXP_NAME="remote"
    )
    assert not (tmp_path / "mlflow.db").exists()
    response = httpx.post(f"{mlflow_server_url}/api/2.0/mlflow/runs/search", json={"experiment_ids": ["1"]}, timeout=60)
    runs = response.json()["runs"]
    assert sorted(run["info"]["run_name"] for run in runs) == ["pinpoint", "release", "remote/pinpoint"]
