from functools import partial

import pytest
from support.spot_model import read_inspection_rows

from castscan.storage.database import Database


@pytest.fixture(scope="session")
def painted_dataset(tmp_path_factory):
    from support.painted_dataset import create_painted_dataset

    return create_painted_dataset(tmp_path_factory.mktemp("painted"), ("train",) * 8)


@pytest.fixture(scope="session")
def trained_model_directory(painted_dataset, tmp_path_factory):
    """A real pinpoint model, trained on `painted_dataset`."""
    from support.painted_dataset import overfit_detector

    return overfit_detector("pinpoint", painted_dataset, tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="session")
def exported_model_directories(trained_model_directory, painted_dataset, tmp_path_factory):
    from castscan.export.exporter import export_model

    directories = {runtime: tmp_path_factory.mktemp(runtime) for runtime in ("onnx", "openvino", "openvino-int8")}
    for runtime, directory in directories.items():
        export_model(
            trained_model_directory,
            directory,
            runtime,
            [painted_dataset.get_path(sample) for sample in painted_dataset.samples],
        )
    return directories


@pytest.fixture
def database(tmp_path):
    with Database(tmp_path / "log" / "verdicts.db") as database:
        yield database


@pytest.fixture
def read_logged_rows(database):
    return partial(read_inspection_rows, database.path)
