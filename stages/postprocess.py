"""Segment and measure the defects that the release detects on its test split, and score the segmentations."""

from castscan.files import write_json
from castscan.params import Params
from castscan.paths import METRICS_DIRECTORY, RELEASE_DIRECTORY, RESULTS_DIRECTORY, PreparedPaths
from castscan.stage import run_stage


def main(params: Params) -> None:
    from castscan.dataset.prepared import load_prepared_dataset
    from castscan.loading import load
    from castscan.release.postprocess import archive_defects, score_dataset_segmentations, summarize_scores

    release_dataset_name = params.datasets.release_dataset_name
    datasets = {
        name: load_prepared_dataset(PreparedPaths(name)) for name in dict.fromkeys(["source", release_dataset_name])
    }
    inspector, output_directory = load(RELEASE_DIRECTORY), RESULTS_DIRECTORY / "postprocess"
    archive_defects(inspector, datasets[release_dataset_name].select_split("test"), output_directory)
    scores = score_dataset_segmentations(datasets, release_dataset_name, inspector.card)
    write_json(output_directory / "outlines.json", scores)
    write_json(METRICS_DIRECTORY / "outlines.json", summarize_scores(scores))


if __name__ == "__main__":
    run_stage(main)
