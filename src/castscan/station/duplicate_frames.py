"""Detect a frozen camera, which sends its last frame again for each new part."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from castscan.errors import CastscanError
from castscan.inspector import Inspection
from castscan.storage.database import Database

_MAX_CACHED_DIGEST_COUNT = 100_000


class FrozenCameraError(CastscanError):
    """An image has the pixels of another part's image."""


class FrameDigests(NamedTuple):
    pixel_digest: str
    file_digest: str  # older databases and journals have only this one


type DuplicateLookup = Callable[[FrameDigests], str | None]
"""Describes the match with an earlier part's frame, or returns None. For sources that have no part ids."""


def get_frame_digests(inspection: Inspection) -> FrameDigests | None:
    """Return None unless the model produced a verdict."""
    pixel_digest = inspection.pixel_digest
    return FrameDigests(pixel_digest, inspection.record["sha256"] or pixel_digest) if pixel_digest else None


class DuplicateFrameDetector:
    """Not thread-safe."""

    def __init__(self, database: Database | None) -> None:
        self._database = database
        self._part_id_cache: OrderedDict[str, str] = OrderedDict()  # by pixel digest, least recently used first

    def check_frame(self, inspection: Inspection, lookup: DuplicateLookup | None) -> FrozenCameraError | None:
        """Without a part id or `lookup`, a duplicate is indistinguishable from a retry, and is accepted."""
        digests, part_id = get_frame_digests(inspection), inspection.record.get("part_id")
        description = None
        if digests and part_id is not None:
            description = self._find_other_part(digests, part_id)
        elif digests and lookup:
            description = lookup(digests)
        return FrozenCameraError(f"{description}: is the camera frozen?") if description else None

    def _find_other_part(self, digests: FrameDigests, part_id: str) -> str | None:
        first_part_id = self._part_id_cache.pop(digests.pixel_digest, None)
        if first_part_id is None and self._database:
            first_part_id = self._database.find_first_part_id(*digests)
        self._part_id_cache[digests.pixel_digest] = first_part_id = first_part_id or part_id
        if len(self._part_id_cache) > _MAX_CACHED_DIGEST_COUNT:
            self._part_id_cache.popitem(last=False)
        return None if first_part_id == part_id else f"the same pixels as the image of part {first_part_id!r}"
