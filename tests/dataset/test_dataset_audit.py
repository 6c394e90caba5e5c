import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image as PilImage
from support.datasets import (
    PIT,
    SCAR,
    build_coco_document,
    build_cvat_xml,
    build_label_studio_box,
    build_label_studio_task,
    build_labelme_document,
    build_mask,
    build_voc_xml,
    build_yolo_text,
    encode_image,
    generate_surface,
    write_and_audit_dataset,
    write_files,
)

from castscan.dataset.audit.label_checks import is_likely_typo

VALID_FILES = {"fine.jpg": None, "fine.xml": build_voc_xml(PIT)}
CLASS_LIST_FILES = {"classes.txt": "pit"}
DUPLICATE_ID_COCO = build_coco_document({"a.jpg": [], "b.jpg": []})
DUPLICATE_ID_COCO["images"][1]["id"] = 0
INVALID_RLE_COCO = build_coco_document({"a.jpg": [PIT]})
INVALID_RLE_COCO["annotations"][0]["segmentation"] = {"size": [80, 120], "counts": "5a"}

ERROR_CASES = {  # (files in addition to a.jpg, expected file, expected message fragment)
    "truncated image": (
        {"a.jpg": encode_image(generate_surface(), "JPEG")[:900], "a.xml": build_voc_xml(PIT)},
        "a.jpg",
        "cut off",
    ),
    "not an image": ({"a.jpg": b"<html>", "a.xml": build_voc_xml(PIT)}, "a.jpg", "not a JPEG"),
    "missing image": (
        {"a.xml": build_voc_xml(), "b.xml": build_voc_xml(PIT, filename="a.jpg")},
        "b.xml",
        "no such image",
    ),
    "image in another directory": (
        {"a.xml": build_voc_xml(), "x/b.xml": build_voc_xml(), "x/b.jpg": None, "x/a.xml": build_voc_xml()},
        "x/a.xml",
        "no such",
    ),
    "missing image for a text file": (
        {"a.txt": "", "b.txt": build_yolo_text(PIT)} | CLASS_LIST_FILES,
        "b.txt",
        "no such image",
    ),
    "missing image for a mask": (
        {"a.xml": build_voc_xml(), "masks/b.png": build_mask(PIT)},
        "masks/b.png",
        "no such image",
    ),
    "path outside the dataset": (
        {"a.xml": build_voc_xml(), "l.json": build_coco_document({"../b.jpg": [PIT]})},
        "l.json",
        "inside",
    ),
    "far outside": ({"a.xml": build_voc_xml(("pit", 100, 10, 190, 30))}, "a.xml", "far outside"),
    "resized": ({"a.xml": build_voc_xml(PIT, size=(240, 160))}, "a.xml", "240 x 160"),
    "mask size mismatch": ({"a.png": build_mask(PIT)[:60]}, "a.png", "120 x 60"),
    "inverted mask": ({"a.png": 255 - build_mask(PIT)}, "a.png", "nearly all"),
    "unknown class index": ({"a.txt": build_yolo_text(SCAR)} | CLASS_LIST_FILES, "a.txt", "class number 1"),
    "no class names": ({"a.txt": build_yolo_text(PIT)}, "a.txt", "no file names"),
    "conflicting class lists": (
        {"a.txt": "", "data.yaml": "names: [pit, scar]", "classes.txt": "scar"},
        "classes.txt",
        "differ",
    ),
    "category": ({"l.json": build_coco_document({"a.jpg": [PIT]}) | {"categories": []}}, "l.json", "class number 5"),
    "yolo in pixels": ({"a.txt": "0 24 28 24 24"} | CLASS_LIST_FILES, "a.txt", "in pixels"),
    "truncated yolo row": ({"a.txt": "0 0.2 0.3"} | CLASS_LIST_FILES, "a.txt", "3 values"),
    "normalized coco coordinates": (
        {"l.json": build_coco_document({"a.jpg": [("pit", 0.1, 0.2, 0.3, 0.4)]})},
        "l.json",
        "between 0 and 1",
    ),
    "not a number": ({"a.xml": build_voc_xml(PIT).replace(">36<", ">NaN<")}, "a.xml", "<xmax>"),
    "no class": ({"a.xml": build_voc_xml(("", 1, 1, 9, 9))}, "a.xml", "class name"),
    "duplicate image id": ({"b.jpg": None, "l.json": DUPLICATE_ID_COCO}, "l.json", "id 0"),
    "invalid RLE": ({"l.json": INVALID_RLE_COCO}, "l.json", "runs"),
    "invalid CVAT RLE": (
        {"l.xml": build_cvat_xml({"a.jpg": '<mask label="pit" rle="5, -1" left="0" top="0" width="2" height="2"/>'})},
        "l.xml",
        "runs",
    ),
    "conflicting labels": (
        {"a.xml": build_voc_xml(PIT), "l.json": build_coco_document({"a.jpg": [SCAR]})},
        "l.json",
        "different boxes",
    ),
    "truncated JSON": (
        {"a.xml": build_voc_xml(PIT), "l.json": json.dumps(build_coco_document({"a.jpg": [PIT]}))[:-9]},
        "l.json",
        "cut off",
    ),
    "empty XML": ({"a.xml": ""}, "a.xml", "cut off"),
    "non-UTF-8 encoding": ({"a.xml": build_voc_xml(("größe", 1, 1, 9, 9)).encode("cp1252")}, "a.xml", "UTF-8"),
    "entity": ({"a.xml": '<!DOCTYPE a [<!ENTITY e "pit">]>' + build_voc_xml(("&e;", 1, 1, 9, 9))}, "a.xml", "entity"),
    "deep XML": ({"a.xml": "<annotation>" * 10_000}, "a.xml", "depth"),
    "deep JSON": ({"a.json": "[" * 200_000}, "a.json", "nested"),
    "deep YAML": ({"a.txt": "", "data.yaml": "names: " + "[" * 5000}, "data.yaml", "nested"),
    "invalid YAML": ({"a.txt": build_yolo_text(PIT), "data.yaml": "names:\n\t0: pit"}, "data.yaml", "not valid YAML"),
    "too many boxes": ({"a.txt": build_yolo_text(PIT) * 10_001} | CLASS_LIST_FILES, "a.txt", "limit is 10,000"),
    "split": ({"a.xml": build_voc_xml(), "split.csv": "file,split\na.jpg,tset"}, "split.csv", "line 2"),
    "no header": ({"a.xml": build_voc_xml(), "split.csv": "a.jpg,g,test"}, "split.csv", "header"),
}


@pytest.mark.parametrize("case", ERROR_CASES)
def test_error_is_attributed_only_to_invalid_file(tmp_path, case):
    files, expected_file, fragment = ERROR_CASES[case]
    errors = write_and_audit_dataset(tmp_path, VALID_FILES | {"a.jpg": None} | files).diagnostics.errors
    assert {error.file for error in errors} == {expected_file}
    assert fragment in errors[0].message


def test_external_symlinks_are_rejected_and_internal_ones_followed(tmp_path):
    root = (
        write_files(
            tmp_path,
            {"outside.jpg": None, "set/a.jpg": None, "set/a.xml": build_voc_xml(PIT), "set/b.xml": build_voc_xml(PIT)},
        )
        / "set"
    )
    for name, target in {"b.jpg": "a.jpg", "c.jpg": "../outside.jpg", "up": "..", "loop": "."}.items():
        (root / name).symlink_to(target)
    report = write_and_audit_dataset(root, {})
    assert sorted(error.file for error in report.diagnostics.errors) == ["c.jpg", "up"]
    assert report.groups == {"a.jpg": "a.jpg", "b.jpg": "a.jpg"}


@pytest.mark.parametrize("seed", range(3))
def test_fuzzed_labels_report_errors_without_crashing(tmp_path, seed):
    rng = np.random.default_rng(seed)
    invalid_values = [None, "", "x", -1, 1e300, [], [[]], {}, {"a": 1}, True, [1, "x"]]

    def replace_random_value(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
            return invalid_values[rng.integers(len(invalid_values))]
        key = list(value)[rng.integers(len(value))] if isinstance(value, dict) else rng.integers(len(value))
        corrupted = value.copy()
        corrupted[key] = replace_random_value(value[key])
        return corrupted

    files = {}
    for index in range(30):
        name = f"{index}.jpg"
        documents = (
            build_coco_document({name: [PIT]}),
            [build_label_studio_task(name, build_label_studio_box(*PIT))],
            build_labelme_document(("a", "circle", [[9, 9], [5, 5]])),
        )
        files |= {
            name: encode_image(generate_surface(), "JPEG"),
            f"{index}.json": json.dumps(replace_random_value(documents[index % 3])),
        }
    assert write_and_audit_dataset(tmp_path, files).diagnostics.errors


def test_warnings_are_not_errors(tmp_path):
    defects = PIT, PIT, ("crack", *SCAR[1:]), ("crakc", 60, 20, 108, 59), ("pit", 5, 5, 6, 6), ("pit", 110, 70, 122, 81)
    files = {"a.png": generate_surface(), "a.xml": build_voc_xml(*defects), "good/b.png": generate_surface()[:, ::-1]}
    report = write_and_audit_dataset(tmp_path, files, ignored_classes=["crock"])
    assert not report.diagnostics.errors
    warning_text = "\n".join(f"{warning.file}: {warning.message}" for warning in report.diagnostics.warnings)
    expected_fragments = [
        "is duplicated",
        "duplicate boxes",
        "one typo",
        "too rare",
        "under 3 pixels",
        "'crock'",
        "b.png: is normal",
    ]
    assert [fragment for fragment in expected_fragments if fragment not in warning_text] == []
    assert report.to_dict()["classes"]["pit"] == {"boxes": 3, "photos": 1, "groups": 1, "sides": [1, 10, 24]}


def test_typo_detection():
    assert all(is_likely_typo(*pair) for pair in [("hole", "holes"), ("blow", "bolw"), ("cold lap", "cold_lap")])
    assert not any(is_likely_typo(*pair) for pair in [("type1", "type2"), ("hole", "blow"), ("pit", "pin")])


def run_check(*arguments, cwd):
    command = [sys.executable, "-m", "castscan.cli", "check", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def test_check_reports_all_errors_and_does_not_modify_dataset(tmp_path):
    files = {"a.jpg": b"", "b.xml": build_voc_xml(), "c.jpg": None, "c.xml": "<", "d\x1b[2J.jpg": None}
    root = write_files(tmp_path / "set", VALID_FILES | files)
    process = run_check(root, cwd=root)
    assert process.returncode == 1
    assert all(fragment in process.stderr for fragment in ("4 errors", "a.jpg", "b.xml", "c.xml", "d\\x1b[2J.jpg"))
    assert {path.name for path in root.iterdir()} == {*VALID_FILES, *files}


def test_check_outputs_groups_and_contact_sheet_without_labels(tmp_path):
    write_files(
        tmp_path / "set",
        {"ok/a.png": generate_surface(), "bad/b.jpg": np.rot90(generate_surface()), "c.png": generate_surface(1)},
    )
    process = run_check("set", "--json", "--sheet", "sheet.png", cwd=tmp_path)
    assert process.returncode == 1
    assert "Draw boxes" in process.stderr
    assert json.loads(process.stdout)["groups"] == {"bad/b.jpg": "bad/b.jpg", "ok/a.png": "bad/b.jpg", "c.png": "c.png"}
    width, height = PilImage.open(tmp_path / "sheet.png").size
    assert width > 1.5 * height
