"""Stop the pipeline before any training if the `release` stage would fail after it."""

from castscan.files import write_json
from castscan.params import Params
from castscan.paths import PREFLIGHT_PATH, PreparedPaths
from castscan.stage import run_stage


def main(params: Params) -> None:
    from castscan.dataset.prepared import load_prepared_dataset
    from castscan.release.preflight import check_release

    dataset_name = params.datasets.release_dataset_name
    candidates = check_release(params, load_prepared_dataset(PreparedPaths(dataset_name)))
    backbone_name = params.verdict.active_anomaly_backbone
    write_json(PREFLIGHT_PATH, {"dataset": dataset_name, "detectors": candidates, "anomaly_backbone": backbone_name})
    print(f"The release will be {' or '.join(candidates)}, for the {dataset_name}.")


if __name__ == "__main__":
    run_stage(main)
