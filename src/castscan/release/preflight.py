"""Check the preconditions of the `release` stage before training starts."""

import logging

from castscan.dataset.manifest import Dataset
from castscan.errors import CastscanError
from castscan.evaluation.acceptance import convert_rules_to_pixels, get_nonconforming_classes
from castscan.params import Params
from castscan.params.section import DetectorName
from castscan.release.thresholds import require_defective_parts

logger = logging.getLogger(__name__)


def check_release(params: Params, dataset: Dataset) -> list[DetectorName]:
    """Return the detectors that `release` will select from. `dataset` is the one that the release is for."""
    candidates = _list_candidates(params)
    val = dataset.select_split("val")
    rules = convert_rules_to_pixels(params.verdict.rules, val.classes, params.measure.mm_per_pixel)
    require_defective_parts(sum(bool(get_nonconforming_classes(sample, val.classes, rules)) for sample in val.samples))
    if backbone_name := params.verdict.active_anomaly_backbone:
        from castscan.models.anomaly import AnomalyNetwork

        AnomalyNetwork(backbone_name, channel_count=1)  # downloads the weights
    elif params.verdict.anomaly_backbone:
        logger.warning(
            "verdict.referee is ignored: the anomaly model cannot distinguish the defects that verdict.rules accept "
            "from others."
        )
    return candidates


def _list_candidates(params: Params) -> list[DetectorName]:
    requested_detector, candidates = params.release.detector, params.list_release_candidates()
    if not candidates:
        cause = (
            "every detector is disabled" if requested_detector == "best" else f"{requested_detector}.enabled is false"
        )
        raise CastscanError(
            f"params.yaml: release.detector is {requested_detector}, but {cause}. Enable the detector to release, or "
            "specify another. To train and evaluate without a release, run `dvc repro evaluate`."
        )
    if not params.datasets.target:
        return candidates
    if transfer_candidates := [name for name in candidates if name in params.transfer.detectors]:
        return transfer_candidates
    raise CastscanError(
        f"params.yaml: release.detector is {requested_detector}, but with datasets.target set, only a transferred "
        f"model is released. Add {' or '.join(candidates)} to transfer.detectors, or delete datasets.target."
    )
