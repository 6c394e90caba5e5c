"""Render the report's Jinja templates."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from castscan.dataset.conversion.labels import CONTACT_SHEET_FILE
from castscan.evaluation.confidence_intervals import format_percent
from castscan.evaluation.part_metrics import get_group_id
from castscan.evaluation.results import CONTROL_SUFFIX
from castscan.files import write_atomically
from castscan.params.evaluate import EvaluateParams
from castscan.paths import PreparedPaths
from castscan.report import charts, error_analysis, summary
from castscan.report.data import ReportData
from castscan.report.embedding import encode_image_file
from castscan.report.gallery import DETECTION_COLOR, LABEL_COLOR, render_case
from castscan.text import format_count


def write_report(data: ReportData, params: EvaluateParams, path: Path) -> None:
    environment = Environment(
        loader=PackageLoader("castscan.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": format_percent,
        "duration": summary.format_duration,
        "pluralize": format_count,
        "decimal": lambda value, digit_count=2: "–" if value is None else f"{value:.{digit_count}f}",
        "group_id": get_group_id,
    }
    environment.globals |= {
        "report": data,
        "release": data.release,
        "verdict": data.card.verdict,
        "params": params,
        "summary": summary,
        "charts": charts,
        "error_analysis": error_analysis,
        "render_case": render_case,
        "encode_image_file": encode_image_file,
        "PreparedPaths": PreparedPaths,
        "CONTACT_SHEET_FILE": CONTACT_SHEET_FILE,
        "CONTROL_SUFFIX": CONTROL_SUFFIX,
        "colors": {"label": LABEL_COLOR, "detection": DETECTION_COLOR},
        "requirements": summary.evaluate_requirements(
            data.release, data.card.verdict, params, data.seconds_per_image.get("release")
        ),
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(environment.get_template("index.html").render(), encoding="utf-8")
