import cv2
import numpy as np
import pytest
from support.datasets import PIT, build_voc_xml, generate_surface, write_and_audit_dataset, write_and_read_dataset
from support.spot_model import DEFECT_BOX, PLAN, draw_part, encode_image, make_inspector

from castscan.images import ImageError, PixelRange, convert_array_to_image
from castscan.inference.frames import capture_frame
from castscan.inference.input_validation.validator import fit_input_validator
from castscan.params.plan import PlanParams
from castscan.training.plan import derive_plan

GRAY = generate_surface(defects=[PIT])
COLOR = np.dstack([GRAY, GRAY // 2, 255 - GRAY])


def encode_high_bit_depth(samples, suffix=".png"):
    return cv2.imencode(suffix, samples[..., ::-1] if samples.ndim == 3 else samples)[1].tobytes()


def convert_to_mono12(pixels, shift=0):
    return (pixels * (4095 / 255)).round().astype(np.uint16) << shift


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("pixels", [GRAY, COLOR], ids=["gray", "color"])
def test_dataset_range_restores_gray_levels_despite_hot_pixel(tmp_path, pixels, suffix, bit_depth):
    samples = (pixels * ((2**bit_depth - 1) / 255)).round().astype(np.uint16)
    samples[0, 0] = 65535
    dataset = write_and_read_dataset(
        tmp_path, {f"a{suffix}": encode_high_bit_depth(samples, suffix), "a.xml": build_voc_xml(PIT)}
    )
    assert dataset.pixel_range == derive_plan(dataset, PlanParams()).pixel_range == (0, 2**bit_depth - 1)
    assert np.array_equal(dataset.read_image(dataset.samples[0]).pixels[1:], pixels[1:])


def test_shared_range_preserves_relative_brightness(tmp_path):
    images = {"a.png": convert_to_mono12(GRAY), "good/b.png": convert_to_mono12(GRAY) // 5}
    dataset = write_and_read_dataset(
        tmp_path,
        {name: encode_high_bit_depth(samples) for name, samples in images.items()} | {"a.xml": build_voc_xml(PIT)},
    )
    bright_mean, dim_mean = (dataset.read_image(sample).pixels.mean() for sample in dataset.samples)
    assert dim_mean == pytest.approx(bright_mean / 5, abs=1)


def test_narrow_16_bit_range_keeps_contrast(tmp_path):
    dataset = write_and_read_dataset(
        tmp_path, {"a.png": encode_high_bit_depth(GRAY.astype(np.uint16) + 40_000), "a.xml": build_voc_xml(PIT)}
    )
    pixels = dataset.read_image(dataset.samples[0]).pixels
    assert np.ptp(pixels) >= 31
    assert np.corrcoef(pixels.ravel(), GRAY.ravel())[0, 1] > 0.99


def test_mixed_bit_alignment_requires_bit_depth(tmp_path):
    files = {
        "a.png": encode_high_bit_depth(convert_to_mono12(GRAY, 4)),
        "good/b.png": encode_high_bit_depth(convert_to_mono12(GRAY)),
    }
    [error] = write_and_audit_dataset(tmp_path, files | {"a.xml": build_voc_xml(PIT)}).diagnostics.errors
    assert (error.file, "data.bit_depth" in error.hint) == ("good/b.png", True)
    assert write_and_read_dataset(tmp_path, {}, bit_depth=16).pixel_range == (0, 65535)


@pytest.mark.parametrize("shift", [0, 4], ids=["low bits", "high bits"])
@pytest.mark.parametrize(
    "encode_source", [encode_high_bit_depth, np.asarray, np.float32], ids=["file", "array", "float array"]
)
def test_lamp_failure_is_rejected_and_hot_pixel_is_ignored(shift, encode_source):
    plan = PLAN.model_copy(update={"pixel_range": PixelRange(0, 65535 if shift else 4095)})
    inspector = make_inspector(
        plan=plan,
        input_validator=fit_input_validator([convert_array_to_image(draw_part(seed=seed)) for seed in range(30)], plan),
    )
    normal, defective = convert_to_mono12(draw_part(), shift), convert_to_mono12(draw_part(DEFECT_BOX), shift)
    hot_pixel_samples = normal.copy()
    hot_pixel_samples[40, 0] = 65535
    assert [inspector.inspect(encode_source(samples))["verdict"] for samples in (normal, defective)] == [
        "pass",
        "reject",
    ]
    assert inspector.inspect(encode_source(normal // 16))["reason"] == "too dark"
    assert np.median(inspector.decode_image(capture_frame(encode_source(hot_pixel_samples))).pixels) == np.median(
        draw_part()
    )


def test_model_without_pixel_range_rejects_high_bit_depth():
    for source in (
        encode_image(convert_to_mono12(draw_part()) // 16),
        convert_to_mono12(draw_part()),
        np.float32(convert_to_mono12(draw_part())),
    ):
        assert "--bit-depth" in make_inspector().inspect(source)["error"]


@pytest.mark.parametrize("row_count", [1, 10])
def test_float_rows_above_one_are_clipped(row_count):
    samples = GRAY / 255
    samples[:row_count] = 1.01
    assert np.array_equal(convert_array_to_image(samples).pixels[row_count:], GRAY[row_count:])


def test_non_finite_sample_is_rejected():
    with pytest.raises(ImageError, match="finite"):
        convert_array_to_image(np.where(GRAY > 150, np.inf, GRAY), PixelRange(0, 4095))
