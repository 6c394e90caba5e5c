"""Text formatting of records. Rows are streamed, so the columns have fixed widths."""

import json
from collections import Counter

from castscan.inspector import Inspector
from castscan.structures.record import Defect, Record
from castscan.text import escape_unprintable

TABLE_HEADER = f"{'VERDICT':<8} {'SCORE':<6} FILE AND DEFECTS"
_INDENT = " " * 18
_MAX_DEFECT_COUNT = 10


def format_json_line(record: Record) -> str:
    return json.dumps(record)


def format_table_row(record: Record) -> str:
    score = "" if record["score"] is None else f"{record['score']:.3f}"
    details = [message for message in (record.get("error"), record.get("reason")) if message]
    if anomaly_region := record.get("suspicion"):
        details.append(f"suspicion {anomaly_region['score']:.3f} at {_format_center(anomaly_region['box'])}")
    details += map(_format_defect, record["defects"][:_MAX_DEFECT_COUNT])
    if (omitted_count := len(record["defects"]) - _MAX_DEFECT_COUNT) > 0:
        details.append(f"and {omitted_count} more, which --jsonl lists")
    lines = [f"{record['verdict']:<8} {score:<6} {record['file']}", *(_INDENT + detail for detail in details)]
    return "\n".join(map(escape_unprintable, lines))  # a file name must not be able to inject a row


def describe_model(inspector: Inspector) -> str:
    card = inspector.card
    synthetic_note = ", trained on synthetic images" if card.synthetic else ""
    anomaly_note = ", with an anomaly model" if card.anomaly_backbone else ""
    summary = f"Model {inspector.model_id}: {card.detector} in {card.runtime}{anomaly_note}{synthetic_note}"
    return f"{summary}; rejects from {card.verdict.threshold:.3g}.\n{card.verdict.statement}"


def format_totals(verdict_counts: Counter[str]) -> str:
    return (
        f"{verdict_counts['pass']} passed, {verdict_counts['reject']} rejected, "
        f"{verdict_counts['error']} not inspected."
    )


def _format_defect(defect: Defect) -> str:
    if "length_mm" in defect:
        size = f"{defect['length_mm']:.1f} x {defect['width_mm']:.1f} mm"
    else:
        size = f"{defect['length']:.1f} x {defect['width']:.1f} px"
    fallback_note = " (the box: no outline found)" if defect["box_stands_in"] else ""
    return f"{defect['class']} {defect['score']:.3f} at {_format_center(defect['box'])}, {size}{fallback_note}"


def _format_center(box: list[float]) -> str:
    x1, y1, x2, y2 = box
    return f"({(x1 + x2) / 2:.0f}, {(y1 + y2) / 2:.0f})"
