"""A study's results as a Markdown table."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from castscan.errors import CastscanError
from castscan.evaluation.bootstrap import Estimate, build_estimate
from castscan.evaluation.scorecard import ScoredModel


def study_table(runs: Mapping[str, Sequence[ScoredModel]], *, paired: bool = True) -> str:
    """Format one row per arm, from its test scores for each seed, with the first arm as the baseline.

    `paired` means that the arms share their test images, and therefore their bootstrap resamples.
    """
    baseline = next(iter(runs))
    baseline_values, baseline_resamples = _aggregate_seeds(runs[baseline])
    if not paired:
        baseline_resamples = np.roll(baseline_resamples, 1)
    rows = [["arm", "test mAP50 (95% interval)", "each seed", f"against {baseline}", "clear?"], ["---"] * 5]
    for name, scores in runs.items():
        values, resamples = _aggregate_seeds(scores)
        row = [
            name,
            _format_estimate(build_estimate(values.mean(), resamples)),
            " ".join(f"{value:.3f}" for value in values),
            "",
            "",
        ]
        if name != baseline:
            difference = build_estimate(values.mean() - baseline_values.mean(), resamples - baseline_resamples)
            row[3:] = _format_estimate(difference, "+"), "yes" if difference.excludes_zero else "no"
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in rows)


def _aggregate_seeds(scores: Sequence[ScoredModel]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    values = [score.metrics.map50.value for score in scores if score.metrics.map50]
    if len(values) < len(scores):
        raise CastscanError("The test split has no labeled defect, so there is no mAP to compare.")
    return np.array(values), np.mean([score.resampled_map50 for score in scores], axis=0)


def _format_estimate(estimate: Estimate, sign: str = "") -> str:
    return f"{estimate.value:{sign}.3f} ({estimate.low:{sign}.3f} to {estimate.high:{sign}.3f})"
