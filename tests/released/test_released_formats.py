"""Files that castscan 0.1.0 stored for a small project of synthetic images must open whole."""

import json
import lzma
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import castscan
from castscan.dataset.manifest import Dataset, Sample
from castscan.dataset.splitting.registry import SplitRegistry
from castscan.errors import CastscanError
from castscan.files import compute_file_digest
from castscan.inference.frames import capture_frame
from castscan.params import load_params
from castscan.station.service import InspectionStation
from castscan.storage.csv_export import export_csv
from castscan.storage.database import SCHEMA_VERSION, Database
from castscan.structures.defects import Defects

RELEASE_DIRECTORY = Path(__file__).with_name("0.1.0")


@pytest.fixture
def release_copy(tmp_path):
    return shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release")


def read_tables(path):
    with closing(sqlite3.connect(path)) as connection:
        inspections, defects = (
            connection.execute(f"SELECT * FROM {name}").fetchall() for name in ("inspections", "defects")
        )
        return [row[:13] for row in inspections], defects, connection.execute("PRAGMA user_version").fetchone()[0]


def test_format_1_model_keeps_its_id_and_scores(release_copy):
    model = castscan.load(release_copy / "model")
    for name, expected in json.loads((release_copy / "verdicts.json").read_text()).items():
        record = model.inspect(release_copy / name)
        assert (record["model"], record["verdict"]) == (expected["model"], expected["verdict"])
        assert expected["score"] - 1e-4 <= record["score"] <= expected["score"] + 0.02


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("verdict", "threshold"), 29),
        (("verdict", "noise", "hole"), 50),
        (("verdict", "escape_bound"), -1),
        (("plan", "scale"), 0),
        (("plan", "scale"), 0.125),
        (("plan", "levels"), 0),
        (("plan", "channels"), 3),
        (("plan", "regions"), False),
        (("classes",), ["hole"]),
        (("classes",), []),
        (("guard", "looks", "centre"), [0]),
        (("outlines", "mm_per_pixel"), 0),
    ],
)
def test_format_1_card_with_invalid_value_is_refused(release_copy, keys, value):
    path = release_copy / "model/model.json"
    section = card = json.loads(path.read_text())
    for key in keys[:-1]:
        section = section[key]
    section[keys[-1]] = value
    path.write_text(json.dumps(card))
    with pytest.raises(CastscanError, match=r"model\.json is damaged"):
        castscan.load(release_copy / "model")


def test_schema_1_database_is_exported_unchanged_and_migrated_on_write(release_copy, tmp_path):
    path = release_copy / "inspections.db"
    inspections, defects, version = read_tables(path)
    assert (len(inspections), version) == (4, 1)
    assert export_csv(path, tmp_path / "rows.csv") == len(defects)
    assert read_tables(path) == (inspections, defects, 1)

    with Database(path) as database:
        assert read_tables(path) == (inspections, defects, SCHEMA_VERSION)
        model, frame = castscan.load(release_copy / "model"), capture_frame(release_copy / "images/housing_0000.jpg")
        with InspectionStation(model, database) as station:
            committed = [station.submit_image(frame, part_id=part_id).result() for part_id in ("P0", "P9")]
    assert [inspection.record["verdict"] for inspection in committed] == ["reject", "error"]


def test_params_file_opens():
    params = load_params(RELEASE_DIRECTORY / "params.yaml")
    assert (params.castscan, params.pinpoint.steps, params.release.runtimes) == ("0.1.0", 250, ["onnx"])


def test_split_file_restores_assignments(release_copy):
    registry = SplitRegistry(release_copy / "splits.csv", load_params(release_copy / "params.yaml").split)
    samples = [
        Sample(f"renamed/{path.name}", 160, 160, Defects.from_arrays(), compute_file_digest(path))
        for path in release_copy.glob("images/*")
    ]
    rows = [line.split(",") for line in (release_copy / "splits.csv").read_text().splitlines()[2:]]
    expected = {file.replace("./images", "renamed"): split for _, split, file in rows[: len(samples)]}
    assert registry.get_previous_splits(Dataset(release_copy, (), tuple(samples))) == expected


def test_mlflow_store_opens_with_its_runs_and_registered_model(tmp_path):
    from mlflow import MlflowClient

    (tmp_path / "mlflow.db").write_bytes(lzma.decompress((RELEASE_DIRECTORY / "mlflow.db.xz").read_bytes()))
    client = MlflowClient(uri := f"sqlite:///{tmp_path / 'mlflow.db'}", uri)
    runs = client.search_runs([client.get_experiment_by_name("foundry").experiment_id])
    assert sorted(run.info.run_name for run in runs) == ["pinpoint", "release"]
    assert len(client.search_model_versions("name = 'foundry'")) == 1
