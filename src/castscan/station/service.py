"""The production path of an image, shared by `predict`, the watcher and the server: queue, inspect, store, report."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple, Self

from castscan.errors import CastscanError
from castscan.images import DamagedImageError
from castscan.inference.frames import WORKER_COUNT, Frame
from castscan.inspector import Inspection, Inspector
from castscan.station.duplicate_frames import DuplicateFrameDetector, DuplicateLookup
from castscan.station.queue_slots import QueueSlots
from castscan.storage.database import Database
from castscan.storage.rows import build_rows
from castscan.structures.record import build_error_record

if TYPE_CHECKING:
    from castscan.station.metrics import Metrics

_HEALTH_TIMEOUT_SECONDS = 1


class StorageError(CastscanError):
    """A verdict could not be stored."""


class _Job(NamedTuple):
    inspected: Future[Inspection]  # resolved by a worker
    committed: Future[Inspection]  # returned to the caller
    duplicate_lookup: DuplicateLookup | None
    may_be_incomplete: bool


class InspectionStation:
    """Thread-safe. `queue_size` images may be in flight besides one per worker.

    With `keep_order`, records are committed in submission order, so a slow image delays the following ones.
    """

    def __init__(
        self, inspector: Inspector, database: Database | None, queue_size: int = 4, *, keep_order: bool = False
    ) -> None:
        self.inspector, self.database, self._keep_order = inspector, database, keep_order
        self.slots = QueueSlots(WORKER_COUNT + queue_size)
        self._workers, self._writer = ThreadPoolExecutor(WORKER_COUNT), ThreadPoolExecutor(1)
        self._jobs: list[_Job] = []  # uncommitted, in submission order
        self._jobs_lock, self._commit_lock = threading.Lock(), threading.Lock()
        self._duplicate_detector = DuplicateFrameDetector(database)
        self._metrics: Metrics | None = None
        self._storage_error: StorageError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait until every submitted image is committed."""
        self._workers.shutdown()
        self._writer.shutdown()

    def submit_image(
        self,
        frame: Frame,
        min_score: float | None = None,
        part_id: str | None = None,
        *,
        slot: ExitStack | None = None,
        duplicate_lookup: DuplicateLookup | None = None,
        may_be_incomplete: bool = False,
    ) -> Future[Inspection]:
        """Return a future that resolves after the record is committed. An unstored verdict becomes an error.

        Takes over `slot`, from `slots.reserve_slot`, or else waits for one. With `may_be_incomplete`, a
        `DamagedImageError` is returned but not stored, because the caller may submit the complete file later.
        """
        committed: Future[Inspection] = Future()
        committed.set_running_or_notify_cancel()  # a client disconnect must not cancel the commit
        with slot or self.slots.reserve_slot() as reserved_slot:
            inspected = self._workers.submit(self._inspect_frame, frame, min_score, part_id)
            job_slot = reserved_slot.pop_all()
        committed.add_done_callback(lambda _: job_slot.close())
        with self._jobs_lock:
            self._jobs.append(_Job(inspected, committed, duplicate_lookup, may_be_incomplete))
        inspected.add_done_callback(lambda _: self._schedule_commit())
        return committed

    def enable_metrics(self) -> Metrics:
        from castscan.station.metrics import Metrics  # prometheus_client would slow the start of `predict`

        self._metrics = self._metrics or Metrics(self.inspector, lambda: self.slots.reserved_count)
        return self._metrics

    def check_storage(self) -> str | None:
        """Return the error that currently prevents storing a verdict, or None. Blocks while the database is locked."""
        if storage_error := self._storage_error:
            return str(storage_error)
        if self.database:
            try:
                self.database.check_writable(_HEALTH_TIMEOUT_SECONDS)
            except CastscanError as error:
                return str(error)
        return None

    def _inspect_frame(self, frame: Frame, min_score: float | None, part_id: str | None) -> Inspection:
        start_time = time.perf_counter()
        inspection = self.inspector.inspect_frame(frame, min_score, part_id, for_station=True)
        if self._metrics:
            self._metrics.latency_seconds.observe(time.perf_counter() - start_time)
        return inspection

    def _schedule_commit(self) -> None:
        if self.database:  # only an fsync is worth the switch to the writer thread
            with suppress(RuntimeError):  # the writer is shut down, or its thread cannot start
                self._writer.submit(self._commit_inspected_jobs)
                return
        self._commit_inspected_jobs()

    def _commit_inspected_jobs(self) -> None:
        """Jobs that finish during one transaction share the next, so that fsync latency does not limit throughput."""
        with self._commit_lock:
            batch = []
            for job in self._pop_inspected_jobs():
                if error := job.inspected.exception():
                    job.committed.set_exception(error)
                elif job.may_be_incomplete and isinstance(job.inspected.result().error, DamagedImageError):
                    job.committed.set_result(job.inspected.result())
                else:
                    batch.append(job)
            try:
                inspections = self._store_batch(batch) if batch else []
                if self._metrics:
                    for inspection in inspections:
                        self._metrics.count_record(inspection.get_reported_record())
            except BaseException as error:  # an unresolved future would block its caller indefinitely
                for job in batch:
                    job.committed.set_exception(error)
            else:
                for job, inspection in zip(batch, inspections, strict=True):
                    job.committed.set_result(inspection)

    def _pop_inspected_jobs(self) -> list[_Job]:
        with self._jobs_lock:
            select_jobs = takewhile if self._keep_order else filter
            jobs = list(select_jobs(lambda job: job.inspected.done(), self._jobs))
            self._jobs = [job for job in self._jobs if job not in jobs]
        return jobs

    def _store_batch(self, batch: Sequence[_Job]) -> list[Inspection]:
        inspections = [job.inspected.result() for job in batch]
        try:
            for index, job in enumerate(batch):
                if frozen_error := self._duplicate_detector.check_frame(inspections[index], job.duplicate_lookup):
                    inspections[index] = _replace_verdict(inspections[index], frozen_error)
            if self.database:
                self.database.add_rows([build_rows(item.record, item.path, item.pixel_digest) for item in inspections])
        except CastscanError as error:
            self._storage_error = StorageError(f"the verdict was not logged. {error}")
            return [_replace_verdict(inspection, self._storage_error) for inspection in inspections]
        self._storage_error = None
        return inspections


def _replace_verdict(inspection: Inspection, error: CastscanError) -> Inspection:
    record = inspection.record
    error_record = build_error_record(
        record["file"], str(error), record["model"], record["sha256"], record.get("part_id")
    )
    return inspection._replace(record=error_record, error=error)
