"""Small datasets for the data tests, written independently of the product's writers."""

import io
import json

import cv2
import numpy as np
from PIL import Image

from castscan.dataset.audit import audit_directory
from castscan.dataset.loading.reader import read_dataset
from castscan.params.data import DataParams

WIDTH, HEIGHT = 120, 80
PIT, SCAR = ("pit", 12, 16, 36, 40), ("scar", 60, 20, 108, 60)


def generate_surface(seed=0, width=WIDTH, height=HEIGHT, defects=()):
    texture = cv2.GaussianBlur(np.random.default_rng(seed).normal(0, 30, (height, width)), (0, 0), 1.2)
    pixels = (170 + texture).clip(0, 255).astype(np.uint8)
    for _, x1, y1, x2, y2 in defects:
        pixels[int(y1) : int(y2), int(x1) : int(x2)] = 30
    return pixels


def encode_image(pixels, image_format="PNG", orientation=None, **options):
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def build_mask(*defects, value=255):
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8)
    for _, x1, y1, x2, y2 in defects:
        pixels[y1:y2, x1:x2] = value
    return pixels


def write_files(root, files):
    """Write `files` under `root`: None as a unique generated image, an array as an image, a list or dict as JSON."""
    for seed, (name, content) in enumerate(files.items()):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, np.ndarray):
            Image.fromarray(generate_surface(seed) if content is None else content).save(path)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return root


def build_voc_xml(*defects, size=(WIDTH, HEIGHT), filename=""):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
        for name, x1, y1, x2, y2 in defects
    )
    size_element = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{filename}</filename>{size_element}{objects}</annotation>"


def build_yolo_text(*defects, names=("pit", "scar")):
    return "".join(
        f"{names.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
        f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
        for name, x1, y1, x2, y2 in defects
    )


def build_coco_document(images, names=("pit", "scar")):
    return {
        "images": [
            {"id": index, "file_name": file, "width": WIDTH, "height": HEIGHT} for index, file in enumerate(images)
        ],
        "annotations": [
            {"image_id": index, "category_id": names.index(name) + 5, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for index, defects in enumerate(images.values())
            for name, x1, y1, x2, y2 in defects
        ],
        "categories": [{"id": index + 5, "name": name} for index, name in enumerate(names)],
    }


def build_labelme_document(*shapes):
    shape_entries = [
        {"label": label, "shape_type": shape_type, "points": points} for label, shape_type, points in shapes
    ]
    return {"shapes": shape_entries, "imageWidth": WIDTH, "imageHeight": HEIGHT}


def build_cvat_xml(images):
    elements = (
        f'<image name="{name}" width="{WIDTH}" height="{HEIGHT}">{body}</image>' for name, body in images.items()
    )
    return f"<annotations>{''.join(elements)}</annotations>"


def build_label_studio_task(file, *values, **annotation):
    results = [{"original_width": WIDTH, "original_height": HEIGHT, "value": value} for value in values]
    return {"data": {"image": file}, "annotations": [{"result": results, **annotation}]}


def build_label_studio_box(name, x1, y1, x2, y2):
    scale_x, scale_y = 100 / WIDTH, 100 / HEIGHT
    size = {"width": (x2 - x1) * scale_x, "height": (y2 - y1) * scale_y}
    return {"x": x1 * scale_x, "y": y1 * scale_y, **size, "rectanglelabels": [name]}


def get_boxes_by_file(dataset, digit_count=2):
    return {
        sample.file: sorted(
            (dataset.classes[label], *(round(coordinate, digit_count) for coordinate in box))
            for label, box in zip(sample.defects.labels, sample.defects.boxes.tolist(), strict=True)
        )
        for sample in dataset.samples
    }


def write_and_read_dataset(root, files, **params):
    return read_dataset(write_files(root, files), DataParams(**params))


def write_and_audit_dataset(root, files, **params):
    return audit_directory(write_files(root, files), DataParams(**params))
