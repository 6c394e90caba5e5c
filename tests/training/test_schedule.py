import pytest

from castscan.params.recipe import Recipe
from castscan.training.schedule import ResolvedPhase, compute_lr_factor


@pytest.mark.parametrize(("step", "expected_factor"), [(9, 0.5), (19, 1), (600, 1), (800, 0.52), (1000, 0.02)])
def test_late_schedule_holds_peak_learning_rate_before_linear_decay(step, expected_factor):
    phase = ResolvedPhase(1000, 10, 4, 0.1, "late", None)
    assert compute_lr_factor(Recipe(warmup_steps=20), phase, step, 0) == pytest.approx(expected_factor)
