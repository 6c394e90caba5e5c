import csv
import hashlib
import json

import numpy as np
import pytest
from PIL import Image as PilImage
from pycocotools.coco import COCO
from typer.testing import CliRunner

from castscan.cli import build_app
from castscan.dataset.loading.reader import read_dataset
from castscan.errors import CastscanError
from castscan.params.data import DataParams
from castscan.storage.coco_export import export_coco
from castscan.storage.csv_export import export_csv
from castscan.storage.database import Database

PORE = {"class": "pore", "score": 0.8, "box": [4, 6, 24, 16], "outline": [[4, 6], [24, 6], [4, 16]], "area": 100.0}
PORE |= {"outlined_by": "learned", "box_stands_in": False, "length": 22.4, "width": 8.9, "diameter": 11.3}
BOX_FALLBACK_CRACK = PORE | {"class": "crack", "score": 0.2, "box_stands_in": True}


def write_inspected_image(path, intensity, verdict="reject", defects=(PORE,), **overrides):
    path.parent.mkdir(exist_ok=True)
    PilImage.fromarray(np.full((30, 40), intensity, np.uint8)).save(path)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    record = {"file": str(path), "verdict": verdict, "score": 0.8, "sha256": digest, "width": 40, "height": 30}
    return record | {"model": "m1", "defects": list(defects)} | overrides


def create_database(directory, *records):
    with Database(directory / "line.db") as database:
        for record in records:
            database.add_record({"score": None, "defects": [], "sha256": None, "model": "m1"} | record)
    return directory / "line.db"


def read_csv_rows(path, **dialect):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


def test_csv_has_one_row_per_defect_or_defect_free_image(tmp_path):
    database_path = create_database(
        tmp_path,
        write_inspected_image(tmp_path / "a.png", 1, defects=[PORE, BOX_FALLBACK_CRACK]),
        write_inspected_image(tmp_path / "b.png", 2, "pass", []),
        {"file": "c.png", "verdict": "error", "error": "cut off"},
    )
    result = CliRunner().invoke(
        build_app(), ["export-db", str(database_path), str(tmp_path / "out.csv"), "--to", "csv"]
    )
    assert "4 rows" in result.output
    assert [
        (row["verdict"], row["class"], row["area"], row["error"]) for row in read_csv_rows(tmp_path / "out.csv")
    ] == [
        ("reject", "pore", "100.0", ""),
        ("reject", "crack", "100.0", ""),
        ("pass", "", "", ""),
        ("error", "", "", "cut off"),
    ]
    export_csv(database_path, tmp_path / "out.csv", min_score=0.9)
    assert [row["verdict"] for row in read_csv_rows(tmp_path / "out.csv")] == ["reject", "pass", "error"]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1+1", "\r=1", "  =1+1", "＝1+1"])
def test_formulas_are_escaped_in_every_column(tmp_path, name):
    text_values = dict.fromkeys(("file", "part_id", "reason", "error"), name)
    defect = PORE | {"class": name, "box": [-1, 0, 4, 4]}
    export_csv(
        create_database(tmp_path, {"verdict": "reject", "defects": [defect], **text_values}), tmp_path / "out.csv"
    )
    (row,) = read_csv_rows(tmp_path / "out.csv")
    assert {row[column] for column in (*text_values, "class")} == {f"'{name}"}
    assert row["x1"] == "-1.0"


@pytest.mark.parametrize("name", ["<b>&", 'a,"b"\nc', "a;=1+1", "Gußfehler 气孔"])
def test_non_formula_names_round_trip_unchanged(tmp_path, name):
    record = {"file": name, "verdict": "reject", "defects": [PORE | {"class": name}]}
    export_csv(create_database(tmp_path, record), tmp_path / "out.csv")
    assert [(row["file"], row["class"]) for row in read_csv_rows(tmp_path / "out.csv")] == [(name, name)]


def test_coco_export_loads_as_pseudo_labeled_dataset(tmp_path):
    database_path = create_database(
        tmp_path,
        write_inspected_image(tmp_path / "monday/part.png", 1, defects=[BOX_FALLBACK_CRACK]),
        write_inspected_image(tmp_path / "monday/part.png", 1, defects=[PORE, BOX_FALLBACK_CRACK], model="m2"),
        write_inspected_image(tmp_path / "tuesday/part.png", 2, "pass", []),
    )
    assert export_coco(database_path, tmp_path / "out") == 2

    coco = COCO(tmp_path / "out/annotations.json")
    pore, crack = coco.anns.values()
    assert coco.annToMask(pore).sum() == pytest.approx(100, abs=5)
    assert not crack.get("segmentation")
    dataset = read_dataset(tmp_path / "out", DataParams())
    assert [sample.is_pseudo_labeled for sample in dataset.samples] == [True, True]
    normal_sample, defective_sample = sorted(dataset.samples, key=lambda sample: sample.is_defective)
    assert dataset.get_path(normal_sample).read_bytes() == (tmp_path / "tuesday/part.png").read_bytes()
    assert [dataset.classes[label] for label in defective_sample.defects.labels] == ["pore", "crack"]
    assert defective_sample.defects.boxes.tolist() == [PORE["box"]] * 2


def test_coco_export_skips_images_without_matching_labels(tmp_path):
    database_path = create_database(
        tmp_path,
        write_inspected_image(tmp_path / "latest.png", 1),
        write_inspected_image(tmp_path / "latest.png", 2, defects=[PORE | {"class": "dent"}]),
        write_inspected_image(tmp_path / "blurred.png", 3, defects=[], reason="blurred"),
        write_inspected_image(tmp_path / "faint.png", 4, defects=[BOX_FALLBACK_CRACK]),
        write_inspected_image(tmp_path / "failed.png", 5, "error", [], error="out of memory"),
    )
    assert export_coco(database_path, tmp_path / "out", min_score=0.5) == 1
    dataset = read_dataset(tmp_path / "out", DataParams())
    assert [dataset.classes[label] for label in dataset.samples[0].defects.labels] == ["dent"]
    assert len(list((tmp_path / "out/images").iterdir())) == 1


def test_moved_images_are_found_by_digest(tmp_path):
    database_path = create_database(tmp_path, write_inspected_image(tmp_path / "inbox/a.png", 1))
    (tmp_path / "inbox/a.png").rename(tmp_path / "archived.png")
    with pytest.raises(CastscanError, match="no inspected image"):
        export_coco(database_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    export_coco(database_path, tmp_path / "out", image_directory=tmp_path)
    assert (
        json.loads((tmp_path / "out/annotations.json").read_text())["images"][0]["file_name"] == "images/archived.png"
    )


def test_export_overwrites_neither_corrections_nor_database(tmp_path):
    database_path = create_database(tmp_path, write_inspected_image(tmp_path / "images/a.png", 1))
    for export_database, output_path in [
        (export_coco, tmp_path / "images"),
        (export_csv, database_path),
        (export_csv, tmp_path / "images"),
    ]:
        with pytest.raises(CastscanError, match="was not modified"):
            export_database(database_path, output_path)
    assert export_coco(database_path, tmp_path / "out") == 1
    with pytest.raises(CastscanError, match="no database"):
        export_csv(tmp_path / "typo.db", tmp_path / "out.csv")
    assert not (tmp_path / "typo.db").exists()
