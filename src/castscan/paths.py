"""A project's paths, relative to its root. `dvc.yaml` names the same paths."""

from dataclasses import dataclass
from pathlib import Path

DEMO_DIRECTORY = Path("data/demo")
MODELS_DIRECTORY = Path("models")
TRANSFER_DIRECTORY = MODELS_DIRECTORY / "transfer"
EXPORT_DIRECTORY = MODELS_DIRECTORY / "export"
ANOMALY_DIRECTORY = MODELS_DIRECTORY / "anomaly"
UNCALIBRATED_DIRECTORY = MODELS_DIRECTORY / "uncalibrated"
RELEASE_DIRECTORY = MODELS_DIRECTORY / "release"
METRICS_DIRECTORY = Path("metrics")
TRAINING_LOGS_DIRECTORY = METRICS_DIRECTORY / "training"
RESULTS_DIRECTORY = Path("results")
REPORTS_DIRECTORY = Path("reports")
PREFLIGHT_PATH = RESULTS_DIRECTORY / "check_release.json"
SELECTED_MODEL_PATH = RESULTS_DIRECTORY / "export.json"
ANOMALY_METADATA_FILENAME = "anomaly.json"
SKIP_MARKER_FILENAME = "skipped.json"


@dataclass(frozen=True)
class PreparedPaths:
    """The data stages' output directories for one dataset, `source` or `target`."""

    dataset_name: str
    base_directory: Path = Path("data/prepared")

    @property
    def root(self) -> Path:
        return self.base_directory / self.dataset_name

    @property
    def ingest(self) -> Path:
        return self.root / "ingest"

    @property
    def denoise(self) -> Path:
        return self.root / "denoise"

    @property
    def labels(self) -> Path:
        return self.root / "labels"

    @property
    def augment(self) -> Path:
        return self.root / "augment"

    @property
    def split(self) -> Path:
        return self.root / "split"


def is_skipped(directory: Path) -> bool:
    return (directory / SKIP_MARKER_FILENAME).exists()
