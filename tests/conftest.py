import os

import pytest

pytest_plugins = ["support.model_fixtures", "support.project_fixtures"]

# A session fixture is built once per xdist worker, so the tests that share a slow one run on one worker.
SLOW_FIXTURES = ("initialized_project", "trained_model_directory")


def pytest_configure():
    # The workers already occupy every core. They start later, and inherit this.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # MLflow adds seconds to each training; the tracking tests enable it again.
    os.environ["CASTSCAN_TRACKING"] = "off"
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ["DVC_NO_ANALYTICS"] = "true"
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "DVC_ROOT", "DVC_EXP_NAME"):
        os.environ.pop(name, None)


def get_xdist_group(item):
    return next((name for name in SLOW_FIXTURES if name in item.fixturenames), item.path.stem)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group the tests by slow fixture or else by file, and schedule the slowest groups first."""
    ranks = {name: rank for rank, name in enumerate(SLOW_FIXTURES)}
    items.sort(key=lambda item: ranks.get(get_xdist_group(item), len(ranks)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(get_xdist_group(item)))


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """Training writes its checkpoints and image cache under the working directory."""
    monkeypatch.chdir(tmp_path)
