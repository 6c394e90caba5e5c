"""The report's charts, rendered as SVG data URIs."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
import PIL.Image
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter
from scipy.ndimage import uniform_filter1d

from castscan.dataset.manifest import Dataset
from castscan.evaluation.bootstrap import Estimate
from castscan.evaluation.confidence_intervals import compute_upper_bound
from castscan.evaluation.part_metrics import PartResult, select_one_image_per_part
from castscan.report.embedding import encode_data_uri
from castscan.text import escape_unprintable

RED, BLUE, TEXT_COLOR, GRAY = "#c0392b", "#1f66a8", "#1d2530", "#5c6773"
COLORS = (BLUE, "#e07b00", "#1a8a5f", "#b8478f", "#6b4fbb", "#8a6d3b", "#2aa3b8", GRAY)
FIGURE_WIDTH = 9.0  # inches, for a full-width chart
MAX_POINT_COUNT = 600
STYLE: Any = {
    "svg.fonttype": "none",  # the browser's fonts then cover any script
    "svg.hashsalt": "castscan",
    "text.parse_math": False,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.axisbelow": True,
    "grid.color": "#e3e6ea",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), TEXT_COLOR),
}


def _render_as_svg[**Arguments](plot: Callable[Arguments, Figure]) -> Callable[Arguments, str]:
    @wraps(plot)
    def render_chart(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        buffer = io.BytesIO()
        with mpl.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            plot(*args, **kwargs).savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
        return encode_data_uri(buffer.getvalue(), "image/svg+xml")

    return render_chart


@_render_as_svg
def plot_error_tradeoff(parts: Sequence[PartResult], threshold: float) -> Figure:
    figure = Figure((FIGURE_WIDTH, 3.1))
    axes = figure.subplots()
    thresholds = np.unique([0, 1, *(part.score for part in parts)])
    for is_defective, label, color in ((True, "Defective parts passed", RED), (False, "Good parts rejected", BLUE)):
        scores = np.sort([part.score for part in parts if bool(part.nonconforming_classes) == is_defective])
        if not len(scores):
            continue
        pass_counts = np.searchsorted(scores, thresholds)
        error_counts = pass_counts if is_defective else len(scores) - pass_counts
        bounds = [compute_upper_bound(count, len(scores)) for count in error_counts]
        axes.step(
            thresholds, error_counts / len(scores), where="pre", color=color, lw=2, label=f"{label}, of {len(scores)}"
        )
        axes.fill_between(thresholds, error_counts / len(scores), bounds, step="pre", color=color, alpha=0.12, lw=0)
    axes.axvline(threshold, color=TEXT_COLOR, ls="--", lw=1.2, label=f"Released threshold, {threshold:.2g}")
    axes.set(xlim=(-0.005, 1), ylim=(-0.02, 1.02), xlabel="Threshold: a part is rejected from this score up")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    figure.legend(loc="outside upper left", ncols=3)
    return figure


@_render_as_svg
def plot_map_intervals(estimates: Mapping[str, Estimate]) -> Figure:
    figure = Figure((FIGURE_WIDTH, 0.6 + 0.27 * len(estimates)))
    axes = figure.subplots()
    for row, estimate in enumerate(estimates.values()):
        axes.plot([estimate.low, estimate.high], [row, row], color=BLUE, alpha=0.35, lw=7, solid_capstyle="butt")
        axes.plot(estimate.value, row, "o", color=BLUE, clip_on=False)
    axes.set_yticks(range(len(estimates)), list(estimates))
    axes.set(xlim=(0, 1), ylim=(len(estimates) - 0.5, -0.5), xlabel="mAP50 on test, with its 95% interval")
    axes.grid(axis="x")
    return figure


@_render_as_svg
def plot_precision_recall(curves: Mapping[str, Sequence[float]]) -> Figure:
    return _plot_curves(curves, "Recall: defects found", "Precision: detections right")


@_render_as_svg
def plot_training_losses(losses: Mapping[str, Sequence[float]]) -> Figure:
    smoothed = {name: uniform_filter1d(loss, len(loss) // 15 + 1, mode="nearest") for name, loss in losses.items()}
    normalized = {name: (loss / loss.max(initial=1e-9)).tolist() for name, loss in smoothed.items()}
    return _plot_curves(normalized, "Training done", "Loss, as a fraction of its highest")


@_render_as_svg
def plot_defect_distribution(dataset: Dataset, mm_per_pixel: float | None) -> Figure:
    """For each class, plot the label centers on a faded image, and a histogram of the label lengths."""
    parts = select_one_image_per_part(dataset).samples
    labels = np.concatenate([part.defects.labels for part in parts])
    boxes = np.concatenate([part.defects.boxes / ((part.width, part.height) * 2) for part in parts])
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    lengths = np.concatenate([part.defects.box_sizes.max(axis=1) for part in parts]).clip(1) * (mm_per_pixel or 1)
    bins = np.geomspace(lengths.min() / 1.1, lengths.max() * 1.1, 17) if len(lengths) else np.array([1, 10])
    background = _read_background(dataset)
    column_count = 3 if len(dataset.classes) in (3, 5, 6) else 4 if len(dataset.classes) <= 8 else 6
    row_count = math.ceil(len(dataset.classes) / column_count)
    height = min(FIGURE_WIDTH / column_count * min(background.height / background.width, 1), 2.3)
    figure = Figure((FIGURE_WIDTH, row_count * (height + 1.5)))
    grid = figure.add_gridspec(2 * row_count, column_count, height_ratios=[height, 0.9] * row_count)
    for label, name in enumerate(dataset.classes):
        row, column = divmod(label, column_count)
        map_axes, histogram_axes = (
            figure.add_subplot(grid[2 * row, column]),
            figure.add_subplot(grid[2 * row + 1, column]),
        )
        map_axes.imshow(background, cmap="gray", vmin=0, vmax=255, alpha=0.55, interpolation="none")
        points = centers[labels == label][:MAX_POINT_COUNT] * background.size - 0.5
        map_axes.scatter(
            points[:, 0], points[:, 1], s=16 if len(points) < 150 else 7, color=RED, edgecolors="white", lw=0.4
        )
        map_axes.set_title(f"{_truncate_name(name)} ({(labels == label).sum()})")
        map_axes.set_axis_off()
        histogram_axes.hist(lengths[labels == label], bins.tolist(), color=BLUE, rwidth=0.88)
        _format_length_axis(histogram_axes, bins[-1] / bins[0], "mm" if mm_per_pixel else "pixels")
    return figure


def _plot_curves(curves: Mapping[str, Sequence[float]], x_label: str, y_label: str) -> Figure:
    """Each curve has fractions at equal intervals from 0 to 1. The line styles distinguish them in grayscale."""
    nonempty_curves = {name: curve for name, curve in curves.items() if curve}
    figure = Figure((FIGURE_WIDTH / 2, 2.8 + 0.2 * math.ceil(len(nonempty_curves) / 2)))
    axes = figure.subplots()
    lines = [
        axes.plot(np.linspace(0, 1, len(curve)), curve, color=color, ls=line_style)[0]
        for curve, color, line_style in zip(
            nonempty_curves.values(), cycle(COLORS), cycle(("-", "--", "-.")), strict=False
        )
    ]
    axes.set(xlim=(0, 1), ylim=(0, 1.03), xlabel=x_label, ylabel=y_label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid()
    figure.legend(lines, [_truncate_name(name) for name in nonempty_curves], loc="outside upper center", ncols=2)
    return figure


def _read_background(dataset: Dataset) -> PIL.Image.Image:
    sample = min(dataset.samples, key=lambda sample: len(sample.defects) + sample.has_image_level_label)
    image = PIL.Image.fromarray(dataset.read_image(sample, scale=min(256 / sample.width, 1), gray=True).pixels)
    image.thumbnail((200, 200))
    return image


def _format_length_axis(axes: Axes, range_ratio: float, unit: str) -> None:
    axes.set(xscale="log", xlabel=f"Length, {unit}")
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if range_ratio < 40 else (1, 3) if range_ratio < 400 else (1,))
    )
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))


def _truncate_name(name: str) -> str:
    return escape_unprintable(name if len(name) <= 24 else name[:23] + "…")
