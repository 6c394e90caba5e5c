import json
import os
import subprocess
import sys
from typing import get_args, get_type_hints

import cv2
import numpy as np
import pytest
from PIL import Image as PilImage
from pycocotools.coco import COCO
from support.datasets import (
    HEIGHT,
    PIT,
    WIDTH,
    build_coco_document,
    build_mask,
    build_voc_xml,
    encode_image,
    generate_surface,
    get_boxes_by_file,
    write_files,
)

from castscan.cli.data import run_convert
from castscan.dataset.conversion.converter import convert_dataset
from castscan.dataset.conversion.writer import LabelFormat
from castscan.dataset.loading.reader import read_dataset
from castscan.errors import CastscanError
from castscan.params import Params
from castscan.params.data import DataParams
from castscan.params.denoise import FilterName
from castscan.structures.masks import decode_mask, encode_mask

LABEL_FORMATS = ["coco", "voc", "yolo"]
IMAGE_BOUNDS = (0, 0, WIDTH, HEIGHT)


def write_random_dataset(root, seed):
    """Cover boxes, polygons, masks, normal images, image-level labels, unusual names, groups and splits."""
    rng = np.random.default_rng(seed)
    names = ["a/1.jpg", "b/1.jpg", "b/1.png", "=1+1 é.jpg", "ok/5.bmp", "x_mask.png"]
    document = build_coco_document(dict.fromkeys(names, ()), names=("pit", "no", "气 <孔>"))
    for image in document["images"]:
        image |= {"split": ("train", "val", "test")[image["id"] % 3], "group": f"g{image['id'] % 3}"}
        for class_index in range(3 * (image["file_name"] != "ok/5.bmp")):
            x, y = (rng.integers(0, 200, 2) / 4).tolist()
            blob = cv2.circle(build_mask(), (int(x) + 12, int(y) + 12), int(rng.integers(2, 12)), 1, -1) > 0
            geometries = [{"bbox": [x, y, 20.5, 9]}, {"segmentation": [[x, y, x + 30, y + 5, x, y + 21]]}]
            geometries.append({"segmentation": encode_mask(blob)})
            document["annotations"].append(
                {"image_id": image["id"], "category_id": 5 + class_index} | geometries[class_index]
            )
    return write_files(root, dict.fromkeys([*names, "NG/7.jpg"]) | {"labels.json": document})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("label_format", LABEL_FORMATS)
def test_round_trip_is_lossless(tmp_path, label_format, seed):
    original = read_dataset(write_random_dataset(tmp_path / "in", seed), DataParams())
    convert_dataset(original.root, tmp_path / "out", label_format, Params())
    converted = read_dataset(tmp_path / "out", DataParams())
    assert sorted(converted.classes) == sorted(original.classes)
    converted_by_digest = {sample.digest: sample for sample in converted.samples}
    assert len(converted_by_digest) == len(converted.samples) == len(original.samples)
    for sample in original.samples:
        converted_sample = converted_by_digest[sample.digest]
        assert get_boxes_by_file(converted)[converted_sample.file] == get_boxes_by_file(original)[sample.file]
        assert converted_sample.has_image_level_label == sample.has_image_level_label
        assert sample.has_image_level_label or (converted_sample.split, converted_sample.group) == (
            sample.split,
            sample.group,
        )
        for original_mask, converted_mask in zip(sample.defects.masks, converted_sample.defects.masks, strict=True):
            assert original_mask is converted_mask is None or np.array_equal(
                decode_mask(original_mask, IMAGE_BOUNDS), decode_mask(converted_mask, IMAGE_BOUNDS)
            )


def test_pycocotools_loads_output_without_image_level_samples(tmp_path):
    convert_dataset(write_random_dataset(tmp_path / "in", 0), tmp_path / "out", "coco", Params())
    coco_api = COCO(tmp_path / "out/annotations.json")
    assert len(coco_api.imgs) == 6
    assert all((tmp_path / "out" / image["file_name"]).is_file() for image in coco_api.imgs.values())
    mask_annotations = [annotation for annotation in coco_api.anns.values() if "segmentation" in annotation]
    assert [coco_api.annToMask(annotation).sum() for annotation in mask_annotations] == pytest.approx(
        [annotation["area"] for annotation in mask_annotations], rel=0.05
    )


LOADER_SCRIPTS = {
    "ultralytics": """
from ultralytics.data import YOLODataset
from ultralytics.data.utils import check_det_dataset
data = check_det_dataset("yolo/data.yaml")
(label,) = YOLODataset(data["train"], data=data, augment=False).labels
x, y, w, h = label["bboxes"][0] * (120, 80, 120, 80)
boxes = [[data["names"][int(label["cls"][0, 0])], *map(float, (x - w / 2, y - h / 2, x + w / 2, y + h / 2))]]
""",
    "detectron2": """
from castscan.models.frcnn.compatibility import allow_detectron2_import
with allow_detectron2_import():
    from detectron2.data.datasets import load_coco_json
(record,) = load_coco_json("coco/annotations.json", "coco", "set")
open(record["file_name"]).close()
x, y, w, h = record["annotations"][0]["bbox"]
boxes = [["pit", x, y, x + w, y + h]]
""",
}


@pytest.mark.parametrize("library", LOADER_SCRIPTS)
def test_third_party_loaders_read_output(tmp_path, library):
    write_files(tmp_path / "in", {"train/a.jpg": None, "train/a.xml": build_voc_xml(PIT)})
    for label_format in LABEL_FORMATS:
        convert_dataset(tmp_path / "in", tmp_path / label_format, label_format, Params())
    (tmp_path / "Ultralytics").mkdir()
    (tmp_path / "Ultralytics/Arial.ttf").touch()  # prevents a font download
    offline_environment = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}
    script = LOADER_SCRIPTS[library] + "import json; json.dump(boxes, open('boxes.json', 'w'))"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | offline_environment, check=True)
    for box in json.loads((tmp_path / "boxes.json").read_text()):
        assert box == pytest.approx(list(PIT), abs=0.01)


@pytest.mark.parametrize(
    "content",
    [
        encode_image(np.rot90(generate_surface(defects=[PIT])), "JPEG", 6),
        encode_image(generate_surface(defects=[PIT]).astype(np.uint16) * 16, "TIFF"),
    ],
    ids=["rotation tag", "12 bits"],
)
def test_non_portable_images_are_reencoded(tmp_path, content):
    converted = convert_dataset(
        write_files(tmp_path / "in", {"a.jpg": content, "a.xml": build_voc_xml(PIT)}), tmp_path / "out", "voc", Params()
    )
    pixels = np.asarray(PilImage.open(converted.get_path(converted.samples[0])).convert("L"))
    assert np.abs(pixels - generate_surface(defects=[PIT]).astype(float)).mean() < 3


def test_filter_is_applied_and_only_train_is_augmented(tmp_path):
    files = {f"{index}.png": generate_surface(index, defects=[PIT]) for index in range(5)}
    write_files(tmp_path / "in", files | {f"{index}.xml": build_voc_xml(PIT) for index in range(5)})
    convert_dataset(tmp_path / "in", tmp_path / "out", "yolo", Params(), "median", 4)
    converted = read_dataset(tmp_path / "out", DataParams())
    assert [len(converted.select_split(split).samples) for split in ("train", "val", "test")] == [15, 1, 1]
    assert len({sample.group for sample in converted.samples}) == 5
    for sample in converted.samples:
        pixels = np.asarray(PilImage.open(converted.get_path(sample)))
        x1, y1, x2, y2 = sample.defects.boxes[0].round().astype(int)
        assert pixels[y1:y2, x1:x2].mean() < 0.6 * np.median(pixels)
    (test_sample,) = converted.select_split("test").samples
    assert np.array_equal(
        PilImage.open(converted.get_path(test_sample)), cv2.medianBlur(files[test_sample.file.split("/")[-1]], 7)
    )


@pytest.mark.parametrize("output_name", ["in", "in/out", "full", "."])
def test_convert_never_overwrites_files(tmp_path, output_name):
    write_files(tmp_path, {"in/a.jpg": None, "in/a.xml": build_voc_xml(PIT), "full/notes.txt": "mine"})
    paths_before = sorted(tmp_path.rglob("*"))
    with pytest.raises(CastscanError):
        convert_dataset(tmp_path / "in", tmp_path / output_name, "coco", Params())
    assert sorted(tmp_path.rglob("*")) == paths_before


def test_split_table_escapes_formulas_and_reads_back(tmp_path):
    splits = {"=a.png": "train", "＋b.png": "val", "@c.png": "test"}
    files = {
        **dict.fromkeys(splits),
        "labels.json": build_coco_document({file: [PIT] for file in splits}),
        "split.csv": "file,group,split\n" + "".join(f"{file},-{split},{split}\n" for file, split in splits.items()),
    }
    convert_dataset(write_files(tmp_path / "input", files), tmp_path / "output", "coco", Params(), "none", 0)
    rows = (tmp_path / "output/split.csv").read_text(encoding="utf-8").splitlines()[1:]
    assert sorted(rows) == sorted(f"./{file},'-{split},{split}" for file, split in splits.items())
    assert {sample.file: sample.split for sample in read_dataset(tmp_path / "output", DataParams()).samples} == splits


def test_command_line_choices_match_parameters():
    options = get_type_hints(run_convert)
    assert options["filter_name"] == FilterName
    assert options["label_format"] == LabelFormat.__value__
    assert get_args(options["unlabeled_policy"])[0] == DataParams.model_fields["unlabeled_policy"].annotation
