import numpy as np
import pytest
from scipy import stats

from castscan.errors import CastscanError
from castscan.evaluation.confidence_intervals import Rate, format_percent
from castscan.release.thresholds import THRESHOLD_MARGIN, calibrate_threshold

SCORE_DISTRIBUTIONS = {
    "left-skewed": stats.beta(5, 1.5),
    "uniform": stats.uniform(),
    "narrow": stats.norm(0.35, 0.04),
    "bimodal": stats.beta(0.7, 0.5),
}


@pytest.mark.parametrize("part_count", [10, 20, 60, 200])
@pytest.mark.parametrize("distribution", SCORE_DISTRIBUTIONS.values(), ids=SCORE_DISTRIBUTIONS)
def test_escape_bound_has_95_percent_coverage(distribution, part_count):
    cards = [calibrate_threshold(val.tolist(), 0.05) for val in distribution.rvs((1000, part_count), random_state=0)]
    true_rates = distribution.cdf([card.threshold for card in cards])
    assert np.mean(true_rates <= [card.escape_bound for card in cards]) >= 0.95
    assert (cards[0].escape_bound <= 0.05) == (part_count >= 59)


def test_small_sample_sets_threshold_below_min_score_and_reports_missing_parts():
    card = calibrate_threshold(np.linspace(0.4, 0.9, 14).tolist(), 0.05)
    assert card.threshold == pytest.approx(0.4 * THRESHOLD_MARGIN)
    assert card.escape_bound == pytest.approx(1 - 0.05 ** (1 / 14))
    assert card.missing_part_count == 59 - 14
    assert "19%" in card.statement
    assert "45 more" in card.statement


@pytest.mark.parametrize(("part_count", "escape_count"), [(59, 0), (92, 0), (93, 1), (200, 4)])
def test_large_sample_allows_max_escape_count_within_bound(part_count, escape_count):
    scores = np.geomspace(1e-6, 1, part_count)
    card = calibrate_threshold(scores[::-1].tolist(), 0.05)
    assert (scores < card.threshold).sum() == escape_count
    assert stats.binom.cdf(escape_count, part_count, 0.05) <= 0.05 < stats.binom.cdf(escape_count + 1, part_count, 0.05)
    assert card.missing_part_count == 0


def test_defective_part_with_zero_score_sets_zero_threshold():
    card = calibrate_threshold([0, 0.9, 0.9], 0.05)
    assert card.threshold == 0
    assert "Every part is rejected" in card.statement


def test_calibration_requires_defective_parts():
    with pytest.raises(CastscanError, match="no defective part"):
        calibrate_threshold([], 0.05)


@pytest.mark.parametrize(("count", "total"), [(0, 14), (1, 22), (7, 9), (5, 5)])
def test_rate_bounds_match_clopper_pearson(count, total):
    expected, rate = stats.binomtest(count, total).proportion_ci(0.9), Rate(count=count, total=total)
    assert (rate.lower_bound, rate.upper_bound) == pytest.approx((expected.low, expected.high))


def test_format_percent_keeps_decimal_near_0_and_100():
    assert [format_percent(fraction) for fraction in (0, 0.004, 0.05, 0.193, 0.996, 1, None)] == [
        *("0%", "0.4%", "5%", "19%", "99.6%", "100%", "not known")
    ]
