import cv2
import numpy as np
import pytest
from support.datasets import PIT, build_coco_document, build_voc_xml, generate_surface, write_and_audit_dataset

from castscan.dataset.duplicates.grouping import find_duplicates
from castscan.dataset.loading.image_scan import ImageMetadata, ImageScan, make_thumbnail

IMAGE_SIZE = 256


def render_part(seed, grain_strength=1.0):
    """Render one design at a fixed position. Only the texture and the pit's location depend on `seed`."""
    reflectance = np.full((IMAGE_SIZE, IMAGE_SIZE), 0.35, np.float32)
    cv2.circle(reflectance, (128, 128), 96, 1.0, -1)
    cv2.circle(reflectance, (128, 128), 30, 0.3, -1)
    cv2.rectangle(reflectance, (118, 28), (150, 60), 0.6, -1)
    cv2.circle(reflectance, (round(128 + 64 * np.cos(seed * 0.9)), round(128 + 64 * np.sin(seed * 0.9))), 5, 0.4, -1)
    texture = 170 + grain_strength * (generate_surface(seed, IMAGE_SIZE, IMAGE_SIZE) - 170.0)
    return (cv2.GaussianBlur(reflectance, (0, 0), 0.8) * texture).astype(np.uint8)


def apply_jpeg_compression(pixels, quality):
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 0)


TRANSFORMS = {
    "flipped": lambda image: image[:, ::-1],
    "rotated 90 degrees": np.rot90,
    "rotated 37 degrees": lambda image: cv2.warpAffine(
        image, cv2.getRotationMatrix2D((128, 128), 37, 1), image.shape, borderMode=1
    ),
    "stretched": lambda image: cv2.resize(image, (330, 200)),
    "downscaled": lambda image: cv2.resize(image, (128, 128), interpolation=cv2.INTER_AREA),
    "recompressed": lambda image: apply_jpeg_compression(image, 40),
    "brighter": lambda image: cv2.convertScaleAbs(image, alpha=1.3, beta=10),
    "darker": lambda image: ((image / 255) ** 1.4 * 150).astype(np.uint8),
    "cropped": lambda image: image[20:-4, 3:-26],
    "combined": lambda image: apply_jpeg_compression(cv2.resize(image[::-1].T[12:, :-18] // 3 * 2, (300, 240)), 75),
}


def find_duplicate_groups(images):
    metadata = [ImageMetadata(str(index), f"{index * 7919 % 101}", 0, 0, 1) for index in range(len(images))]
    duplicates = find_duplicates(ImageScan(metadata, [make_thumbnail(np.ascontiguousarray(image)) for image in images]))
    return list(duplicates.groups.values())


def test_transformed_images_group_with_source_and_distinct_parts_do_not():
    parts = [render_part(seed) for seed in range(2 * len(TRANSFORMS))]
    groups = find_duplicate_groups(
        parts + [transform(parts[index]) for index, transform in enumerate(TRANSFORMS.values())]
    )
    assert len(set(groups)) == len(parts)
    assert dict(zip(TRANSFORMS, groups[len(parts) :], strict=True)) == dict(zip(TRANSFORMS, groups, strict=False))


def test_many_duplicates_form_one_group():
    sources = [TRANSFORMS[name](render_part(1)) for name in ("flipped", "darker")]
    images = [transform(source) for source in sources for transform in TRANSFORMS.values()]
    assert len(set(find_duplicate_groups(images))) == 1


def test_textureless_parts_with_different_defects_are_not_grouped():
    assert len(set(find_duplicate_groups([render_part(seed, grain_strength=0) for seed in range(6)]))) == 6


def test_small_parts_on_same_textured_fixture_are_not_grouped():
    images = [generate_surface(0, IMAGE_SIZE, IMAGE_SIZE) for _ in range(6)]
    for seed, image in enumerate(images, 1):
        image[90:160, 90:160] = generate_surface(seed, 70, 70)
    groups = find_duplicate_groups([*images, images[0][::-1]])
    assert len(set(groups)) == 6
    assert groups[0] == groups[-1]


@pytest.mark.parametrize("image_size", [1, 40])
def test_constant_images_are_not_grouped(image_size):
    images = [np.full((image_size, image_size), level, np.uint8) for level in (0, 128, 255)]
    assert len(set(find_duplicate_groups(images))) == 3


def test_overlapping_crops_are_not_duplicates_but_have_same_split_group(tmp_path):
    strip = generate_surface(3, 300, 200, [("pit", 110, 70, 150, 130), ("pit", 150, 100, 180, 115)])
    files = {"a.png": strip[:, 30:230], "b.png": strip[:, 58:258], "l.json": build_coco_document({})}
    files["b.xml"] = build_voc_xml(PIT, size=(200, 200))
    report = write_and_audit_dataset(tmp_path, files, unlabeled_policy="healthy")
    assert report.groups == {"a.png": "a.png", "b.png": "b.png"}
    assert report.overlaps == [("a.png", "b.png")]
    assert [sample.group for sample in report.dataset.samples] == ["a.png", "a.png"]
