"""Fit the anomaly model for an exported detector, and export it."""

from pathlib import Path

from castscan.dataset.manifest import Dataset
from castscan.export.anomaly import export_anomaly_model
from castscan.files import write_atomically, write_json
from castscan.model_card import ModelCard
from castscan.models.common.backbones import resolve_architecture
from castscan.paths import ANOMALY_METADATA_FILENAME
from castscan.training.anomaly.fitting import fit_anomaly_model
from castscan.transforms.augmentation import Augmentations


def write_anomaly_model(
    backbone_name: str, dataset: Dataset, augmentations: Augmentations, card: ModelCard, output_directory: Path
) -> None:
    """`card` is the detector's: the anomaly model receives the same preprocessed pixels."""
    network = fit_anomaly_model(backbone_name, dataset.select_split("train").select_box_labeled(), augmentations, card)
    with write_atomically(output_directory) as temporary_directory:
        write_json(temporary_directory / ANOMALY_METADATA_FILENAME, {"backbone": resolve_architecture(backbone_name)})
        export_anomaly_model(network, card.plan.channels, temporary_directory)
