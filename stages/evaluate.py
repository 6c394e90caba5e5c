"""Score every trained model on the val and test splits."""

from castscan.files import write_json
from castscan.params import Params
from castscan.paths import METRICS_DIRECTORY, PreparedPaths
from castscan.stage import run_stage


def main(params: Params) -> None:
    import rich

    from castscan.dataset.prepared import load_prepared_dataset
    from castscan.evaluation import summary_metrics
    from castscan.evaluation.comparison import compare_models, find_trained_models
    from castscan.evaluation.results import EVALUATION_DIRECTORY, Comparison
    from castscan.loading import load

    def evaluate_dataset(dataset_name: str) -> Comparison:
        models = {model_name: load(directory) for model_name, directory in find_trained_models(dataset_name).items()}
        comparison = compare_models(
            models,
            load_prepared_dataset(PreparedPaths(dataset_name)),
            dataset_name,
            params.evaluate,
            EVALUATION_DIRECTORY,
        )
        rich.print(summary_metrics.build_comparison_table(comparison, dataset_name))
        return comparison

    source_comparison = evaluate_dataset("source")
    write_json(METRICS_DIRECTORY / "evaluate.json", summary_metrics.summarize_evaluation(source_comparison))
    summary_metrics.write_precision_curves(source_comparison, METRICS_DIRECTORY / "plots")
    write_json(
        METRICS_DIRECTORY / "transfer.json",
        summary_metrics.summarize_transfer(evaluate_dataset("target")) if params.datasets.target else {},
    )


if __name__ == "__main__":
    run_stage(main)
