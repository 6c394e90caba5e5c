"""The decoded pyramids of the training images, cached in memory up to a limit and on disk beyond it."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from castscan.cpu import get_cpu_count
from castscan.dataset.manifest import Dataset, Sample
from castscan.images import Pixels
from castscan.model_card.plan import Plan
from castscan.params.denoise import FilterName
from castscan.transforms.preprocessing import build_pyramid, preprocess_image, read_image_for_plan

SCRATCH_DIRECTORY = Path(".castscan")
_MEMORY_BUDGET_BYTES = 1 << 30


class ImageCache:
    def __init__(
        self, dataset: Dataset, plan: Plan, filter_name: FilterName, memory_budget_bytes: int = _MEMORY_BUDGET_BYTES
    ) -> None:
        def load_pyramid(sample: Sample) -> list[Pixels]:
            image = read_image_for_plan(dataset.get_path(sample), plan)
            return build_pyramid(preprocess_image(image, plan, filter_name), plan.level_count)

        SCRATCH_DIRECTORY.mkdir(exist_ok=True)
        # The file is anonymous, so a killed process leaves nothing on disk.
        self._spill_file = tempfile.TemporaryFile(dir=SCRATCH_DIRECTORY)  # noqa: SIM115
        self._pyramids: list[list[Pixels | tuple[int, tuple[int, ...]]]] = []
        thread_count = min(8, get_cpu_count())
        with ThreadPoolExecutor(thread_count) as pool:
            for start_index in range(0, len(dataset.samples), 2 * thread_count):  # chunks bound the peak memory
                for pyramid in pool.map(load_pyramid, dataset.samples[start_index : start_index + 2 * thread_count]):
                    memory_budget_bytes -= sum(pixels.nbytes for pixels in pyramid)
                    self._pyramids.append(
                        [pixels if memory_budget_bytes >= 0 else self._write_to_disk(pixels) for pixels in pyramid]
                    )
        self._spill_file.flush()

    def _write_to_disk(self, pixels: Pixels) -> tuple[int, tuple[int, ...]]:
        offset = self._spill_file.tell()
        self._spill_file.write(np.ascontiguousarray(pixels).data)
        return offset, pixels.shape

    def get_pixels(self, image_index: int, level: int) -> Pixels:
        entry = self._pyramids[image_index][level]
        if isinstance(entry, np.ndarray):
            return entry
        # Create a new mapping per call, so that accessed pages do not accumulate in this process's resident set.
        return np.memmap(self._spill_file, np.uint8, "r", *entry)
