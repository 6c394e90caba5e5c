"""The schema of `params.yaml`, with one module per section."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from castscan.params.augment import AugmentParams
from castscan.params.bench import BenchParams
from castscan.params.data import DataParams, DatasetsParams
from castscan.params.demo import DemoParams
from castscan.params.denoise import DenoiseParams
from castscan.params.evaluate import EvaluateParams
from castscan.params.frcnn import FrcnnParams
from castscan.params.measure import MeasureParams
from castscan.params.pinpoint import PinpointParams
from castscan.params.plan import PlanParams
from castscan.params.recipe import Recipe
from castscan.params.release import ReleaseParams
from castscan.params.section import DETECTORS, DetectorName, Section
from castscan.params.split import SplitParams
from castscan.params.train import TrainParams
from castscan.params.transfer import TransferParams
from castscan.params.verdict import LENGTH_KEYS, VerdictParams
from castscan.params.yolov3pan import YoloV3PanParams
from castscan.params.yolov5 import YoloV5Params


class Params(Section):
    castscan: str | None = None
    """The version of castscan that a project runs with. `castscan init` and `castscan upgrade` set it."""
    seed: int = Field(0, ge=0, lt=2**31)
    """The random seed for training."""
    datasets: DatasetsParams = DatasetsParams()
    demo: DemoParams = DemoParams()
    data: DataParams = DataParams()
    denoise: DenoiseParams = DenoiseParams()
    augment: AugmentParams = AugmentParams()
    split: SplitParams = SplitParams()
    plan: PlanParams = PlanParams()
    train: TrainParams = TrainParams()
    pinpoint: PinpointParams = PinpointParams()
    yolov3pan: YoloV3PanParams = YoloV3PanParams()
    frcnn: FrcnnParams = FrcnnParams()
    yolov5: YoloV5Params = YoloV5Params()
    transfer: TransferParams = TransferParams()
    evaluate: EvaluateParams = EvaluateParams()
    verdict: VerdictParams = VerdictParams()
    release: ReleaseParams = ReleaseParams()
    measure: MeasureParams = MeasureParams()
    bench: BenchParams = BenchParams()

    @model_validator(mode="after")
    def _check_mm_per_pixel(self) -> Self:
        for class_name, rule in self.verdict.rules.items():
            for key in LENGTH_KEYS:
                if getattr(rule, f"{key}_mm") and self.measure.mm_per_pixel is None:
                    raise ValueError(f"`verdict.rules.{class_name}.{key}_mm` needs `measure.mm_per_pixel`.")
        return self

    def get_recipe(self, detector: DetectorName) -> Recipe:
        recipe: Recipe = getattr(self, detector)
        return recipe

    def list_release_candidates(self) -> list[DetectorName]:
        """Return the enabled detectors that `release.detector` allows."""
        return [name for name in DETECTORS if self.get_recipe(name).enabled and self.release.detector in (name, "best")]


def load_params(path: Path) -> Params:
    # Imported lazily: inference imports this package for the model card, and does not need the YAML parser.
    from castscan.params.reading import read_yaml, validate_params

    return validate_params(Params, read_yaml(path), str(path))
