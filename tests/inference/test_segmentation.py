import math

import cv2
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import pdist

from castscan.errors import CastscanError
from castscan.images import Image, convert_array_to_image
from castscan.inference.segmentation import PUBLISHED_METHODS, measure_defects
from castscan.inference.segmentation.features import GRID_SIZE, compute_features
from castscan.inference.segmentation.learned import WEIGHT_COUNT, extract_grid_crop
from castscan.inference.segmentation.polygons import find_contours, measure_polygon
from castscan.model_card.segmentation import SegmentationCard
from castscan.structures.defects import Defects


def draw_ellipse(x, y, radius_x, radius_y, angle=0.0, intensity=50, shape=(200, 240)):
    rows, columns = np.indices(shape) + 0.5
    rotated_x = (columns - x) * math.cos(angle) + (rows - y) * math.sin(angle)
    rotated_y = (rows - y) * math.cos(angle) - (columns - x) * math.sin(angle)
    alpha = np.clip(0.5 - (np.hypot(rotated_x / radius_x, rotated_y / radius_y) - 1) * min(radius_x, radius_y), 0, 1)
    return (140 + (intensity - 140) * alpha + np.random.default_rng(0).normal(0, 3, shape)).astype(np.uint8)


def measure_defect(image, box, method="contour", **card_fields):
    image = image if isinstance(image, Image) else convert_array_to_image(image)
    return measure_defects(
        image, Defects.from_arrays([box], [0]), ["pore"], SegmentationCard(methods={"pore": method}, **card_fields)
    )[0]


@pytest.mark.parametrize("method", PUBLISHED_METHODS)
@pytest.mark.parametrize("intensity", [40, 235], ids=["dark", "bright"])
@pytest.mark.parametrize("radius", [7, 15, 80])
def test_disk_is_measured_from_pixels_not_from_loose_box(method, intensity, radius):
    box = (120 - 1.25 * radius, 100 - 1.1 * radius, 120 + 1.05 * radius, 100 + 1.2 * radius)
    defect = measure_defect(draw_ellipse(120, 100, radius, radius, intensity=intensity), box, method)
    assert (defect["outlined_by"], defect["box_stands_in"]) == (method, False)
    assert defect["diameter"] == pytest.approx(2 * radius, rel=0.05)
    points = np.array(defect["outline"])
    assert (points.min(axis=0) + points.max(axis=0)) / 2 == pytest.approx((120, 100), abs=0.5 + 0.03 * radius)


def test_rotated_defect_has_feret_sizes_in_pixels_and_millimeters():
    defect = measure_defect(draw_ellipse(120, 100, 40, 8, math.pi / 4), (91, 71, 149, 129), mm_per_pixel=0.05)
    assert (defect["length"], defect["width"]) == pytest.approx((80, 16), abs=2)
    assert defect["area"] == pytest.approx(math.pi * 40 * 8, rel=0.03)
    assert defect["area_mm2"] == pytest.approx(defect["area"] * 0.0025, rel=1e-3)
    for key in ("length", "width", "diameter"):
        assert defect[f"{key}_mm"] == pytest.approx(defect[key] * 0.05, rel=1e-3)


def test_millimeter_sizes_are_absent_without_mm_per_pixel():
    assert not [key for key in measure_defect(draw_ellipse(120, 100, 9, 9), (111, 91, 129, 109)) if "mm" in key]


def test_sizes_are_invariant_to_color_and_downscaled_decoding():
    gray, box = draw_ellipse(120, 100, 40, 24), (80, 76, 160, 124)
    expected = measure_defect(gray, box)
    assert measure_defect(np.dstack([gray] * 3), box) == expected
    actual = measure_defect(Image(cv2.resize(gray, (120, 100), interpolation=cv2.INTER_AREA), 240, 200), box)
    assert (actual["area"], actual["length"]) == pytest.approx((expected["area"], expected["length"]), rel=0.02)


@pytest.mark.parametrize("method", [*PUBLISHED_METHODS, "learned"])
def test_uniform_crop_falls_back_to_box(method):
    defect = measure_defect(np.full((50, 50), 90, np.uint8), (10, 20, 30, 25), method)
    assert (defect["outlined_by"], defect["box_stands_in"]) == ("box", True)
    assert defect["outline"] == [[10, 20], [30, 20], [30, 25], [10, 25]]
    assert (defect["area"], defect["length"], defect["width"]) == (100, 20, 5)


def test_small_component_in_large_box_falls_back_to_box():
    assert measure_defect(draw_ellipse(120, 100, 6, 6), (80, 60, 160, 140))["box_stands_in"]


def test_classes_default_to_published_methods():
    card = SegmentationCard(methods={"blow": "learned"})
    methods = [card.get_method(class_name) for class_name in ("binder", "Hole", "inclusion", "anything", "blow")]
    assert methods == ["enclosing_circle", "hough_circle", "contour", "contour", "learned"]


@pytest.mark.parametrize("method", [*PUBLISHED_METHODS, "learned"])
def test_any_box_gives_finite_sizes_and_polygon_within_image(method):
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (90, 400), dtype=np.uint8)
    for _ in range(150):
        x, y = rng.uniform((-20, -20), (410, 100))
        box = (x, y, x + rng.choice([0, 0.4, 1.2, 3, 30, 500]), y + rng.choice([0, 0.4, 1.2, 3, 30, 500]))
        defect = measure_defect(pixels, box, method, weights={"pore": rng.normal(0, 2, WEIGHT_COUNT).tolist()})
        points = np.array(defect["outline"])
        assert len(points) >= 3
        assert 0 <= defect["width"] <= defect["length"] < 800
        assert defect["box_stands_in"] or (defect["area"] > 0 and (points >= 0).all() and (points <= (400, 90)).all())


def test_contour_sizes_match_pixel_count_and_brute_force():
    rng = np.random.default_rng(0)
    for _ in range(30):
        components, _ = ndimage.label(ndimage.gaussian_filter(rng.normal(size=(40, 40)), 3) > 0, np.ones((3, 3)))
        mask = ndimage.binary_fill_holes(components == np.bincount(components.ravel())[1:].argmax() + 1)
        (polygon,) = find_contours(mask)
        angles = np.linspace(0, math.pi, 5000)
        sizes = measure_polygon(polygon)
        assert sizes["area"] == pytest.approx(mask.sum(), abs=0.5)
        assert sizes["length"] == pytest.approx(pdist(polygon).max())
        assert sizes["width"] == pytest.approx(
            np.ptp(polygon @ [np.cos(angles), np.sin(angles)], axis=0).min(), abs=0.02
        )


@pytest.mark.parametrize("transform", [np.fliplr, np.flipud, np.transpose])
def test_learned_features_are_equivariant_to_reflection(transform):
    pixels = draw_ellipse(30, 37, 14, 7, 0.5, shape=(64, 64))
    pixels[20:30, 18:24] //= 2
    box = (32 - GRID_SIZE / 2,) * 2 + (32 + GRID_SIZE / 2,) * 2  # one pixel per cell, so that rounding is identical
    original, actual = compute_features(
        [extract_grid_crop(convert_array_to_image(array.copy()), box) for array in (pixels, transform(pixels))]
    )
    expected = np.array([transform(feature.reshape(GRID_SIZE, GRID_SIZE)).ravel() for feature in original])
    assert np.abs(actual - expected).max() < 1e-3


def test_batched_segmentation_matches_single_defect_segmentation():
    rng = np.random.default_rng(0)
    image, classes = convert_array_to_image(draw_ellipse(120, 100, 60, 40)), ["pore", "dent", "chip"]
    corners = rng.uniform(-10, 200, (40, 2))
    defects = Defects.from_arrays(np.hstack([corners, corners + rng.uniform(0, 60, (40, 2))]), np.arange(40) % 3)
    weights = {class_name: rng.normal(0, 1, WEIGHT_COUNT).tolist() for class_name in classes[:2]}
    card = SegmentationCard(methods=dict.fromkeys(weights, "learned"), weights=weights)
    batched = measure_defects(image, defects, classes, card)
    assert {defect["outlined_by"] for defect in batched} == {"learned", "contour", "box"}
    assert batched == [measure_defects(image, defects[[index]], classes, card)[0] for index in range(40)]


def test_wrong_weight_count_raises():
    with pytest.raises(CastscanError, match="release the model again"):
        measure_defect(draw_ellipse(120, 100, 9, 9), (111, 91, 129, 109), "learned", weights={"pore": [0.5] * 20})
