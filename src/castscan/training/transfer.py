"""Fine-tune a source model on the target dataset, and train a control as long from the recipe's initial weights."""

from pathlib import Path

from castscan.dataset.manifest import Dataset
from castscan.dataset.names import resolve_class_keys
from castscan.model_card import ModelCard
from castscan.params import Params
from castscan.params.denoise import FilterName
from castscan.params.recipe import Recipe
from castscan.params.section import DetectorName
from castscan.training.job import fill_architecture_params, train_model
from castscan.transforms.augmentation import Augmentations


def run_transfer(
    detector_name: DetectorName,
    source_model_directory: Path,
    target_dataset: Dataset,
    augmentations: Augmentations,
    filter_name: FilterName,
    params: Params,
    output_directory: Path,
    log_directory: Path,
) -> None:
    """Write the models NAME and NAME-control to `output_directory`. They differ only in their initial weights."""
    recipe = _scale_schedule(params.get_recipe(detector_name), params.transfer.schedule_fraction)
    plan_params = fill_architecture_params(params.plan, ModelCard.read(source_model_directory).plan)
    # `plan.class_weights` names the source's classes, which the target need not have.
    class_weights = resolve_class_keys(plan_params.class_weights, target_dataset.classes)
    target_class_weights = {name: weight for name, weight in class_weights.items() if name in target_dataset.classes}
    plan_params = plan_params.model_copy(update={"class_weights": target_class_weights})
    if params.transfer.scale:
        plan_params = plan_params.model_copy(update={"scale": params.transfer.scale, "crop_size": None})
    for model_name, initial_weights in (
        (detector_name, source_model_directory.as_posix()),
        (f"{detector_name}-control", recipe.initial_weights),
    ):
        run_recipe = recipe.model_copy(update={"initial_weights": initial_weights})
        run_params = params.model_copy(update={detector_name: run_recipe, "plan": plan_params})
        train_model(
            detector_name,
            target_dataset,
            augmentations,
            filter_name,
            run_params,
            output_directory / model_name,
            log_directory / model_name,
            f"transfer-{model_name}",
        )


def _scale_schedule(recipe: Recipe, fraction: float) -> Recipe:
    def scale_count(count: int | None) -> int | None:
        return count and max(1, round(count * fraction))

    phases = [phase.model_copy(update={"epochs": scale_count(phase.epochs)}) for phase in recipe.phases]
    return recipe.model_copy(
        update={"steps": scale_count(recipe.steps), "epochs": scale_count(recipe.epochs), "phases": phases}
    )
