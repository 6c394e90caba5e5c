"""Real-world directory layouts: image lookup, image-level labels, classes, and predefined splits and groups."""

import unicodedata

import pytest
from support.datasets import (
    PIT,
    SCAR,
    build_coco_document,
    build_cvat_xml,
    build_label_studio_box,
    build_label_studio_task,
    build_labelme_document,
    build_voc_xml,
    build_yolo_text,
    generate_surface,
    get_boxes_by_file,
    write_and_audit_dataset,
    write_and_read_dataset,
)

from castscan.dataset.names import infer_image_label
from castscan.errors import CastscanError
from castscan.params.data import DataParams

LABELED_FILES = {"a.jpg": None, "a.xml": build_voc_xml(PIT)}
YOLO_CONFIG = "names: [pit, scar]\n"


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (
            {"a.xml": build_voc_xml(PIT, filename="b.jpg"), "b.xml": build_voc_xml(SCAR, filename="a.jpg")},
            ["a.jpg", "b.jpg"],
        ),
        (
            {"1.xml": build_voc_xml(PIT, filename="a.jpg"), "2.xml": build_voc_xml(SCAR, filename="C:\\x\\b.jpg")},
            ["a.jpg", "b.jpg"],
        ),
        ({"ann/am/1.xml": build_voc_xml(PIT), "ann/pm/1.xml": build_voc_xml(SCAR)}, ["img/am/1.jpg", "img/pm/1.jpg"]),
        ({"x.XML": build_voc_xml(PIT), unicodedata.normalize("NFD", "ü.xml"): build_voc_xml(SCAR)}, ["X.PNG", "ü.jpg"]),
        (
            {"l.json": build_coco_document({"D:\\old\\am\\1.jpg": [PIT], "/mnt/pm/1.jpg": [SCAR]})},
            ["am/1.jpg", "pm/1.jpg"],
        ),
        ({"l.json": build_coco_document({"a.bmp": [PIT], "b%20c.jpg": [SCAR]})}, ["a.jpg", "b c.jpg"]),
        (
            {
                "ann/a_train.json": build_coco_document({"1.jpg": [PIT]}),
                "ann/a_val.json": build_coco_document({"1.jpg": [SCAR]}),
            },
            ["train2017/1.jpg", "val2017/1.jpg"],
        ),
    ],
)
def test_labels_match_correct_images(tmp_path, labels, expected):
    dataset = write_and_read_dataset(tmp_path, dict.fromkeys(expected) | labels)
    assert get_boxes_by_file(dataset) == {expected[0]: [PIT], expected[1]: [SCAR]}


def test_system_and_unrelated_files_are_ignored(tmp_path):
    system_files = ["._a.jpg", ".DS_Store", "Thumbs.db", "__MACOSX/a.xml", ".ipynb_checkpoints/a.jpg", "@eaDir/a.jpg"]
    unrelated_files = {"README.txt": "2 shifts", "notes.json": {"year": 1}, "camera.yaml": "gain: [", "a.xml~": "<"}
    assert get_boxes_by_file(
        write_and_read_dataset(tmp_path, LABELED_FILES | dict.fromkeys(system_files, b"\0\5") | unrelated_files)
    ) == {"a.jpg": [PIT]}


@pytest.mark.parametrize(
    ("expected_label", "directories"),
    [
        (
            "healthy",
            ["ok_front", "Good", "MT_Free/Imgs", "defect-free", "no_defects", "NonDefective", "bad/OK2", "良品"],
        ),
        ("defective", ["def_front", "NG", "bad parts", "reject", "not_ok", "NotGood", "ok/NOK", "defects", "不合格"]),
        (None, ["broken", "hooks", "casting", "default", "ok_or_ng", "maybe ok", "first_pass", "casting_defects", ""]),
        (None, ["unlabeled_good", "unlabelled_good", "unlabeled_bad"]),
    ],
)
def test_image_label_is_inferred_from_directory_name(expected_label, directories):
    assert {directory: infer_image_label(directory, DataParams()) for directory in directories} == dict.fromkeys(
        directories, expected_label
    )


def get_label_states(dataset):
    return {
        sample.file: "image_level" if sample.has_image_level_label else "boxes" if sample.is_defective else "normal"
        for sample in dataset.samples
    }


def test_unlabeled_image_is_not_assumed_normal(tmp_path):
    files = LABELED_FILES | dict.fromkeys(["good/b.jpg", "NG/c.jpg", "d.jpg"])
    expected = {"a.jpg": "boxes", "good/b.jpg": "normal", "NG/c.jpg": "image_level"}
    with pytest.raises(CastscanError, match=r"(?s)1 error.*d\.jpg.*data\.unlabelled: healthy.*skip"):
        write_and_read_dataset(tmp_path, files)
    assert get_label_states(write_and_read_dataset(tmp_path, {}, unlabeled_policy="skip")) == expected
    assert get_label_states(write_and_read_dataset(tmp_path, {}, unlabeled_policy="healthy")) == expected | {
        "d.jpg": "normal"
    }


def test_directory_keywords_are_configurable(tmp_path):
    files = LABELED_FILES | dict.fromkeys(["i.O/b.jpg", "n.i.O. Teile/../Ausschuss/c.jpg"])
    dataset = write_and_read_dataset(
        tmp_path, files, normal_directory_keywords=["=i.o"], defective_directory_keywords=["ausschuss"]
    )
    assert get_label_states(dataset) == {"a.jpg": "boxes", "i.O/b.jpg": "normal", "Ausschuss/c.jpg": "image_level"}


def test_missing_yolo_label_implies_normal_only_with_data_yaml(tmp_path):
    files = {"a.jpg": None, "a.txt": build_yolo_text(PIT), "b.jpg": None, "reject/c.jpg": None, "classes.txt": "pit"}
    with pytest.raises(CastscanError, match=r"b\.jpg"):
        write_and_read_dataset(tmp_path, files)
    dataset = write_and_read_dataset(tmp_path, {"data.yaml": YOLO_CONFIG})
    assert get_label_states(dataset) == {"a.jpg": "boxes", "b.jpg": "normal", "reject/c.jpg": "image_level"}


def test_data_yaml_implies_normal_only_in_listed_directories(tmp_path):
    files = {
        "images/train/a.jpg": None,
        "labels/train/a.txt": build_yolo_text(PIT),
        "images/train/b.jpg": None,
        "new/c.jpg": None,
    }
    with pytest.raises(CastscanError, match=r"(?s)1 error.*new/c\.jpg"):
        write_and_read_dataset(tmp_path, files | {"data.yaml": YOLO_CONFIG + "train: images/train"})


@pytest.mark.parametrize(
    "task",
    [
        {"data": {"image": "b.jpg"}, "annotations": [], "drafts": [{"result": []}], "predictions": [1]},
        build_label_studio_task("b.jpg", was_cancelled=True),
    ],
)
def test_unfinished_label_studio_task_is_never_normal(tmp_path, task):
    files = {
        "a.jpg": None,
        "good/b.jpg": None,
        "l.json": [build_label_studio_task("a.jpg", build_label_studio_box(*PIT)), task],
    }
    with pytest.raises(CastscanError, match=r"b\.jpg.*unfinished"):
        write_and_read_dataset(tmp_path, files, unlabeled_policy="healthy")
    assert get_label_states(write_and_read_dataset(tmp_path, {}, unlabeled_policy="skip")) == {"a.jpg": "boxes"}


@pytest.mark.parametrize(
    "label",
    [
        {"l.xml": build_cvat_xml({"b.jpg": '<tag label="crack"/>'})},
        {"l.json": [build_label_studio_task("b.jpg", {"choices": ["Defective"]})]},
        {"b.json": build_labelme_document() | {"flags": {"crack": True, "ok": False}}},
    ],
)
def test_tag_without_box_is_image_level_label(tmp_path, label):
    assert (
        get_label_states(write_and_read_dataset(tmp_path, LABELED_FILES | {"b.jpg": None} | label))["b.jpg"]
        == "image_level"
    )


def test_classes_are_merged_renamed_and_ignored(tmp_path):
    defects = [(" PIT", *PIT[1:]), ("Pore", *SCAR[1:]), ("logo", 1, 1, 9, 9)]
    files = {"a.jpg": None, "a.xml": build_voc_xml(*defects), "b.jpg": None, "b.xml": build_voc_xml(defects[2])}
    dataset = write_and_read_dataset(tmp_path, files, class_mapping={"pore": "Pit"}, ignored_classes=["Logo"])
    assert dataset.classes == ("Pit",)
    assert get_boxes_by_file(dataset) == {"a.jpg": [("Pit", *PIT[1:]), ("Pit", *SCAR[1:])], "b.jpg": []}


def test_synthetic_and_pseudo_label_flags_are_preserved(tmp_path):
    document = build_coco_document({"a.jpg": [PIT], "b.jpg": [SCAR]}) | {"info": {"synthetic": True}}
    document["images"][1]["model_made"] = True
    dataset = write_and_read_dataset(tmp_path, {"a.jpg": None, "b.jpg": None, "l.json": document})
    assert dataset.is_synthetic
    assert [sample.is_pseudo_labeled for sample in dataset.samples] == [False, True]


FLAT_IMAGE_FILES = ["a.jpg", "b.jpg", "c.jpg"]


@pytest.mark.parametrize(
    ("image_files", "files"),
    [
        (["Training/a.jpg", "valid/images/b.jpg", "x/test/c.jpg"], {}),
        (
            FLAT_IMAGE_FILES,
            {"ImageSets/Main/train.txt": "a\n", "ImageSets/Main/val.txt": "b\n", "ImageSets/Main/test.txt": "c"},
        ),
        (FLAT_IMAGE_FILES, {"train.txt": "data/obj/a.jpg", "valid.txt": "data\\obj\\b.jpg\r\n", "test.txt": "./c.jpg"}),
        (
            ["p/a.jpg", "q/b.jpg", "r/c.jpg"],
            {"data.yaml": YOLO_CONFIG + "train: [../p]\nval: C:\\set\\q\ntest: /home/r/"},
        ),
        (FLAT_IMAGE_FILES, {"split.csv": "file,split\na.jpg,train\nb.jpg,val\nc.jpg,test\n"}),
        (
            FLAT_IMAGE_FILES,
            {"split.csv": "\ufeffLot 7;;\r\n\r\nSplit ;Note;File\r\nTRAIN;;a.jpg\r\n;;\r\nValid;x;.\\b.jpg\r\ntest;;c"},
        ),
    ],
)
def test_predefined_splits_are_read(tmp_path, image_files, files):
    dataset = write_and_read_dataset(
        tmp_path,
        dict.fromkeys(image_files) | {"l.json": build_coco_document({file: [PIT] for file in image_files})} | files,
    )
    assert {sample.file: sample.split for sample in dataset.samples} == dict(
        zip(image_files, ["train", "val", "test"], strict=True)
    )


def test_directory_listed_as_train_and_val_is_train(tmp_path):
    files = {
        "images/a.jpg": None,
        "labels/a.txt": build_yolo_text(PIT),
        "data.yaml": YOLO_CONFIG + "train: images\nval: images",
    }
    assert write_and_read_dataset(tmp_path, files).samples[0].split == "train"


def test_group_column_pattern_and_duplicates_are_merged(tmp_path):
    names = ["p1_a.png", "p1_b.png", "p2_a.png", "x.png", "y.png", "z.png"]
    files = dict.fromkeys(names) | {"p2_a.png": generate_surface(9), "x.png": generate_surface(9)[::-1]}
    files |= {
        "l.json": build_coco_document({name: [PIT] for name in names}),
        "split.csv": "file,group\nx.png,lot\ny.png,lot\nz.png,",
    }
    groups = write_and_audit_dataset(tmp_path, files, group_pattern=r"(p\d+)_").groups
    assert [groups[name] for name in names] == ["p1", "p1", "lot", "lot", "lot", "z.png"]
