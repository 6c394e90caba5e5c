"""Limit the number of images in flight, and so the memory that they use."""

import threading
from contextlib import ExitStack

from castscan.errors import CastscanError


class QueueFullError(CastscanError):
    """Every queue slot is reserved."""


class QueueSlots:
    """A semaphore with a readable count. Thread-safe."""

    def __init__(self, slot_count: int) -> None:
        self.reserved_count = 0
        self._slot_count = slot_count
        self._condition = threading.Condition()

    def reserve_slot(self, timeout_seconds: float | None = None) -> ExitStack:
        """Closing the result releases the slot, unless `pop_all` has transferred it."""
        with self._condition:
            if not self._condition.wait_for(lambda: self.reserved_count < self._slot_count, timeout_seconds):
                raise QueueFullError("the queue is full, and the image was not inspected")
            self.reserved_count += 1
        slot = ExitStack()
        slot.callback(self._release_slot)
        return slot

    def _release_slot(self) -> None:
        with self._condition:
            self.reserved_count -= 1
            self._condition.notify()
