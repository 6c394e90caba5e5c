"""Generate the synthetic datasets, if `datasets` names them."""

from pathlib import Path

from castscan.params import Params
from castscan.paths import DEMO_DIRECTORY
from castscan.stage import run_stage, skip_stage


def main(params: Params) -> None:
    dataset_directories = {Path(path).resolve() for path in (params.datasets.source, params.datasets.target) if path}
    if not dataset_directories & {(DEMO_DIRECTORY / "source").resolve(), (DEMO_DIRECTORY / "target").resolve()}:
        return skip_stage("`datasets` names no demo data", DEMO_DIRECTORY)

    from castscan.synthetic import write_demo_dataset

    demo = params.demo
    write_demo_dataset(DEMO_DIRECTORY / "source", "source", demo.source_image_count, demo.seed)
    write_demo_dataset(DEMO_DIRECTORY / "target", "target", demo.target_image_count, demo.seed)
    print(
        f"Generated {demo.source_image_count} source and {demo.target_image_count} target images, "
        f"all synthetic, in {DEMO_DIRECTORY}."
    )
    return None


if __name__ == "__main__":
    run_stage(main)
