"""Load the outputs of the data stages for training."""

from castscan.dataset.manifest import Dataset
from castscan.dataset.prepared import load_prepared_dataset
from castscan.params.denoise import FilterName
from castscan.paths import PreparedPaths
from castscan.transforms.augmentation import Augmentations, read_augmentations
from castscan.transforms.denoise import read_selected_filter


def load_training_inputs(prepared: PreparedPaths) -> tuple[Dataset, Augmentations, FilterName]:
    return load_prepared_dataset(prepared), read_augmentations(prepared.split), read_selected_filter(prepared.denoise)
