"""Parse the legend files that map mask values or colors to class names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from posixpath import basename
from typing import Any

from castscan.dataset.formats.annotations import LabelError, parse_number
from castscan.dataset.formats.tables import parse_table
from castscan.dataset.names import infer_image_label, split_words
from castscan.params.data import DataParams

COLOR_FLAG = 1 << 24  # set in the value of a color, so that it differs from every gray level and index
TEXT_LEGEND_NAMES = frozenset({"labelmap.txt", "label_colors.txt", "_classes.csv", "class_dict.csv"})
_CSV_COLUMNS = (("class", "pixelvalue"), ("name", "r", "g", "b"), ("classnames", "r", "g", "b"))
_BACKGROUND_NAMES = frozenset(
    {"background", "bg", "unlabeled", "unlabelled", "none", "null", "empty", "ignore"} | {"hintergrund", "背景"}
)


@dataclass(frozen=True)
class MaskLegend:
    source: str
    class_names_by_value: dict[int, str | None]  # None for background and ignored pixels
    has_implied_background: bool = False  # the class list has no background entry, so its indices start at 1
    has_colors: bool = False  # a palette image is read by its colors, not by its indices

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(name for name in self.class_names_by_value.values() if name))


def encode_color(color: Sequence[int]) -> int:
    """Return the value that `decode_mask_values` gives `color`. A gray color maps to its level."""
    red, green, blue = color
    if not all(0 <= channel <= 255 for channel in color):
        raise LabelError(f"the color {list(color)} has a channel outside 0 to 255")
    return red if red == green == blue else COLOR_FLAG | red << 16 | green << 8 | blue


def is_background(name: str, params: DataParams) -> bool:
    """Return True for a `name` such as `good` or `no defect`. `free graphite` and `void` are casting defects."""
    is_unambiguous = len(split_words(name)) == 1 or "defect" in name.lower()
    return "".join(split_words(name)) in _BACKGROUND_NAMES or (
        is_unambiguous and infer_image_label(name, params) == "healthy"
    )


def build_index_legend(source: str, names: Iterable[str], params: DataParams) -> MaskLegend:
    """Index `names` from 1 or, if the first is the background, from 0. Also map the VOC color of each index."""
    class_names = [name for name in names if name.strip() != "__ignore__"]  # LabelMe gives it the value -1
    first_index = 0 if class_names and is_background(class_names[0], params) else 1
    names_by_index = {
        index: None if is_background(name, params) else name for index, name in enumerate(class_names, first_index)
    }
    names_by_color = {encode_color(_get_voc_color(index)): name for index, name in names_by_index.items()}
    return MaskLegend(source, names_by_color | names_by_index, has_implied_background=first_index == 1)


def parse_text_legend(source: str, text: str, params: DataParams) -> MaskLegend:
    """Parse CVAT's `labelmap.txt` and `label_colors.txt`, Roboflow's `_classes.csv`, and `class_dict.csv`."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    rows: list[tuple[str, Sequence[str]]] = []
    if source.lower().endswith(".csv"):
        for name_column, *value_columns in _CSV_COLUMNS:
            if table := parse_table(text, {name_column, *value_columns}.issubset):
                rows = [(cells[name_column], [cells[column] for column in value_columns]) for _, cells in table.rows]
    elif basename(source).lower() == "labelmap.txt":
        fields = [(line + ":").split(":") for line in lines]
        if fields and not any(color for _, color, *_ in fields):
            return build_index_legend(source, (name for name, *_ in fields), params)
        rows = [(name, re.split(r"[,;\s]+", color.strip())) for name, color, *_ in fields]
    else:
        rows = [(match[2], match[1].split()) for line in lines if (match := re.fullmatch(r"((?:\d+\s+){3})(.+)", line))]
    if not rows:
        raise LabelError("lists no class with a value or color", "Export it again, or remove it.")
    return _build_value_legend(source, rows, params)


def parse_json_legend(source: str, document: Any, params: DataParams) -> MaskLegend | None:
    """Parse X-AnyLabeling's color or grayscale map, and Supervisely's `obj_class_to_machine_color.json`."""
    if basename(source) == "obj_class_to_machine_color.json":
        colors = document
    elif isinstance(document, dict) and isinstance(document.get("colors"), dict):
        colors = document["colors"]
    else:
        return None
    rows = [(name, value if isinstance(value, list) else [value]) for name, value in colors.items()]
    return _build_value_legend(source, rows, params)


def _build_value_legend(source: str, rows: Sequence[tuple[str, Sequence[Any]]], params: DataParams) -> MaskLegend:
    class_names: dict[int, str | None] = {}
    for name, raw_values in rows:
        channels = [round(parse_number(channel, f"the value of {name!r}")) for channel in raw_values]
        if len(channels) not in (1, 3):
            raise LabelError(f"{name!r} has {len(channels)} numbers; a gray level has 1, and a color 3")
        value = channels[0] if len(channels) == 1 else encode_color(channels)
        class_name = None if is_background(name, params) else name
        if class_names.setdefault(value, class_name) != class_name:
            raise LabelError(
                f"{class_names[value] or 'the background'} and {name} have the same value",
                "Give each class a unique value.",
            )
    if None not in class_names.values():
        class_names[0] = None  # black is the background, even if the legend names it
    has_colors = any(len(raw_values) > 1 for _, raw_values in rows)
    if basename(source).lower() == "labelmap.txt" and is_background(rows[0][0], params):
        # CVAT also accepts masks whose values are the labels' line indices.
        class_names = {
            index: None if is_background(name, params) else name for index, (name, _) in enumerate(rows)
        } | class_names
    return MaskLegend(source, class_names, has_colors=has_colors)


def _get_voc_color(index: int) -> list[int]:
    """Return the Pascal VOC color: the bits of `index` are interleaved over the channels, most significant first."""
    return [sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(8)) for channel in range(3)]
