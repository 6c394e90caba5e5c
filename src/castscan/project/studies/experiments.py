"""Run a study's arms through DVC's experiment queue, and read each one's `evaluate` results."""

import json
import subprocess
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import numpy as np
from dvc.api import read
from dvc.exceptions import DvcException

from castscan.errors import CastscanError
from castscan.evaluation.results import EVALUATION_DIRECTORY, Comparison
from castscan.evaluation.scorecard import ScoredModel
from castscan.project.studies.arms import Arm


def run_study(
    project_root: Path, study: str, arms: Sequence[Arm], seeds: Sequence[int]
) -> dict[str, list[ScoredModel]]:
    """Return each arm's test scores. The workspace is not modified, and DVC's run cache skips finished trainings."""
    # Names include a timestamp because uncommitted labels or parameters may have changed since the last run.
    prefix = f"{study}-{datetime.now():%m%d-%H%M%S}"
    experiment_names: dict[str, list[str]] = {arm.name: [] for arm in arms}
    for seed in seeds:
        for arm in arms:
            canonical_arm = next(other for other in arms if other.changes == arm.changes)
            name = f"{prefix}-{canonical_arm.name}-seed{seed}"
            experiment_names[arm.name].append(name)
            if canonical_arm is arm:
                overrides = arm.changes | {"seed": seed}
                options = [f"--set-param=++{key}={json.dumps(value)}" for key, value in overrides.items()]
                _run_dvc(project_root, "exp", "run", "evaluate", "--queue", "--name", name, *options)
    _run_dvc(project_root, "exp", "run", "--run-all")
    return {
        arm.name: [_read_test_score(project_root, name, arm) for name in experiment_names[arm.name]] for arm in arms
    }


def _run_dvc(project_root: Path, *arguments: str) -> None:
    # Progress goes to stderr, so that stdout contains only the table.
    if subprocess.run([sys.executable, "-m", "dvc", *arguments], cwd=project_root, stdout=sys.__stderr__).returncode:
        raise CastscanError(f"`dvc {' '.join(arguments[:6])}` failed; its message is above.")


def _read_test_score(project_root: Path, experiment_name: str, arm: Arm) -> ScoredModel:
    try:
        comparison_json = read(
            (EVALUATION_DIRECTORY / f"{arm.dataset}.json").as_posix(), repo=str(project_root), rev=experiment_name
        )
    except (DvcException, OSError) as error:
        raise CastscanError(
            f"The experiment {experiment_name} has no result. `dvc queue status` shows whether it is still running, "
            f"and `dvc queue logs {experiment_name}` why it stopped. Rerunning the study skips finished trainings."
        ) from error
    result = Comparison.model_validate_json(comparison_json).models[arm.model]
    return ScoredModel(result.test, np.array(result.test_resamples, np.float64))
