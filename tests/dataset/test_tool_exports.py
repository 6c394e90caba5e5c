"""Labeling tools' exports other than plain boxes: each case yields its boxes, or an error that names the file."""

import base64
import io
import zlib

import numpy as np
import pytest
from PIL import Image
from support.datasets import (
    HEIGHT,
    PIT,
    SCAR,
    WIDTH,
    build_coco_document,
    build_label_studio_box,
    build_labelme_document,
    build_mask,
    build_voc_xml,
    build_yolo_text,
    encode_image,
    get_boxes_by_file,
    write_and_audit_dataset,
    write_and_read_dataset,
)

from castscan.dataset.formats.coco import write_coco

INDEX_MASK = build_mask(PIT, value=1) + build_mask(SCAR, value=2)
IGNORE_BORDER = build_mask(("", 10, 14, 38, 42)) - build_mask(PIT)
BOTH_DEFECTS = [PIT, SCAR]
ROTATED_DEFECTS = [("pit", 50, 10, 70, 70)]
UNROTATED_DEFECT = ("pit", 30, 30, 90, 50)


def build_color_mask(*colors):
    return np.array(colors, np.uint8)[INDEX_MASK]


def encode_palette(indices, palette=(0, 0, 0, 128, 0, 0, 0, 128, 0), **options):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    image.save(buffer := io.BytesIO(), "PNG", **options)
    return buffer.getvalue()


def build_result(value, to_name="image", **fields):
    return {"to_name": to_name, "original_width": WIDTH, "original_height": HEIGHT, "value": value, **fields}


def build_task_files(*results, **data):
    return {"export.json": [{"id": 1, "data": data or {"image": "a.jpg"}, "annotations": [{"result": list(results)}]}]}


def build_supervisely_files(*objects, tags=()):
    return {
        "ann/a.jpg.json": {"size": {"width": WIDTH, "height": HEIGHT}, "tags": list(tags), "objects": list(objects)}
    }


def build_supervisely_object(name, geometry_type, *points):
    return {"classTitle": name, "geometryType": geometry_type, "points": {"exterior": points, "interior": []}}


def build_coco_files(**annotation):
    document = build_coco_document({"a.jpg": [UNROTATED_DEFECT]})
    document["annotations"][0] |= annotation
    return {"labels.json": document}


UNLABELED_BOX = {key: value for key, value in build_label_studio_box(*PIT).items() if key != "rectanglelabels"}
BITMASK = base64.b64encode(
    encode_image(np.dstack([build_mask(), build_mask(), build_mask(), build_mask(PIT)]))
).decode()
BITMAP = base64.b64encode(zlib.compress(encode_palette(np.ones((24, 24), np.uint8), transparency=0))).decode()
ROTATION_XML = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes></object>"
LABELMAP = "# label:color_rgb:parts:actions\nbackground:120,72,24::\npit:128,0,0::\nscar:0,0,0::\n"
VALID_EXPORTS = {
    "ignore border": ({"masks/a.png": INDEX_MASK + IGNORE_BORDER, "classes.txt": "pit\nscar"}, BOTH_DEFECTS),
    "ignore border of one class": (
        {"masks/a.png": build_mask(PIT, value=1) + IGNORE_BORDER, "classes.txt": "pit"},
        [PIT],
    ),
    "ignore border, no list": ({"masks/a.png": build_mask(PIT, value=1) + IGNORE_BORDER}, [("defect", *PIT[1:])]),
    "background word": ({"masks/a.png": INDEX_MASK, "classes.txt": "unlabeled\npit\nscar"}, BOTH_DEFECTS),
    "class named void": ({"masks/a.png": INDEX_MASK, "classes.txt": "void\nscar"}, [SCAR, ("void", *PIT[1:])]),
    "VOC colors": (
        {"masks/a.png": build_color_mask((0, 0, 0), (128, 0, 0), (0, 128, 0)), "classes.txt": "pit\nscar"},
        BOTH_DEFECTS,
    ),
    "labelmap": (
        {"masks/a.png": build_color_mask((120, 72, 24), (128, 0, 0), (0, 0, 0)), "labelmap.txt": LABELMAP},
        BOTH_DEFECTS,
    ),
    "labelmap and palette": (
        {"masks/a.png": encode_palette(INDEX_MASK, (120, 72, 24, 128, 0, 0, 0, 0, 0)), "labelmap.txt": LABELMAP},
        BOTH_DEFECTS,
    ),
    "palette with red background": (
        {"masks/a.png": encode_palette(INDEX_MASK, (128, 0, 0, 0, 128, 0, 0, 0, 128)), "classes.txt": "pit\nscar"},
        BOTH_DEFECTS,
    ),
    "CamVid": (
        {
            "masks/a.png": build_color_mask((0, 0, 0), (9, 9, 9), (0, 9, 0)),
            "label_colors.txt": "0 0 0 Void\n9 9 9 pit\n0 9 0 scar",
        },
        BOTH_DEFECTS,
    ),
    "Roboflow": (
        {"a_mask.png": INDEX_MASK, "_classes.csv": "Pixel Value, Class\n0, background\n1, pit\n2, scar"},
        BOTH_DEFECTS,
    ),
    "gray map": (
        {"masks/a.png": INDEX_MASK * 85, "map.json": {"type": "grayscale", "colors": {"scar": 170, "pit": 85}}},
        BOTH_DEFECTS,
    ),
    "Supervisely masks": (
        {
            "masks_machine/a.png": np.dstack([INDEX_MASK] * 3),
            "masks_human/a.png": None,
            "obj_class_to_machine_color.json": {"pit": [1, 1, 1], "scar": [2, 2, 2]},
        },
        BOTH_DEFECTS,
    ),
    "dark JPEG": (
        {"masks/pit/a.jpg": encode_image(np.dstack([build_mask(PIT, value=128), build_mask(), build_mask()]), "JPEG")},
        [PIT],
    ),
    "touching instances": (
        {
            "SegmentationClass/a.png": encode_palette(build_mask(PIT, value=1)),
            "SegmentationObject/a.png": encode_palette(
                build_mask(PIT, value=1) + build_mask(("", 24, 16, 36, 40), value=1)
            ),
            "SegmentationClassVisualization/a.jpg": None,
            "class_names.txt": "_background_\npit\nscar",
        },
        [("pit", 12, 16, 24, 40), ("pit", 24, 16, 36, 40)],
    ),
    "directory suffix": ({"ground_truth/pit_mask/a.png": build_mask(PIT)}, [PIT]),
    "COCO rotation": (build_coco_files(attributes={"rotation": 90.0}), ROTATED_DEFECTS),
    "VOC rotation": ({"a.xml": build_voc_xml(UNROTATED_DEFECT).replace("</object>", ROTATION_XML)}, ROTATED_DEFECTS),
    "deleted object": (
        {"a.xml": build_voc_xml(SCAR, PIT).replace("</object>", "<deleted>1</deleted></object>", 1)},
        [PIT],
    ),
    "GBK": (
        {"a.xml": f'<?xml version="1.0" encoding="GBK"?>{build_voc_xml(("气孔", *PIT[1:]))}'.encode("gbk")},
        [("气孔", *PIT[1:])],
    ),
    "UTF-16": ({"a.txt": build_yolo_text(PIT).encode("utf-16"), "classes.txt": "pit\r\n".encode("utf-16")}, [PIT]),
    "polygon and confidence": ({"a.txt": "0 0.1 0.2 0.3 0.2 0.3 0.5 0.1 0.5 0.87", "classes.txt": "pit"}, [PIT]),
    "bitmask": (
        build_task_files(build_result({"imageDataURL": f"data:image/png;base64,{BITMASK}", "bitmasklabels": ["pit"]})),
        [PIT],
    ),
    "choice per region": (
        build_task_files(
            build_result(UNLABELED_BOX, id="r"), build_result(UNLABELED_BOX | {"choices": ["pit"]}, id="r")
        ),
        [PIT],
    ),
    "taxonomy per region": (build_task_files(build_result(UNLABELED_BOX | {"taxonomy": [["porosity", "pit"]]})), [PIT]),
    "reference image": (
        build_task_files(build_result(build_label_studio_box(*PIT)), image="a.jpg", reference="golden.jpg"),
        [PIT],
    ),
    "Supervisely shapes": (
        build_supervisely_files(
            build_supervisely_object("pit", "rectangle", [12, 16], [35, 39]),
            build_supervisely_object("scar", "polygon", [60, 20], [107, 20], [60, 59]),
        ),
        BOTH_DEFECTS,
    ),
    "Supervisely bitmap": (
        build_supervisely_files(
            {"classTitle": "pit", "geometryType": "bitmap", "bitmap": {"origin": [12, 16], "data": BITMAP}}
        ),
        [PIT],
    ),
}
YOLO_FILES = {"images/train/b.jpg": None, "labels/train/b.txt": build_yolo_text(PIT)}
YOLO_CONFIG = "train: images/train\nnames: [pit, scar]\n"
AMBIGUOUS_EXPORTS = {
    "unnamed background color": (
        {"a.jpg": None, "masks/a.png": build_color_mask((9, 0, 0), (0, 9, 0), (0, 0, 9))},
        "masks/a.png",
    ),
    "unlisted value": ({"a.jpg": None, "masks/a.png": INDEX_MASK * 2, "classes.txt": "pit\nscar"}, "masks/a.png"),
    "JPEG of ones": ({"a.jpg": None, "masks/a.jpg": build_mask(PIT, value=1)}, "masks/a.jpg"),
    "void as background": ({"a.jpg": None, "masks/a.png": INDEX_MASK, "classes.txt": "void\npit\nscar"}, "classes.txt"),
    "missing val": (YOLO_FILES | {"data.yaml": YOLO_CONFIG + "val: images/val"}, "data.yaml"),
    "unlabeled val": (
        YOLO_FILES | {"images/val/c.jpg": None, "data.yaml": YOLO_CONFIG + "val: images/val"},
        "images/val/c.jpg",
    ),
    "class count": (YOLO_FILES | {"data.yaml": YOLO_CONFIG + "nc: 3"}, "data.yaml"),
    "header": (YOLO_FILES | {"classes.txt": "# classes\npit\nscar"}, "classes.txt"),
    "angle": ({"a.jpg": None, "a.txt": "0 0.2 0.35 0.2 0.3 45", "classes.txt": "pit"}, "a.txt"),
    "track id": ({"a.jpg": None, "a.txt": "0 0.2 0.35 0.2 0.3 0.9 1", "classes.txt": "pit"}, "a.txt"),
    "unknown view": (
        {"a.jpg": None, "b.jpg": None}
        | build_task_files(build_result(build_label_studio_box(*PIT), "top"), one="a.jpg", two="b.jpg"),
        "export.json",
    ),
    "comment only": ({"a.jpg": None} | build_task_files(build_result({"text": ["crack at the rim"]})), "a.jpg"),
    "cuboid": (
        {"a.jpg": None} | build_supervisely_files(build_supervisely_object("pit", "cuboid", [1, 1])),
        "ann/a.jpg.json",
    ),
}


@pytest.mark.parametrize("case", VALID_EXPORTS)
def test_export_yields_expected_boxes(tmp_path, case):
    files, expected = VALID_EXPORTS[case]
    assert get_boxes_by_file(write_and_read_dataset(tmp_path, {"a.jpg": None} | files)) == {"a.jpg": expected}


@pytest.mark.parametrize("case", AMBIGUOUS_EXPORTS)
def test_ambiguous_export_is_rejected(tmp_path, case):
    files, expected_file = AMBIGUOUS_EXPORTS[case]
    assert expected_file in {error.file for error in write_and_audit_dataset(tmp_path, files).diagnostics.errors}


def test_missing_roboflow_test_directory_is_accepted(tmp_path):
    assert (
        len(write_and_read_dataset(tmp_path, YOLO_FILES | {"data.yaml": YOLO_CONFIG + "test: ../test/images"}).samples)
        == 1
    )


def test_labelme_dataset_directory_has_one_image(tmp_path):
    files = {"img.png": None, "label.png": encode_palette(INDEX_MASK), "label_viz.png": None}
    files["label_names.txt"] = "_background_\npit\nscar"
    assert get_boxes_by_file(
        write_and_read_dataset(tmp_path, {f"a_json/{name}": content for name, content in files.items()})
    ) == {"a_json/img.png": BOTH_DEFECTS}


@pytest.mark.parametrize(
    ("result_fields", "data"),
    [({"to_name": "back"}, {"front": "a.jpg", "back": "b.jpg"}), ({"item_index": 1}, {"pages": ["a.jpg", "b.jpg"]})],
)
def test_two_view_task_labels_and_groups_both_images(tmp_path, result_fields, data):
    dataset = write_and_read_dataset(
        tmp_path,
        {"a.jpg": None, "b.jpg": None}
        | build_task_files(build_result(build_label_studio_box(*PIT), **result_fields), **data),
    )
    assert get_boxes_by_file(dataset) == {"a.jpg": [], "b.jpg": [PIT]}
    assert dataset.samples[0].group == dataset.samples[1].group != ""


@pytest.mark.parametrize(
    ("files", "is_defective"),
    [
        (build_task_files(build_result({"taxonomy": [["porosity", "pit"]]})), True),
        ({"export.json": [{"id": 1, "image": "a.jpg", "choice": "Defective"}]}, True),
        ({"export.json": [{"id": 1, "image": "a.jpg", "choice": "crack"}]}, True),
        ({"export.json": [{"id": 1, "image": "a.jpg", "lot": "A7", "quality": "OK"}]}, False),
        (build_supervisely_files(tags=[{"name": "quality", "value": "scrap"}]), True),
        (build_supervisely_files(tags=[{"name": "train"}]), False),
    ],
)
def test_tag_without_box_sets_image_level_label(tmp_path, files, is_defective):
    dataset = write_and_read_dataset(tmp_path, {"a.jpg": None, "b.jpg": None, "b.xml": build_voc_xml(PIT)} | files)
    assert dataset.samples[0].has_image_level_label == is_defective


def test_anomalib_directories_are_not_classes(tmp_path):
    files = {
        "abnormal_dir/a.png": None,
        "mask_dir/a.png": build_mask(PIT),
        "abnormal_dir/b.png": None,
        "normal_dir/c.png": None,
    }
    dataset = write_and_read_dataset(tmp_path, files)
    assert dataset.classes == ("defect",)
    assert [(sample.is_defective, sample.has_image_level_label) for sample in dataset.samples] == [
        (True, False),
        (True, True),
        (False, False),
    ]


@pytest.mark.parametrize(("directories", "view_count"), [(["item01", "item02"], 1), (["left", "right"], 4)])
def test_part_directories_are_not_classes(tmp_path, directories, view_count):
    files = {}
    for directory in directories:
        for view in range(view_count):
            files |= {
                f"{directory}/v{view}.jpg": None,
                f"{directory}/v{view}_label.png": build_mask() if view else build_mask(PIT),
            }
    assert write_and_read_dataset(tmp_path, files).classes == ("defect",)


def test_part_column_groups_images_case_insensitively(tmp_path):
    files = {f"{name}.jpg": None for name in "abcd"} | {f"{name}.xml": build_voc_xml(PIT) for name in "abcd"}
    groups = write_and_audit_dataset(
        tmp_path, files | {"split.csv": "file,part,group\na.jpg,Part1,\nb.jpg,part1,x\nc.jpg,Part2,X\nd.jpg,Part3,"}
    ).groups
    assert groups["a.jpg"] == groups["b.jpg"] == groups["c.jpg"] != groups["d.jpg"]


def test_scores_imply_pseudo_labels_except_in_reviewed_castscan_export(tmp_path):
    predictions = build_labelme_document(("pit", "rectangle", [[12, 16], [36, 40]]))
    predictions["shapes"][0]["score"] = 0.8
    assert (
        write_and_read_dataset(tmp_path / "labelme", {"a.jpg": None, "a.json": predictions})
        .samples[0]
        .is_pseudo_labeled
    )
    assert (
        not write_and_read_dataset(tmp_path / "certain", {"a.jpg": None} | build_coco_files(score=1.0))
        .samples[0]
        .is_pseudo_labeled
    )
    dataset = write_and_read_dataset(tmp_path / "coco", {"a.jpg": None} | build_coco_files(score=0.8))
    assert dataset.samples[0].is_pseudo_labeled
    dataset.samples[0].defects.scores[:] = 0.8
    write_coco(dataset, path := tmp_path / "coco/labels.json")
    path.write_text(path.read_text().replace(',"model_made":true', ""))
    assert not write_and_read_dataset(tmp_path / "coco", {}).samples[0].is_pseudo_labeled


def test_class_uses_most_frequent_spelling(tmp_path):
    names = ["Cold Shut", "cold shut", "Cold  Shut"]
    files = {f"{index}.jpg": None for index in range(3)}
    files |= {f"{index}.xml": build_voc_xml((name, *PIT[1:])) for index, name in enumerate(names)}
    assert write_and_read_dataset(tmp_path, files).classes == ("Cold Shut",)
