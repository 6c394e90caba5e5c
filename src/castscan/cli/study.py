"""`castscan study`."""

from typing import Annotated

import typer


def run_study(
    study_name: Annotated[str, typer.Argument(metavar="NAME", help="filters, augmentation, pan or transfer.")],
    detector: Annotated[
        str | None, typer.Option(help="yolov3pan, frcnn, yolov5 or pinpoint. Default: the released detector.")
    ] = None,
    seed_count: Annotated[int, typer.Option("--seeds", min=1, max=20, help="The number of trainings per arm.")] = 1,
) -> None:
    """Repeat a published study on this project's images, as DVC experiments, and print its table."""
    from castscan.cli.project import require_training_extra

    require_training_extra()
    from castscan.params import load_params
    from castscan.project.git import find_project_root
    from castscan.project.studies import experiments
    from castscan.project.studies.arms import PUBLISHED_CLAIMS, arms_of
    from castscan.project.studies.table import study_table

    project_root = find_project_root()
    params = load_params(project_root / "params.yaml")
    runs = experiments.run_study(
        project_root, study_name, arms_of(study_name, params, detector), range(params.seed, params.seed + seed_count)
    )
    print(f"Published: {PUBLISHED_CLAIMS[study_name]}\n\n{study_table(runs)}\n")
    print("The intervals cover the choice of test parts. Training varies too, as the seeds show; --seeds adds more.")
