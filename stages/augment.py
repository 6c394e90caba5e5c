"""Sample seeded augmentations of each image, and draw a grid of examples."""

from castscan.params import Params
from castscan.paths import PreparedPaths
from castscan.stage import run_stage


def main(params: Params, dataset_name: str) -> None:
    from castscan.dataset.prepared import load_labeled_dataset
    from castscan.transforms.augmentation import build_augmentations, save_augmentations
    from castscan.visualization.augmentation_grid import draw_augmentation_grid

    prepared = PreparedPaths(dataset_name)
    dataset = load_labeled_dataset(prepared)
    augmentations = build_augmentations((sample.digest for sample in dataset.samples), params.augment, params.seed)
    save_augmentations(augmentations, prepared.augment)
    draw_augmentation_grid(dataset, augmentations, prepared.augment / "samples.jpg")
    print(
        f"{params.augment.augmentation_count} augmentations of each of {len(augmentations)} images; "
        f"samples in {prepared.augment}"
    )


if __name__ == "__main__":
    run_stage(main)
