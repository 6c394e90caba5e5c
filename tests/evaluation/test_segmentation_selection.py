from dataclasses import replace

import numpy as np
import pytest
from PIL import Image as PilImage
from pycocotools import mask as coco_masks

from castscan.dataset.loading.reader import read_dataset
from castscan.dataset.manifest import Dataset, Sample
from castscan.errors import CastscanError
from castscan.evaluation.segmentation import fit_segmentation, measure_ground_truth, score_segmentation
from castscan.images import convert_array_to_image, read_image
from castscan.inference.segmentation import measure_defects
from castscan.model_card.segmentation import SegmentationCard
from castscan.params.data import DataParams
from castscan.params.measure import MeasureParams
from castscan.structures.defects import Defects
from castscan.structures.masks import encode_mask
from castscan.synthetic import generate_casting, write_demo_dataset


@pytest.fixture(scope="module")
def demo_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    write_demo_dataset(directory, "source", 60, seed=1)
    dataset = read_dataset(directory, DataParams())
    splits = ["train"] * 30 + ["val"] * 14 + ["test"] * 16
    return replace(
        dataset,
        samples=tuple(replace(sample, split=split) for sample, split in zip(dataset.samples, splits, strict=True)),
    )


@pytest.fixture(scope="module")
def card(demo_dataset):
    return fit_segmentation(demo_dataset.select_split("val"), MeasureParams(), train=demo_dataset.select_split("train"))


def map_samples(dataset, transform):
    return replace(dataset, samples=tuple(map(transform, dataset.samples)))


def remove_masks(sample):
    return replace(sample, defects=Defects.from_arrays(sample.defects.boxes, sample.defects.labels))


def test_dice_matches_record_polygons_and_exceeds_box_dice(demo_dataset, card):
    test, dice_scores = demo_dataset.select_split("test"), []
    for sample in test.samples:
        records = measure_defects(read_image(test.get_path(sample)), sample.defects, test.classes, card)
        for record, true_mask in zip(records, sample.defects.masks, strict=True):
            rles = coco_masks.frPyObjects([np.ravel(record["outline"]).tolist()], sample.height, sample.width)
            iou = coco_masks.iou(rles, [true_mask], [0]).item()
            dice_scores.append(2 * iou / (1 + iou))
    score = score_segmentation(test, card)
    assert score["defects"] == len(dice_scores)
    assert score["dice"] == pytest.approx(np.mean(dice_scores), abs=0.005)
    assert score["dice"] > max(0.93, score["box_dice"] + 0.08)
    assert score["classes"]["hole"]["box_dice"] == pytest.approx(2 / (1 + 4 / np.pi), abs=0.02)


@pytest.mark.parametrize("is_inverted", [False, True], ids=["dark", "bright"])
def test_radius_error_is_below_5_percent_with_jittered_boxes(demo_dataset, card, is_inverted):
    rng, errors = np.random.default_rng(0), {2: [], 4: []}
    for index in range(30):
        pixels, annotations = generate_casting("source", index, seed=2)
        for annotation in annotations:
            if "radius" in annotation:
                x, y, width, height = annotation["bbox"]
                box = rng.normal((x, y, x + width, y + height), 0.04 * width)
                detections = Defects.from_arrays([box], [annotation["category_id"] - 1])
                image = convert_array_to_image(255 - pixels if is_inverted else pixels)
                (record,) = measure_defects(image, detections, demo_dataset.classes, card)
                errors[annotation["category_id"]].append(abs(record["diameter"] / (2 * annotation["radius"]) - 1))
    assert max(np.median(errors[2]), np.median(errors[4])) < 0.05


def test_selected_method_has_highest_val_dice(demo_dataset, card):
    for class_name, score in score_segmentation(demo_dataset.select_split("val"), card)["classes"].items():
        assert score["dice_by_routine"][card.methods[class_name]] == max(score["dice_by_routine"].values())


def test_published_method_is_selected_when_train_masks_differ_from_val(tmp_path):
    def write_split(name, make_mask):
        samples = []
        for index in range(3):
            pixels = np.random.default_rng(index).integers(150, 160, (80, 80), dtype=np.uint8)
            pixels[20:60, 20:32] = pixels[48:60, 20:60] = 40
            PilImage.fromarray(pixels).save(tmp_path / f"{name}{index}.png")
            defects = Defects.from_arrays([(20, 20, 60, 60)], [0], masks=[encode_mask(make_mask(pixels))])
            samples.append(Sample(f"{name}{index}.png", 80, 80, defects))
        return Dataset(tmp_path, ("crack",), tuple(samples))

    square_mask = np.pad(np.ones((40, 40), bool), 20)
    train, val = write_split("train", lambda _: square_mask), write_split("val", lambda pixels: pixels < 100)
    assert fit_segmentation(val, MeasureParams(), train).methods == {"crack": "contour"}
    assert fit_segmentation(train, MeasureParams(), train).methods == {"crack": "learned"}


@pytest.mark.parametrize("transform", [remove_masks, lambda sample: replace(sample, is_pseudo_labeled=True)])
def test_missing_ground_truth_masks_give_default_card_and_no_score(demo_dataset, transform):
    dataset = map_samples(demo_dataset, transform)
    card = fit_segmentation(dataset.select_split("val"), MeasureParams(mm_per_pixel=0.1), dataset.select_split("train"))
    assert card == SegmentationCard(mm_per_pixel=0.1)
    assert score_segmentation(dataset.select_split("test"), card) is None


def test_class_with_masks_only_in_train_uses_learned_method(demo_dataset):
    card = fit_segmentation(
        map_samples(demo_dataset.select_split("val"), remove_masks), MeasureParams(), demo_dataset.select_split("train")
    )
    assert card.methods["inclusion"] == "learned"


def test_configured_method_is_used_and_invalid_method_is_rejected(demo_dataset):
    val = demo_dataset.select_split("val")
    card = fit_segmentation(val, MeasureParams(segmentation_methods={"blow": "hough_circle"}))
    assert card.get_method("blow") == "hough_circle"
    with pytest.raises(CastscanError, match=r"bolw.*blow"):
        fit_segmentation(val, MeasureParams(segmentation_methods={"bolw": "contour"}))
    with pytest.raises(CastscanError, match="no masks"):
        fit_segmentation(map_samples(val, remove_masks), MeasureParams(segmentation_methods={"blow": "learned"}))


def test_ground_truth_sizes_use_mask_with_box_fallback():
    disjoint_mask = np.zeros((40, 60), bool)
    disjoint_mask[10:12, 5:15] = disjoint_mask[10:12, 35:45] = True
    masks = [encode_mask(disjoint_mask), [[10, 20, 40, 20, 40, 24, 10, 24]], None]
    defects = Defects.from_arrays([(5, 10, 45, 12), (10, 20, 40, 24), (0, 0, 8, 6)], [0, 0, 0], masks=masks)
    actual = [
        (size["area"], size["length"], size["width"], size["box_stands_in"])
        for size in measure_ground_truth(Sample("", 60, 40, defects))
    ]
    assert np.array(actual) == pytest.approx(np.array([(40, 40, 2, 0), (120, 30, 4, 0), (48, 8, 6, 1)]), abs=0.2)
