"""Train one detector on one dataset, from deriving the plan to writing the model directory."""

import csv
import hashlib
import logging
import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cv2
import torch

from castscan.cpu import get_cpu_count
from castscan.dataset.manifest import Dataset
from castscan.files import write_atomically, write_json
from castscan.inference.input_validation.validator import MAX_FIT_IMAGE_COUNT, fit_input_validator
from castscan.model_card import ModelCard
from castscan.model_card.plan import Plan
from castscan.models import build_detector
from castscan.models.common.backbones import resolve_architecture
from castscan.models.common.weights import save_weights
from castscan.params import Params
from castscan.params.denoise import FilterName
from castscan.params.plan import PlanParams
from castscan.params.recipe import Recipe
from castscan.params.section import DetectorName
from castscan.tracking import track_run
from castscan.training.checkpoint import Checkpoint, compute_training_fingerprint
from castscan.training.crop_sampler import CropSampler
from castscan.training.hardware import launch_fabric, select_precision
from castscan.training.image_cache import ImageCache
from castscan.training.initialization import (
    hash_initial_weights,
    load_initial_weights,
    read_initial_plan,
    resolve_weights_path,
)
from castscan.training.plan import derive_plan, format_plan
from castscan.training.trainer import Trainer
from castscan.transforms.augmentation import Augmentations
from castscan.transforms.preprocessing import read_image_for_plan

logger = logging.getLogger(__name__)


def train_model(
    detector_name: DetectorName,
    dataset: Dataset,
    augmentations: Augmentations,
    filter_name: FilterName,
    params: Params,
    model_directory: Path,
    log_directory: Path,
    run_name: str | None = None,
) -> None:
    """Write the model to `model_directory`, and its loss curve and timing to `log_directory`."""
    start_time = time.perf_counter()
    recipe, fabric = params.get_recipe(detector_name), launch_fabric(params.train)
    train_dataset = dataset.select_split("train").select_box_labeled()
    val_dataset = dataset.select_split("val").select_box_labeled() if _uses_val_loss(recipe) else None
    weights_path = resolve_weights_path(recipe.initial_weights)
    plan = derive_plan(
        train_dataset,
        fill_architecture_params(params.plan, read_initial_plan(weights_path, detector_name)),
        detector_name,
    )
    settings = recipe.model_dump(mode="json")
    if fabric.is_global_zero:
        logger.info(format_plan(plan, train_dataset.classes))
    torch.manual_seed(params.seed)
    detector = build_detector(detector_name, len(train_dataset.classes), plan, settings)
    thread_count = _get_thread_count(params.train.device_count)
    torch.set_num_threads(thread_count)
    cv2.setNumThreads(1)  # OpenCV's threads would contend with torch's

    hardware = {
        "device": fabric.device.type,
        "precision": select_precision(params.train),
        "processes": fabric.world_size,
    }
    run_config = {
        "detector": detector_name,
        "seed": params.seed,
        "filter": filter_name,
        "plan": plan.model_dump(),
        detector_name: settings,
    }
    data_fingerprint = train_dataset.compute_fingerprint()
    data_inputs = [
        train_dataset.classes,
        data_fingerprint,
        val_dataset and val_dataset.compute_fingerprint(),
        _hash_augmentations(augmentations, train_dataset),
    ]
    weight_digests = hash_initial_weights(weights_path, settings.get("backbone"))
    fingerprint = compute_training_fingerprint(
        detector_name, run_config, hardware, thread_count, data_inputs, weight_digests
    )
    checkpoint = Checkpoint(run_name or model_directory.name, fingerprint)
    checkpoint_state = fabric.broadcast(checkpoint.load_state() if fabric.is_global_zero else None)
    if checkpoint_state and "timing" in checkpoint_state:
        logger.info("Reusing the last training run, which had the same data, parameters and code (%s)", checkpoint.path)
        detector.load_state_dict(checkpoint_state["detector"])
    else:
        with ExitStack() as stack:
            run = None
            if fabric.is_global_zero:
                run = stack.enter_context(track_run(run_name or detector_name, run_config | hardware, data_fingerprint))
            train_sampler = CropSampler(
                train_dataset, augmentations, plan, ImageCache(train_dataset, plan, filter_name)
            )
            val_sampler = (
                CropSampler(val_dataset, {}, plan, ImageCache(val_dataset, plan, filter_name)) if val_dataset else None
            )
            load_initial_weights(detector, recipe.initial_weights, weights_path)
            log_metrics = run.log_metrics if run else lambda step, metrics: None
            trainer = Trainer(
                fabric, detector, recipe, train_sampler, val_sampler, params.seed, checkpoint, log_metrics
            )
            detector, trainer_state = trainer.fit(checkpoint_state), trainer.state
            resumed_seconds = checkpoint_state["trainer_state"]["elapsed_seconds"] if checkpoint_state else 0
            timing = hardware | {
                "seconds": round(resumed_seconds + time.perf_counter() - start_time, 1),
                "steps": trainer_state.global_step,
                "step_ms": round(1000 * trainer_state.elapsed_seconds / trainer_state.global_step, 1),
                "loading_share": round(trainer_state.loading_seconds / trainer_state.elapsed_seconds, 3),
            }
            checkpoint_state = {
                "detector": detector.state_dict(),
                "loss_curve": trainer_state.loss_curve,
                "timing": timing,
            }
            if fabric.is_global_zero:
                checkpoint.save_state(checkpoint_state)
    if fabric.is_global_zero:
        card = _build_model_card(detector_name, settings, train_dataset, data_fingerprint, plan, filter_name)
        with write_atomically(model_directory) as temporary_directory:
            temporary_directory.mkdir()
            save_weights(detector, temporary_directory)
            card.save(temporary_directory)
        _write_logs(log_directory, checkpoint_state["loss_curve"], checkpoint_state["timing"])
    fabric.barrier()


def fill_architecture_params(plan_params: PlanParams, source_plan: Plan | None) -> PlanParams:
    """Fill unset architecture fields of `plan_params` from `source_plan`, so that all the source's weights match."""
    if source_plan is None:
        return plan_params
    architecture_fields = ("stride", "depth", "channels")
    return plan_params.model_copy(
        update={name: getattr(plan_params, name) or getattr(source_plan, name) for name in architecture_fields}
    )


def _get_thread_count(process_count: int) -> int:
    """Return OMP_NUM_THREADS if it is set, and otherwise the CPU count per process."""
    requested_count = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(requested_count) if requested_count.isdigit() else get_cpu_count() // process_count)


def _uses_val_loss(recipe: Recipe) -> bool:
    return any((phase.schedule or recipe.schedule) == "plateau" for phase in recipe.phases)


def _hash_augmentations(augmentations: Augmentations, train_dataset: Dataset) -> str:
    hasher = hashlib.sha256()
    for sample in train_dataset.samples:
        hasher.update(sample.digest.encode())
        if sample.digest in augmentations:
            hasher.update(augmentations[sample.digest].tobytes())
    return hasher.hexdigest()


def _build_model_card(
    detector_name: DetectorName,
    settings: dict[str, Any],
    train_dataset: Dataset,
    data_fingerprint: str,
    plan: Plan,
    filter_name: FilterName,
) -> ModelCard:
    # A model directory must not contain paths from the training machine. `settings` has params.yaml's keys.
    portable_settings = {key: value for key, value in settings.items() if key != "start"}
    if "backbone" in portable_settings:
        portable_settings["backbone"] = resolve_architecture(portable_settings["backbone"])
    strided_samples = train_dataset.samples[:: -(-len(train_dataset.samples) // MAX_FIT_IMAGE_COUNT)]
    images = (read_image_for_plan(train_dataset.get_path(sample), plan) for sample in strided_samples)
    return ModelCard(
        detector=detector_name,
        settings=portable_settings,
        classes=list(train_dataset.classes),
        filter=filter_name,
        plan=plan,
        data_fingerprint=data_fingerprint,
        synthetic=train_dataset.is_synthetic,
        input_validator=fit_input_validator(images, plan),
    )


def _write_logs(log_directory: Path, loss_curve: list[dict[str, float]], timing: dict[str, Any]) -> None:
    write_json(log_directory / "timing.json", timing)
    with write_atomically(log_directory / "curve.csv") as temporary_path, temporary_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["step", "loss", "rate"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(loss_curve)
