"""Look up the image that a label refers to. Only images inside the dataset are candidates."""

import re
from collections import defaultdict
from collections.abc import Iterable
from posixpath import basename, dirname, join, normpath
from urllib.parse import unquote

from castscan.dataset.names import get_directory_key, get_stem, normalize_name

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # added by Label Studio


class ImageIndex:
    """Each lookup returns all equally ranked matches. More than one match means that the reference is ambiguous."""

    def __init__(self, files: Iterable[str]) -> None:
        self._by_path: dict[str, list[str]] = defaultdict(list)
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_directory_and_stem: dict[tuple[tuple[str, ...], str], list[str]] = defaultdict(list)
        for file in files:
            self._by_path[normalize_name(file)].append(file)
            # The label file of a.jpg is a.xml or a.jpg.xml.
            for stem in {_get_normalized_stem(file), normalize_name(basename(file))}:
                self._by_stem[stem].append(file)
                self._by_directory_and_stem[get_directory_key(dirname(file)), stem].append(file)
        self._directory_keys = {directory_key for directory_key, _ in self._by_directory_and_stem}

    def has_stem(self, stem: str) -> bool:
        return normalize_name(stem) in self._by_stem

    def find_by_stem(self, stem: str, label_file: str) -> list[str]:
        """Return the images named `stem` that are nearest to `label_file`."""
        directory_key = get_directory_key(dirname(label_file))
        if matches := self._by_directory_and_stem.get((directory_key, normalize_name(stem))):
            return [file for file in matches if dirname(file) == dirname(label_file)] or matches
        matches = self._by_stem.get(normalize_name(stem), [])
        if directory_key in self._directory_keys:  # monday/a.xml must not match tuesday/a.jpg
            matches = [file for file in matches if set(directory_key) <= set(get_directory_key(dirname(file)))]
        return _select_nearest_files(matches, directory_key)

    def find_by_path(self, raw_path: str, label_file: str, directory_hint: str | None = None) -> list[str]:
        """Return the images that match `raw_path`, a path in `label_file` that may be from another file system."""
        path = raw_path.strip().replace("\\", "/")
        for base_directory in (dirname(label_file), "", dirname(dirname(label_file))):
            resolved_path = normpath(join(base_directory, path))
            if matches := self._by_path.get(normalize_name(resolved_path)):
                return [resolved_path] if resolved_path in matches else matches
        url_path = unquote(path.partition("?d=")[2] or path.partition("?")[0]).replace("\\", "/")
        for candidate_path in (path, url_path, join(dirname(url_path), _UPLOAD_PREFIX.sub("", basename(url_path)))):
            name = normalize_name(basename(candidate_path))
            if matches := self._by_stem.get(name) or self._by_stem.get(_get_normalized_stem(name)):
                directory_key = get_directory_key(dirname(candidate_path))
                if directory_key and directory_key in self._directory_keys:
                    matches = [file for file in matches if set(directory_key) <= set(get_directory_key(dirname(file)))]
                return _select_nearest_files(
                    _select_nearest_files(matches, directory_key),
                    (*get_directory_key(dirname(label_file)), directory_hint or ""),
                )
        return []


def _get_normalized_stem(file: str) -> str:
    return normalize_name(get_stem(file))


def _select_nearest_files(files: list[str], directory_key: tuple[str, ...]) -> list[str]:
    common_counts = [len(set(directory_key).intersection(get_directory_key(dirname(file)))) for file in files]
    max_count = max(common_counts, default=0)
    return [file for file, count in zip(files, common_counts, strict=True) if count == max_count]
