import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.spot_model import PLAN, detect_blobs, draw_part

from castscan.errors import CastscanError
from castscan.inference.detection.components import find_components
from castscan.inference.detection.tiling import TiledInference


def detect_boxes(pixels, network=detect_blobs, **options):
    detections = TiledInference(network, pixels[..., None], PLAN, **options).get_detections(0.1)
    return sorted(map(tuple, detections.boxes.round().astype(int).tolist()))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_defect_of_any_size_and_position_yields_one_exact_box(data):
    width, height = data.draw(st.integers(1, 900)), data.draw(st.integers(1, 900))
    x1, x2 = sorted(data.draw(st.lists(st.integers(0, width), min_size=2, max_size=2, unique=True)))
    y1, y2 = sorted(data.draw(st.lists(st.integers(0, height), min_size=2, max_size=2, unique=True)))
    assert detect_boxes(draw_part((x1, y1, x2, y2), size=(width, height)), max_tile_size=384) == [(x1, y1, x2, y2)]


def test_adjacent_defects_are_not_merged_across_seams():
    pores = [(x, y, x + 9, y + 9) for x in range(3, 600, 23) for y in range(5, 400, 31)]
    assert detect_boxes(draw_part(*pores, size=(620, 420)), max_tile_size=384) == sorted(pores)


@pytest.mark.parametrize("bias", [-3, 3])
def test_center_jitter_between_tiles_yields_one_detection(bias):
    for left in range(260, 292):
        offsets = iter([bias, -bias])

        def detect_with_jitter(pixels, offsets=offsets):
            boxes, scores = detect_blobs(pixels)
            return boxes + np.float32([next(offsets), 0] * 2), scores

        pixels = draw_part((left, 10, left + 24, 30), size=(576, 64))
        assert len(detect_boxes(pixels, detect_with_jitter, max_tile_size=384)) == 1


def test_tiles_have_one_bounded_shape_and_small_overlap():
    shapes = []
    detect_boxes(
        draw_part(size=(5184, 3456)), lambda pixels: shapes.append(pixels.shape) or detect_blobs(pixels[:, :32, :32])
    )
    [(_, height, width, _)] = set(shapes)
    assert max(height, width) <= 1440 and height % 32 == width % 32 == 0
    assert len(shapes) * height * width < 1.25 * 5184 * 3456


def test_nan_scores_raise():
    with pytest.raises(CastscanError, match="NaN or infinity"):
        detect_boxes(draw_part(), lambda _: (np.zeros((1, 2, 4), np.float32), np.float32([[[0], [np.nan]]])))


def test_ring_and_enclosed_region_are_separate_components():
    class_maps = np.zeros((1, 16, 16), np.float32)
    class_maps[0, 2:13, 2:13], class_maps[0, 4:11, 4:11], class_maps[0, 6:9, 6:9] = 0.9, 0, 0.9
    assert sorted(find_components(class_maps, 8).boxes.tolist()) == [[16, 16, 104, 104], [48, 48, 72, 72]]
