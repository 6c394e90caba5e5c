"""The summary metrics and plots that DVC tracks, and the table that the `evaluate` stage prints."""

from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from castscan.evaluation.bootstrap import Estimate
from castscan.evaluation.confidence_intervals import Rate, format_percent
from castscan.evaluation.results import CONTROL_SUFFIX, Comparison, ReleaseResult
from castscan.evaluation.scorecard import RECALL_THRESHOLDS
from castscan.model_card.verdict import VerdictCard
from castscan.params.section import DETECTORS


def summarize_evaluation(source: Comparison) -> dict[str, Any]:
    metrics_by_model = {
        model_name: {
            "map50": _round_metric(result.test.map50),
            "map50_95": _round_metric(result.test.map50_95),
            "val_map50": _round_metric(result.val.map50),
            "precision": _round_metric(result.test.precision),
            "recall": _round_metric(result.test.recall),
            "specification": "pass" if result.test.meets_specification else "fail",
        }
        for model_name, result in source.models.items()
    }
    return metrics_by_model | {"test_set": source.test_fingerprint}


def summarize_transfer(target: Comparison) -> dict[str, Any]:
    metrics_by_model = {
        model_name: {
            "map50": _round_metric(target.models[model_name].test.map50),
            "control_map50": _round_metric(target.models[model_name + CONTROL_SUFFIX].test.map50),
            "gain": _round_metric(gain),
        }
        for model_name, gain in target.get_transfer_gains().items()
    }
    return metrics_by_model | {"test_set": target.test_fingerprint}


def summarize_release(release: ReleaseResult, verdict: VerdictCard, runtime: str) -> dict[str, Any]:
    return {
        "model": f"{release.model} ({runtime})",
        "threshold": round(verdict.threshold, 4),
        "escape_bound": round(verdict.escape_bound or 1, 4),
        "escapes": _round_metric(release.test_rates.escapes),
        "false_alarms": _round_metric(release.test_rates.false_alarms),
        "auc": _round_metric(release.test_rates.auc),
        "test_set": release.test_fingerprint,
    }


def write_precision_curves(source: Comparison, directory: Path) -> None:
    """Write one CSV file per detector. `dvc plots` requires all of them, so a disabled detector gets only a header."""
    directory.mkdir(parents=True, exist_ok=True)
    for detector_name in DETECTORS:
        curve = source.models[detector_name].test.precision_curve if detector_name in source.models else []
        rows = [f"{recall:.2f},{precision}\n" for recall, precision in zip(RECALL_THRESHOLDS, curve, strict=False)]
        (directory / f"{detector_name}.csv").write_text("".join(["recall,precision\n", *rows]))


def build_comparison_table(comparison: Comparison, dataset_name: str) -> Table:
    headers = ("model", "mAP50 (95%)", "precision", "recall", "parts caught", "false alarms")
    table = Table(*headers, title=f"The {dataset_name}'s test split", box=box.SIMPLE_HEAD, padding=0)
    for model_name, result in comparison.models.items():
        metrics = result.test
        rates = (metrics.precision, metrics.recall, metrics.part_rates.detection_rate, metrics.part_rates.false_alarms)
        table.add_row(model_name, str(metrics.map50 or "not known"), *(format_percent(rate.value) for rate in rates))
    return table


def _round_metric(metric: Estimate | Rate | float | None) -> float | None:
    value = metric.value if isinstance(metric, Estimate | Rate) else metric
    return None if value is None else round(value, 4)
