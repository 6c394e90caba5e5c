"""Normalize file, directory and class names, and infer splits and image-level labels from them."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from functools import lru_cache
from posixpath import basename, splitext
from typing import Literal

from castscan.dataset.manifest import Split
from castscan.params.data import DataParams

_SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Words that give a directory's role (images or labels) and carry no information about the parts.
_ROLE_WORDS = frozenset(
    {"image", "images", "img", "imgs", "jpegimages", "pngimages", "photo", "photos", "picture", "pictures"}
    | {"jpg", "jpeg", "png", "data", "dataset", "set", "obj", "label", "labels", "annotation", "annotations"}
    | {"ann", "anno", "annos", "xml", "xmls", "json", "jsons", "txt", "voc", "yolo", "coco", "labelme"}
    | {"mask", "masks", "gt", "ground", "truth", "groundtruth", "seg", "segmentation", "segmentations"}
    | {"segmentationclass", "segmentationobject", "segmentationclasspng", "segmentationobjectpng"}
    | {"dir", "folder", "masks_machine"}
)
_ROLE_AFFIX = re.compile(r"^(masks?|gt|labels?|images?)[-_ ]|[-_ ](masks?|gt|labels?|images?)$", re.IGNORECASE)
_NEGATION_WORDS = frozenset({"no", "not", "non", "without"})
_UNCERTAINTY_WORDS = frozenset(
    {"maybe", "probably", "if", "or", "unsure", "todo", "unsorted", "unchecked", "unlabeled", "unlabelled"}
)


def normalize_name(name: str) -> str:
    """Return `name` in NFC and lower case: macOS, Windows and typed names differ in Unicode form and case."""
    return (name if name.isascii() else unicodedata.normalize("NFC", name)).lower()


def get_stem(file: str) -> str:
    return splitext(basename(file))[0]


def clean_class_name(raw_name: str) -> str:
    """Return the display name for records and reports, which keeps the case of `raw_name`."""
    return " ".join(unicodedata.normalize("NFC", raw_name).replace("\ufeff", "").replace("\u200b", "").split())


def get_class_key(raw_name: str) -> str:
    """Return the key that is equal for all spellings of one class."""
    return clean_class_name(raw_name).lower()


def resolve_class_keys[Value](mapping: Mapping[str, Value], classes: Collection[str]) -> dict[str, Value]:
    """Replace each key of `mapping` with its spelling in `classes`. A key that matches no class is unchanged."""
    spellings = {get_class_key(name): name for name in classes}
    return {spellings.get(get_class_key(key), key): value for key, value in mapping.items()}


@lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    name = unicodedata.normalize("NFKC", name)  # East Asian input methods produce full-width letters
    return tuple(re.findall(r"[^\W\d_]+|\d+", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def is_role_name(directory_name: str) -> bool:
    return normalize_name(directory_name) in _ROLE_WORDS or _ROLE_WORDS.issuperset(split_words(directory_name))


def strip_role_affix(directory_name: str) -> str:
    """Remove a role prefix or suffix: `hole_mask` becomes `hole`."""
    return _ROLE_AFFIX.sub("", directory_name)


def parse_split_name(name: str) -> Split | None:
    """Return the split for a `name` such as `valid`, `train2017` or `obj_train_data`, but not `pressure_test`."""
    keywords = [word for word in split_words(name) if word not in _ROLE_WORDS and not re.fullmatch(r"20\d\d", word)]
    return _SPLIT_WORDS.get(keywords[0]) if len(keywords) == 1 else None


def find_split_in_name(name: str) -> Split | None:
    """Return the split if a label file's `name` contains exactly one, as `instances_val2017` does."""
    splits = {_SPLIT_WORDS[word] for word in split_words(name) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def find_split_in_path(file: str) -> Split | None:
    return next(
        (split for directory_name in file.split("/")[-2::-1] if (split := parse_split_name(directory_name))), None
    )


@lru_cache(maxsize=4096)
def get_directory_key(directory: str) -> tuple[str, ...]:
    """Return the components of `directory` without role names: `train/images` and `labels/train` have equal keys."""
    return tuple(
        parse_split_name(name) or normalize_name(strip_role_affix(name))
        for name in directory.split("/")
        if not is_role_name(name)
    )


def infer_image_label(directory: str, params: DataParams) -> Literal["healthy", "defective"] | None:
    """Return the image-level label from the innermost component of `directory` that contains a keyword."""
    for name in reversed(directory.split("/")):
        words = split_words(name)
        normal_index, defective_index = (
            _find_phrase_index(params.normal_directory_keywords, words),
            _find_phrase_index(params.defective_directory_keywords, words),
        )
        if defective_index is None and {"defect", "defects"} & set(words) and _NEGATION_WORDS & set(words):
            defective_index = next(index for index, word in enumerate(words) if word.startswith("defect"))
        if normal_index is None and defective_index is None:
            continue
        if _UNCERTAINTY_WORDS & set(words) or (normal_index is not None and defective_index is not None):
            return None
        match_index = normal_index if normal_index is not None else defective_index
        assert match_index is not None
        is_negated = match_index > 0 and words[match_index - 1] in _NEGATION_WORDS
        return "healthy" if (normal_index is not None) != is_negated else "defective"
    return None


def _find_phrase_index(phrases: list[str], words: tuple[str, ...]) -> int | None:
    for phrase in phrases:
        phrase_words = split_words(phrase)
        if phrase.startswith("="):
            if phrase_words == tuple(word for word in words if word not in _ROLE_WORDS):
                return 0
        elif phrase_words:
            for index in range(len(words)):
                if words[index : index + len(phrase_words)] == phrase_words:
                    return index
    return None
