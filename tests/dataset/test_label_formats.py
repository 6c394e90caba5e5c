import base64

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks
from support.datasets import (
    HEIGHT,
    PIT,
    SCAR,
    WIDTH,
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
    get_boxes_by_file,
    write_and_read_dataset,
    write_files,
)

from castscan.images import apply_orientation
from castscan.structures.masks import convert_to_polygons, decode_mask
from castscan.structures.rle import encode_patch_rle, validate_rle

FULL_IMAGE_BOX = (0, 0, WIDTH, HEIGHT)


def render_label_files(images, pattern, render):
    return {pattern.format(name.removesuffix(".jpg")): render(*defects) for name, defects in images.items()}


def build_labelme_boxes(*defects):
    return build_labelme_document(*((name, "rectangle", [[x2, y1], [x1, y2]]) for name, x1, y1, x2, y2 in defects))


def build_cvat_boxes(defects):
    return "".join(
        f'<box label="{name}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>' for name, x1, y1, x2, y2 in defects
    )


FORMATS = {
    "voc": lambda images: render_label_files(images, "Annotations/{}.xml", build_voc_xml),
    "labelme": lambda images: render_label_files(images, "{}.json", build_labelme_boxes),
    "darknet": lambda images: render_label_files(images, "{}.txt", build_yolo_text) | {"obj.names": "pit\nscar\n"},
    "ultralytics": lambda images: (
        render_label_files(images, "labels/{}.txt", build_yolo_text) | {"d.yml": "names: {1: scar, 0: pit}"}
    ),
    "coco": lambda images: {"annotations/all.json": build_coco_document(images)},
    "cvat": lambda images: {
        "job.xml": build_cvat_xml({name: build_cvat_boxes(defects) for name, defects in images.items()})
    },
    "studio": lambda images: {
        "export.json": [
            build_label_studio_task(
                f"/data/upload/4/0a1b2c3d-{name}", *(build_label_studio_box(*defect) for defect in defects)
            )
            for name, defects in images.items()
        ]
    },
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("label_format", FORMATS)
def test_format_round_trips_random_boxes(tmp_path, label_format, seed):
    rng = np.random.default_rng(seed)

    def generate_defect():
        x, y = rng.integers(0, 280, 2) / 4
        return (
            str(rng.choice(["pit", "scar"])),
            x,
            y,
            x + rng.integers(8, 200) / 4,
            y + rng.integers(8, 40) / 4,
        )

    images = {
        f"part {defect_count}.v2.jpg": sorted(generate_defect() for _ in range(defect_count))
        for defect_count in range(4)
    }
    assert (
        get_boxes_by_file(write_and_read_dataset(tmp_path, dict.fromkeys(images) | FORMATS[label_format](images)))
        == images
    )


def test_identical_labels_in_all_formats_are_deduplicated(tmp_path):
    images = {"a.jpg": [PIT, SCAR], "b.jpg": []}
    files = {name: content for render in FORMATS.values() for name, content in render(images).items()}
    assert get_boxes_by_file(write_and_read_dataset(tmp_path, dict.fromkeys(images) | files)) == images


def encode_brush_rle(pixels):
    """Encode `pixels` as Label Studio's bit stream, using only repeated runs."""
    rgba_values = np.repeat(pixels.ravel(), 4)
    run_offsets = np.flatnonzero(np.diff(rgba_values.astype(int), prepend=-1))
    runs = zip(rgba_values[run_offsets], np.diff(run_offsets, append=len(rgba_values)), strict=True)
    bits = f"{len(rgba_values):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}" + "".join(
        f"111{length - 1:016b}{value:08b}" for value, length in runs
    )
    return np.packbits([int(bit) for bit in bits]).tolist()


def build_labelme_files(shape_type, points, **extra_fields):
    document = build_labelme_document(("pit", shape_type, points))
    document["shapes"][0] |= extra_fields
    return {"a.json": document}


def build_coco_files(**annotation):
    return {
        "l.json": build_coco_document({"a.jpg": []})
        | {"annotations": [{"image_id": "0", "category_id": 5.0, **annotation}]}
    }


def build_label_studio_files(**value):
    return {"l.json": [build_label_studio_task("s3://bucket/a.jpg?signed=1", value | {"labels": ["pit"]})]}


def build_cvat_files(shape):
    return {"l.xml": build_cvat_xml({"a.jpg": shape.replace(" ", ' label="pit" ', 1)})}


BASE64_PATCH = base64.b64encode(encode_image(np.ones((24, 24), bool))).decode()
UNCOMPRESSED_RLE = {"size": [HEIGHT, WIDTH], "counts": [12 * 80 + 16, *[24, 56] * 23, 24, 84 * 80 + 40]}
SHAPE_CASES = {  # label files whose box is PIT, and the expected mask area
    "labelme polygon": (build_labelme_files("polygon", [[12, 16], [36, 16], [12, 40]]), 288),
    "labelme circle": (build_labelme_files("circle", [[24, 28], [24, 40]]), 452),
    "labelme four corners": (build_labelme_files("rectangle", [[12, 16], [36, 16], [36, 40], [12, 40]]), None),
    "labelme line": (build_labelme_files("line", [[36, 16], [12, 40]]), None),
    "labelme strip": (build_labelme_files("linestrip", [[12, 16], [20, 40], [36, 20]]), None),
    "labelme points": (build_labelme_files("points", [[12, 16], [36, 40]]), None),
    "labelme mask": (build_labelme_files("mask", [[12, 16], [35, 39]], mask=BASE64_PATCH), 576),
    "coco polygon, no box": (build_coco_files(segmentation=[[12, 16, 36, 16, 12, 40]]), 288),
    "coco uncompressed RLE": (build_coco_files(segmentation=UNCOMPRESSED_RLE, bbox=[]), 576),
    "coco box with negative size": (build_coco_files(bbox=["36", 40, -24, -24]), None),
    "cvat ellipse": (build_cvat_files('<ellipse cx="24" cy="28" rx="12" ry="12"/>'), 452),
    "cvat polygon": (build_cvat_files('<polygon points="12,16;36,16;12,40"/>'), 288),
    "cvat polyline": (build_cvat_files('<polyline points="12,16;36,40"/>'), None),
    "cvat mask": (build_cvat_files('<mask rle="0, 24, 528, 24" left="12" top="16" width="24" height="24"/>'), 48),
    "studio polygon": (build_label_studio_files(points=[[10, 20], [30, 20], [10, 50]]), 288),
    "studio ellipse": (build_label_studio_files(x=20, y=35, radiusX=10, radiusY=15), 452),
    "studio box rotated about its corner": (
        build_label_studio_files(x=30, y=20, width=20, height=30, rotation=90),
        576,
    ),
    "studio brush": (build_label_studio_files(rle=encode_brush_rle(build_mask(PIT))), 576),
    "studio minimal": (
        {"l.json": [{"id": 1, "image": "/data/local-files/?d=x%2Fa.jpg", "l": [build_label_studio_box(*PIT)]}]},
        None,
    ),
    "yolo polygon": ({"a.txt": "0 0.1 0.2 0.3 0.2 0.1 0.5", "classes.txt": "pit"}, 288),
    "yolo, decimal commas": ({"a.txt": "\ufeff0\t0,2  0,35 0,2 0,3 \r\n\r\n", "classes.txt": "\ufeffpit\r\n"}, None),
    "yolo, comma delimiter": ({"a.txt": "0.0,0.2,0.35,0.2,0.3", "classes.txt": "pit"}, None),
    "voc, size unknown": ({"a.xml": build_voc_xml(PIT, size=(0, ""))}, None),
    "voc, decimal commas": ({"a.jpg.xml": build_voc_xml(PIT).replace(">36<", "> 36,0 <")}, None),
}


@pytest.mark.parametrize("case", SHAPE_CASES)
def test_shape_yields_box_and_mask(tmp_path, case):
    files, expected_area = SHAPE_CASES[case]
    dataset = write_and_read_dataset(tmp_path, {"a.jpg": None} | files)
    assert get_boxes_by_file(dataset) == {"a.jpg": [PIT]}
    (defect_mask,) = dataset.samples[0].defects.masks
    assert (defect_mask and decode_mask(defect_mask, FULL_IMAGE_BOX).sum()) == (
        expected_area and pytest.approx(expected_area, rel=0.05)
    )


def test_cvat_box_rotates_about_center(tmp_path):
    files = {"a.jpg": None} | build_cvat_files('<box xtl="30" ytl="30" xbr="90" ybr="50" rotation="270"/>')
    assert get_boxes_by_file(write_and_read_dataset(tmp_path, files)) == {"a.jpg": [("pit", 50, 10, 70, 70)]}


def test_point_expands_to_minimum_box(tmp_path):
    files = {"a.jpg": None} | build_labelme_files("point", [[20, 30]])
    assert get_boxes_by_file(write_and_read_dataset(tmp_path, files)) == {"a.jpg": [("pit", 18, 28, 22, 32)]}


def build_palette_image(indices):
    image = Image.fromarray(indices).convert("P")
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0] + [224, 224, 192] * 253)
    return image


RED_MASK = np.dstack([build_mask(PIT), build_mask(), build_mask()])
MASK_CASES = {
    "same directory": ({"XY_Pit/a.jpg": None, "XY_Pit/a.png": build_mask(PIT)}, "Pit"),
    "suffix": ({"a.png": None, "a_mask.png": build_mask(PIT, value=1)}, "defect"),
    "directory": ({"cold_lap/images/a.jpg": None, "cold_lap/masks/a.bmp": build_mask(PIT)}, "cold_lap"),
    "directory per class": (
        {"images/a.jpg": None, "masks/pit/a.png": build_mask(PIT), "masks/scar/a.png": build_mask()},
        "pit",
    ),
    "class from image directory": ({"images/pit/a.jpg": None, "masks/a.png": build_mask(PIT)}, "pit"),
    "labels directory": ({"train/img/a.png": None, "train/labels/a.png": build_mask(PIT)}, "defect"),
    "JPEG": ({"NG/a.png": None, "NG/masks/a.jpg": build_mask(PIT)}, "defect"),
    "soft edges": ({"a.jpg": None, "a.png": cv2.GaussianBlur(build_mask(PIT), (3, 3), 0)}, "defect"),
    "16 bits": ({"a.jpg": None, "a.png": build_mask(PIT).astype(np.uint16) * 257}, "defect"),
    "color": ({"pit/a.jpg": None, "pit/a.png": RED_MASK}, "pit"),
    "transparent background": (
        {"a.jpg": None, "a.png": np.dstack([build_mask(), build_mask(), build_mask(), build_mask(PIT)])},
        "defect",
    ),
    "named values": ({"a.jpg": None, "a.png": build_mask(PIT, value=2), "classes.txt": "background\nscar\npit"}, "pit"),
}


@pytest.mark.parametrize("case", MASK_CASES)
def test_masks_are_discovered_in_each_layout(tmp_path, case):
    files, class_name = MASK_CASES[case]
    dataset = write_and_read_dataset(tmp_path, files)
    assert get_boxes_by_file(dataset) == {next(iter(files)): [(class_name, *PIT[1:])]}
    assert np.array_equal(decode_mask(dataset.samples[0].defects.masks[0], FULL_IMAGE_BOX), build_mask(PIT) > 0)


def test_palette_mask_maps_indices_to_classes_and_skips_ignore_index(tmp_path):
    indices = build_mask(PIT, value=1) + build_mask(SCAR, value=2) + build_mask(("", 0, 0, 9, 9))
    write_files(tmp_path, {"a.jpg": None, "class_names.txt": "_background_\npit\nscar"})
    build_palette_image(indices).save(tmp_path / "a.png")
    assert get_boxes_by_file(write_and_read_dataset(tmp_path, {})) == {"a.jpg": [PIT, SCAR]}


def test_mvtec_layout_is_read(tmp_path):
    images = {"nut/train/good/000.png": [], "nut/test/good/000.png": []}
    images |= {"nut/test/pit/000.png": [PIT], "nut/test/scar/000.png": [SCAR]}
    masks = {
        "nut/ground_truth/pit/000_mask.png": build_mask(PIT),
        "nut/ground_truth/scar/000_mask.png": build_mask(SCAR),
    }
    assert (
        get_boxes_by_file(
            write_and_read_dataset(tmp_path, dict.fromkeys(images) | masks | {"nut/license.txt": "Terms"})
        )
        == images
    )


def test_images_with_same_stem_are_not_paired_as_image_and_mask(tmp_path):
    files = {"a.jpg": None, "a.png": None, "l.json": build_coco_document({"a.jpg": [PIT], "a.png": [SCAR]})}
    assert get_boxes_by_file(write_and_read_dataset(tmp_path, files)) == {"a.jpg": [PIT], "a.png": [SCAR]}


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("label_format", ["voc", "mask", "polygon"])
def test_labels_in_stored_coordinates_follow_exif_orientation(tmp_path, label_format, orientation):
    corners = [[12, 16], [36, 16], [36, 40], [12, 40]]
    label_files = {
        "voc": {"a.xml": build_voc_xml(PIT)},
        "mask": {"a.png": build_mask(PIT)},
        "polygon": build_labelme_files("polygon", corners),
    }[label_format]
    (sample,) = write_and_read_dataset(
        tmp_path, {"a.jpg": encode_image(generate_surface(), "JPEG", orientation)} | label_files
    ).samples
    expected = apply_orientation(build_mask(PIT), orientation) > 0
    x, y, width, height = cv2.boundingRect(expected.astype(np.uint8))
    assert sample.defects.boxes.tolist() == [[x, y, x + width, y + height]]
    if label_format != "voc":
        assert np.array_equal(decode_mask(sample.defects.masks[0], (0, 0, HEIGHT, WIDTH)), expected)


@pytest.mark.parametrize("seed", range(20))
def test_rle_and_polygons_match_pycocotools(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 12, 2)
    y, x = int(rng.integers(height)) * (seed % 2), int(rng.integers(width))
    patch = rng.random((height - y, width - x)) < 0.7
    full_mask = np.asfortranarray(np.pad(patch, ((y, 0), (x, 0))), np.uint8)
    rle = encode_patch_rle(patch, x, y, int(width), int(height))
    assert rle["counts"] == coco_masks.encode(full_mask)["counts"].decode()
    assert validate_rle(rle) == rle
    if patch.any():
        assert (decode_mask(convert_to_polygons(rle), (0, 0, width, height)) >= full_mask).all()
