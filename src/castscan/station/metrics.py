"""Prometheus metrics of an inspection station."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from castscan.inspector import Inspector
from castscan.structures.record import Record

LATENCY_BUCKETS_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)


class Metrics:
    def __init__(self, inspector: Inspector, get_in_flight_count: Callable[[], float]) -> None:
        self.registry = registry = CollectorRegistry()
        verdict_counter = Counter("castscan_inspections", "Images, by verdict.", ["verdict"], registry=registry)
        defect_counter = Counter("castscan_defects", "Reported defects, by class.", ["class"], registry=registry)
        self._validation_failures = Counter(
            "castscan_unusual_photos", "Images that failed input validation.", registry=registry
        )
        self.rejected_requests = Counter(
            "castscan_refusals", "Rejected requests, by status.", ["status"], registry=registry
        )
        self.latency_seconds = Histogram(
            "castscan_inspect_seconds",
            "Latency from image bytes to record.",
            buckets=LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        Gauge("castscan_in_flight", "Images being uploaded, queued or inspected.", registry=registry).set_function(
            get_in_flight_count
        )
        model_labels = {
            "model": inspector.model_id,
            "detector": inspector.card.detector,
            "runtime": inspector.card.runtime,
        }
        Info("castscan_model", "The served model.", registry=registry).info(model_labels)
        ProcessCollector(registry=registry)
        # Export each series at 0, or PromQL's rate() misses its first increment.
        self.rejected_requests.labels("503")
        self._verdict_counters = {verdict: verdict_counter.labels(verdict) for verdict in ("pass", "reject", "error")}
        self._defect_counters = {class_name: defect_counter.labels(class_name) for class_name in inspector.card.classes}

    def count_record(self, record: Record) -> None:
        self._verdict_counters[record["verdict"]].inc()
        if "reason" in record:
            self._validation_failures.inc()
        for defect in record["defects"]:
            self._defect_counters[defect["class"]].inc()
