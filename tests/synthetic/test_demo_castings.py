import json

import numpy as np
import pytest
from pycocotools.coco import COCO

from castscan.dataset.loading.reader import read_dataset
from castscan.params import Params
from castscan.params.data import DataParams
from castscan.synthetic import generate_casting, write_demo_dataset
from stages import demo_data

CLASSES = {"source": ("blow", "hole", "inclusion", "binder"), "target": ("cold_lap", "shrinkage")}


@pytest.fixture(scope="module", params=CLASSES)
def demo_dataset(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    write_demo_dataset(directory, request.param, 24, seed=3)
    return request.param, directory


def test_demo_dataset_is_synthetic_with_all_classes_and_normal_parts(demo_dataset):
    dataset_name, directory = demo_dataset
    dataset = read_dataset(directory, DataParams())
    assert dataset.is_synthetic
    assert dataset.classes == CLASSES[dataset_name]
    assert sum(not sample.is_defective for sample in dataset.samples) == 6
    assert {label for sample in dataset.samples for label in sample.defects.labels} == set(range(len(dataset.classes)))


def test_boxes_areas_and_radii_match_masks(demo_dataset):
    coco = COCO(demo_dataset[1] / "annotations.json")
    for annotation in coco.anns.values():
        rows, columns = np.nonzero(coco.annToMask(annotation))
        assert annotation["bbox"] == [columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]
        assert annotation["area"] == len(rows)
        assert ("radius" in annotation) == (coco.cats[annotation["category_id"]]["name"] in ("hole", "binder"))
        if "radius" in annotation:
            assert np.sqrt(len(rows) / np.pi) == pytest.approx(annotation["radius"], rel=0.04)


def test_holes_align_with_annotations_and_strengths_vary():
    strengths = []
    for index in range(24):
        pixels, annotations = generate_casting("source", index)
        for annotation in annotations:
            strengths.append(annotation["strength"])
            x, y, width, height = annotation["bbox"]
            if annotation["category_id"] == 2:
                center = pixels[y + height // 2 - 2 : y + height // 2 + 2, x + width // 2 - 2 : x + width // 2 + 2]
                assert center.mean() < 0.9 * pixels[y - 2, x : x + width].mean()
    assert min(strengths) < 0.55 < np.median(strengths)


def test_image_bytes_depend_on_seed_but_not_image_count(tmp_path):
    def generate_image_bytes(name, image_count, seed):
        write_demo_dataset(tmp_path / name, "source", image_count, seed, size=128)
        return [path.read_bytes() for path in sorted((tmp_path / name / "images").iterdir())]

    assert generate_image_bytes("small", 3, 0) == generate_image_bytes("large", 5, 0)[:3]
    assert len({*generate_image_bytes("small", 3, 0), *generate_image_bytes("reseeded", 3, 1)}) == 6


def test_stage_is_skipped_unless_demo_dataset_is_configured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo_data.main(Params.model_validate({"datasets": {"source": "data/custom"}}))
    assert [path.name for path in (tmp_path / "data/demo").iterdir()] == ["skipped.json"]

    datasets = {"source": "data/custom", "target": "./data/demo/target/"}
    demo_data.main(Params.model_validate({"datasets": datasets, "demo": {"source_photos": 12, "target_photos": 13}}))
    assert len(json.loads((tmp_path / "data/demo/target/annotations.json").read_text())["images"]) == 13
