"""Benchmark the release and each detector on the devices that `bench.devices` lists."""

from castscan.files import write_json
from castscan.model_card import CARD_FILENAME
from castscan.params import Params
from castscan.params.section import DETECTORS
from castscan.paths import MODELS_DIRECTORY, RESULTS_DIRECTORY, UNCALIBRATED_DIRECTORY, PreparedPaths
from castscan.stage import run_stage


def main(params: Params) -> None:
    from castscan.benchmark.devices import BenchmarkTarget, benchmark_devices
    from castscan.dataset.prepared import load_prepared_dataset

    source_dataset = load_prepared_dataset(PreparedPaths("source"))
    release_dataset = load_prepared_dataset(PreparedPaths(params.datasets.release_dataset_name))
    # The release has the same networks, and timing it would repeat this stage for each new threshold.
    targets = {"release": BenchmarkTarget.from_dataset(UNCALIBRATED_DIRECTORY, release_dataset)} | {
        name: BenchmarkTarget.from_dataset(MODELS_DIRECTORY / name, source_dataset) for name in DETECTORS
    }
    results = benchmark_devices(
        {name: target for name, target in targets.items() if (target.model_directory / CARD_FILENAME).is_file()},
        params.bench,
    )
    median_sample = sorted(release_dataset.samples, key=lambda sample: sample.width * sample.height)[
        len(release_dataset.samples) // 2
    ]
    write_json(
        RESULTS_DIRECTORY / "device_bench/bench.json",
        {"photo": {"width": median_sample.width, "height": median_sample.height}} | results,
    )


if __name__ == "__main__":
    run_stage(main)
