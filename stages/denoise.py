"""Compare the denoising filters on a dataset's images, and save the selected one."""

from castscan.params import Params
from castscan.paths import PreparedPaths
from castscan.stage import run_stage


def main(params: Params, dataset_name: str) -> None:
    from castscan.dataset.prepared import list_ingested_images, read_pixel_range
    from castscan.evaluation.filter_comparison import compare_filters

    prepared = PreparedPaths(dataset_name)
    compare_filters(list_ingested_images(prepared), params.denoise, prepared.denoise, read_pixel_range(prepared))


if __name__ == "__main__":
    run_stage(main)
