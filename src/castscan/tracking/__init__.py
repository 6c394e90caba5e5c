"""Record training runs and releases in MLflow.

A background thread makes every MLflow call, so that a slow or failing store neither stalls nor fails a training.
MLflow's asynchronous logging is not enough: it creates the run synchronously, and cannot replay it to another store.
"""

import json
import logging
import os
import re
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from castscan.files import write_atomically
from castscan.model_card import ModelCard

logger = logging.getLogger(__name__)

FLUSH_INTERVAL_SECONDS = 5
FINISH_TIMEOUT_SECONDS = 120
# By default MLflow sends telemetry, and retries an unreachable server for four minutes.
_MLFLOW_ENVIRONMENT_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


@dataclass
class Run:
    """Everything logged so far. It is kept after it is written, so that it can be replayed to the fallback store."""

    name: str
    parameters: Mapping[str, Any]
    data_fingerprint: str
    model_directory: Path | None
    start_time_ms: int = field(default_factory=lambda: time.time_ns() // 1_000_000)
    metrics: list[tuple[str, float, int, int]] = field(default_factory=list)  # the arguments of MLflow's `Metric`
    status: str = "FAILED"
    ended: threading.Event = field(default_factory=threading.Event)

    def log_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        self.metrics += [(name, float(value), time.time_ns() // 1_000_000, step) for name, value in metrics.items()]


@contextmanager
def track_run(
    run_name: str, parameters: Mapping[str, Any], data_fingerprint: str, model_directory: Path | None = None
) -> Iterator[Run]:
    """Record the block as one MLflow run, and add `model_directory`, if it is given, to the model registry."""
    run = Run(run_name, parameters, data_fingerprint, model_directory)
    thread = threading.Thread(target=_write_run_with_fallback, args=[run], name="mlflow", daemon=True)
    if os.environ.get("CASTSCAN_TRACKING") != "off" and _import_mlflow():
        thread.start()
    try:
        yield run
        run.status = "FINISHED"
    finally:
        run.ended.set()
        if thread.is_alive():
            thread.join(FINISH_TIMEOUT_SECONDS)
        if thread.is_alive():
            logger.warning("MLflow timed out after %d s, so its record of this run is partial.", FINISH_TIMEOUT_SECONDS)


def register_release(model_directory: Path) -> None:
    """Add `model_directory` to MLflow's model registry as a `pyfunc`."""
    card = ModelCard.read(model_directory)
    parameters = {"detector": card.detector, "runtime": card.runtime}
    with track_run("release", parameters, card.data_fingerprint, model_directory.resolve()):
        pass


def _import_mlflow() -> bool:
    """Import on the calling thread: two threads that import the same packages can see them partially initialized."""
    for name, value in _MLFLOW_ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        import_module("mlflow")
    except Exception as error:
        logger.warning("This run is not recorded in MLflow: %s", error)
        return False
    return True


def _write_run_with_fallback(run: Run) -> None:
    if tracking_uri := os.environ.get("MLFLOW_TRACKING_URI"):
        try:
            return _write_run(run, tracking_uri)
        except Exception as error:
            # Omit the error's message: it includes the URI, which may contain a password.
            logger.warning(
                "MLFLOW_TRACKING_URI failed (%s), so this run is saved in the project's mlflow.db.",
                type(error).__name__,
            )
    try:
        _write_run(run, None)
    except Exception as error:
        logger.warning("This run is not recorded in MLflow: %s", error)


def _write_run(run: Run, tracking_uri: str | None) -> None:
    from mlflow.entities import Metric, Param

    client, experiment_id = _open_experiment(tracking_uri)
    run_name = "/".join(filter(None, [os.environ.get("DVC_EXP_NAME"), run.name]))
    run_id = client.create_run(experiment_id, run.start_time_ms, _build_tags(run), run_name).info.run_id
    parameters = _flatten_parameters(json.loads(json.dumps(run.parameters, default=str)))
    client.log_batch(run_id, params=[Param(key, str(value)) for key, value in parameters])
    written_count, has_ended = 0, False
    while not has_ended:
        has_ended = run.ended.wait(FLUSH_INTERVAL_SECONDS)
        if metrics := run.metrics[written_count:]:
            client.log_batch(run_id, [Metric(*metric) for metric in metrics])
            written_count += len(metrics)
    if run.model_directory:
        _register_model(client.tracking_uri, run_id, client.get_experiment(experiment_id).name, run.model_directory)
    client.set_terminated(run_id, run.status)


def _open_experiment(tracking_uri: str | None) -> tuple[Any, str]:
    """Return an `MlflowClient` and the experiment's ID. With no `tracking_uri`, use the project's mlflow.db."""
    from filelock import FileLock
    from mlflow import MlflowClient

    # DVC_ROOT is the original project, even when an experiment runs in a temporary copy.
    project_root = Path(os.environ.get("DVC_ROOT", ".")).resolve()
    database_path = project_root / "mlflow.db"
    experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", project_root.name)
    (project_root / ".castscan").mkdir(exist_ok=True)
    with FileLock(project_root / ".castscan/mlflow.lock"):  # concurrent creation corrupts the database
        if not tracking_uri and not database_path.exists():
            with write_atomically(database_path) as temporary_path:  # so does a kill during schema creation
                MlflowClient(f"sqlite:///{temporary_path}").search_experiments()
        client = MlflowClient(tracking_uri or f"sqlite:///{database_path}")
        if experiment := client.get_experiment_by_name(experiment_name):
            return client, experiment.experiment_id
        is_remote = tracking_uri is not None and tracking_uri.startswith("http")
        artifact_location = None if is_remote else (project_root / "mlruns").as_uri()
        return client, client.create_experiment(experiment_name, artifact_location)


def _build_tags(run: Run) -> dict[str, str]:
    git_result = subprocess.run(["git", "rev-parse", "--verify", "--quiet", "HEAD"], capture_output=True, text=True)
    tags = {
        "data_fingerprint": run.data_fingerprint,
        "mlflow.source.git.commit": os.environ.get("DVC_EXP_BASELINE_REV", git_result.stdout.strip()),
        "dvc.experiment": os.environ.get("DVC_EXP_NAME"),
        "dvc.stage": os.environ.get("DVC_STAGE"),
    }
    return {key: value for key, value in tags.items() if value}


def _flatten_parameters(parameters: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in parameters.items():
        # Keys such as class names may contain characters that MLflow rejects, so those mappings are not flattened.
        if isinstance(value, Mapping) and value and all(nested_key.isidentifier() for nested_key in value):
            yield from _flatten_parameters(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _register_model(tracking_uri: str, run_id: str, experiment_name: str, model_directory: Path) -> None:
    import mlflow.pyfunc

    mlflow.set_tracking_uri(tracking_uri)  # `log_model` accepts no client
    with mlflow.start_run(run_id):
        mlflow.pyfunc.log_model(
            name="release",
            loader_module="castscan.training.tracking_pyfunc",
            data_path=str(model_directory),
            pip_requirements=[f"castscan=={version('castscan')}"],
            # "/" and ":" are valid in experiment names, but not in model names.
            registered_model_name=re.sub("[/:]", "-", experiment_name).lstrip("-"),
        )
