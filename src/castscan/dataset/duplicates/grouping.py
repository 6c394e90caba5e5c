"""Group near-duplicate images: search for candidates, align each pair, then compare its texture."""

from functools import lru_cache

import cv2
import numpy as np

from castscan.dataset.duplicates.alignment import AlignmentTemplate
from castscan.dataset.duplicates.planes import AffineTransform, Plane, compute_bandpass, resize_plane
from castscan.dataset.duplicates.search import Candidate, PolarIndex, build_polar_indexes
from castscan.dataset.duplicates.texture import TextureMatcher
from castscan.dataset.duplicates.union_find import Duplicates, UnionFind
from castscan.dataset.loading.image_scan import ImageScan

_MAX_FAILURE_COUNT = 3  # rejected candidates per image and polar index, after which the rest are skipped
_MIN_SIMILARITY = 0.4
_PYRAMID_LEVELS = ((32, 10, 0.7), (64, 5, 0.6))  # size, max_iterations, min_correlation
_MIN_OVERLAP_RATIO = 0.5
_MIN_TRANSLATION = 0.1  # fraction of the image size


def find_duplicates(scan: ImageScan) -> Duplicates:
    index_by_digest: dict[str, int] = {}
    for index, image in enumerate(scan.images):
        index_by_digest.setdefault(image.digest, index)
    index_by_digest = dict(sorted(index_by_digest.items()))  # so that the result is independent of file names and order
    unique_indices = list(index_by_digest.values())
    matcher = _DuplicateMatcher([scan.thumbnails[index] for index in unique_indices])
    matcher.compare_images()
    clusters, overlaps = matcher.clusters, matcher.overlaps
    files = [scan.images[index].file for index in unique_indices]
    group_by_digest = {digest: files[clusters.find(position)] for position, digest in enumerate(index_by_digest)}
    return Duplicates(
        {image.file: group_by_digest[image.digest] for image in scan.images},
        sorted(
            (min(files[a], files[b]), max(files[a], files[b]))
            for a, b in overlaps
            if clusters.find(a) != clusters.find(b)
        ),
    )


class _DuplicateMatcher:
    def __init__(self, thumbnails: list[Plane]) -> None:
        self.clusters = UnionFind(len(thumbnails))
        self.overlaps: set[tuple[int, int]] = set()
        self._thumbnails = thumbnails
        # Avoids verifying a rejected pair again for the other polar index, or in the reverse direction.
        self._rejected_transforms: dict[tuple[int, int], AffineTransform] = {}
        self._get_bandpass = lru_cache(8192)(
            lambda index, size: compute_bandpass(resize_plane(thumbnails[index], size), 2.5, 0.7)
        )
        # Computed lazily, and cached for the current image only.
        self._get_template = lru_cache(len(_PYRAMID_LEVELS))(
            lambda index, size: AlignmentTemplate(self._get_bandpass(index, size))
        )
        self._get_texture_matcher = lru_cache(1)(lambda index: TextureMatcher(thumbnails[index]))

    def compare_images(self) -> None:
        polar_indexes = build_polar_indexes(self._thumbnails) if len(self._thumbnails) > 1 else []
        for index, candidate_lists in enumerate(
            zip(*(polar_index.iter_candidates() for polar_index in polar_indexes), strict=True)
        ):
            for polar_index, candidates in zip(polar_indexes, candidate_lists, strict=True):
                self._match_candidates(index, polar_index, candidates)

    def _match_candidates(self, index: int, polar_index: PolarIndex, candidates: list[Candidate]) -> None:
        failure_count = 0
        for candidate in candidates:
            if failure_count == _MAX_FAILURE_COUNT or candidate.similarity < _MIN_SIMILARITY:
                return
            if self.clusters.find(index) == self.clusters.find(candidate.image_index):
                continue
            transform = self._verify_pair(
                index, candidate.image_index, polar_index.estimate_transform(index, candidate)
            )
            if transform is None:
                failure_count += 1
            elif _is_translated_crop(transform):
                self.overlaps.add((min(index, candidate.image_index), max(index, candidate.image_index)))
            else:
                self.clusters.union(index, candidate.image_index)

    def _verify_pair(self, index: int, other_index: int, transform: AffineTransform) -> AffineTransform | None:
        if (index, other_index) in self._rejected_transforms and np.abs(
            transform - self._rejected_transforms[index, other_index]
        ).max() < 0.1:
            return None
        for size, max_iterations, min_correlation in _PYRAMID_LEVELS:
            refined_transform = self._get_template(index, size).refine_transform(
                self._get_bandpass(other_index, size), transform, max_iterations, min_correlation
            )
            if refined_transform is None:
                return None
            transform = refined_transform
        if _compute_overlap_ratio(transform) < _MIN_OVERLAP_RATIO:
            return None
        if self._get_texture_matcher(index).is_match(self._thumbnails[other_index], transform):
            return transform
        self._rejected_transforms[index, other_index], self._rejected_transforms[other_index, index] = (
            transform,
            np.asarray(np.linalg.inv(transform), np.float64),
        )
        return None


def _compute_overlap_ratio(transform: AffineTransform) -> float:
    """Return the intersection area of the two images, divided by the area of the larger one."""
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)
    intersection_area, _ = cv2.intersectConvexConvex(
        corners, (corners @ transform[:2, :2].T + transform[:2, 2]).astype(np.float32)
    )
    return float(intersection_area / max(1, abs(np.linalg.det(transform))))


def _is_translated_crop(transform: AffineTransform) -> bool:
    """Return whether the images are shifted crops of one surface at one scale, so that neither contains the other."""
    has_same_scale = np.abs(np.linalg.svd(transform[:2, :2], compute_uv=False) - 1).max() < 0.025
    return bool(has_same_scale) and np.abs(transform[:2] @ (0.5, 0.5, 1) - 0.5).sum() > _MIN_TRANSLATION
