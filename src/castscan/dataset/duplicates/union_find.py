"""Merge the images of one part into a group, by near-duplicate matches and by predefined group names."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Duplicates:
    """The result of near-duplicate detection."""

    groups: dict[str, str]  # file -> the first file of its near-duplicate group
    overlaps: list[tuple[str, str]]  # shifted crops of one surface: not duplicates, but always in the same split


class UnionFind:
    """Disjoint sets over `range(size)`. The root of a set is its smallest member.

    scipy's `DisjointSet` has arbitrary roots, and `castscan check` must run without scipy.
    """

    def __init__(self, size: int) -> None:
        self._parent = list(range(size))

    def find(self, item: int) -> int:
        parent = self._parent
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    def union(self, first: int, second: int) -> None:
        min_root, max_root = sorted((self.find(first), self.find(second)))
        self._parent[max_root] = min_root


def merge_groups(
    duplicate_groups: Mapping[str, str],
    predefined_groups: Mapping[str, Iterable[str]],
    overlaps: Iterable[tuple[str, str]] = (),
) -> dict[str, str]:
    """Return each file's merged group. A name from `predefined_groups` takes precedence over a file name."""
    files = sorted(duplicate_groups)
    union_find = UnionFind(len(files))
    first_index_by_key: dict[Hashable, int] = {}
    for index, file in enumerate(files):
        for key in (("pixels", duplicate_groups[file]), *predefined_groups.get(file, ())):
            union_find.union(index, first_index_by_key.setdefault(key, index))
    for first_file, second_file in overlaps:
        union_find.union(
            first_index_by_key["pixels", duplicate_groups[first_file]],
            first_index_by_key["pixels", duplicate_groups[second_file]],
        )
    names_by_root: dict[int, list[str]] = defaultdict(list)
    for index, file in enumerate(files):
        names_by_root[union_find.find(index)] += predefined_groups.get(file, ())
    roots = (union_find.find(index) for index in range(len(files)))
    group_by_root = {root: min(names, default=files[root]) for root, names in names_by_root.items()}
    return {file: group_by_root[root] for file, root in zip(files, roots, strict=True)}
