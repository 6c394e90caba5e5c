"""The schema of `model.json`: the metadata needed to run a model directory's weights.

A model's id hashes the serialized card, so the aliases and the field order must not change.
"""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from castscan.errors import CastscanError
from castscan.files import compute_file_digest, write_json
from castscan.model_card.fields import declare_format_2_field
from castscan.model_card.input_validator import InputValidatorCard
from castscan.model_card.plan import Plan
from castscan.model_card.segmentation import SegmentationCard
from castscan.model_card.verdict import VerdictCard
from castscan.params.denoise import FilterName
from castscan.params.section import DetectorName, Section
from castscan.paths import SKIP_MARKER_FILENAME, is_skipped

FORMAT_VERSION = 2
CARD_FILENAME = "model.json"
TORCH_WEIGHTS_FILENAME = "weights.safetensors"
ONNX_FILENAME = "model.onnx"
OPENVINO_FILENAME = "model.xml"
ANOMALY_MODEL_FILENAME = "referee.onnx"

type Runtime = Literal["torch", "onnx", "openvino", "openvino-int8"]

WEIGHTS_FILENAMES: dict[Runtime, tuple[str, ...]] = {
    "torch": (TORCH_WEIGHTS_FILENAME,),
    "onnx": (ONNX_FILENAME,),
    "openvino": (OPENVINO_FILENAME, "model.bin"),
    "openvino-int8": (OPENVINO_FILENAME, "model.bin"),
}


class ModelCard(Section):
    format_version: int = Field(FORMAT_VERSION, ge=1)
    detector: DetectorName
    settings: dict[str, Any]
    """The detector's section of `params.yaml`, from which its network is rebuilt."""
    runtime: Runtime = "torch"
    classes: list[str] = Field(min_length=1)
    filter: FilterName
    plan: Plan
    data_fingerprint: str
    synthetic: bool = False
    """Whether the training images are synthetic."""
    verdict: VerdictCard = VerdictCard()
    anomaly_backbone: str | None = Field(None, alias="referee")
    """The vision transformer of the anomaly model, which contributes half of a part's score."""
    input_validator: InputValidatorCard | None = Field(None, alias="guard")
    segmentation: SegmentationCard = Field(SegmentationCard(), alias="outlines")
    evaluated_formats: list[dict[str, Any]] = Field([], alias="forms_tried")
    """The export formats that `release` evaluated, with their val mAP50."""
    files: dict[str, str] | None = declare_format_2_field()
    """The SHA-256 of each other file of the model."""
    checksum: str | None = declare_format_2_field()
    """The SHA-256 of all other values of the card."""

    @model_validator(mode="after")
    def _check_class_names(self) -> Self:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError(f"classes has a duplicate name: {self.classes}")
        referenced_classes = {
            *self.verdict.rules,
            *self.verdict.baseline_scores,
            *self.segmentation.methods,
            *self.segmentation.weights,
        }
        if unknown_classes := sorted(referenced_classes.difference(self.classes)):
            raise ValueError(f"verdict or outlines refers to {unknown_classes}, which are not in classes")
        return self

    @property
    def runtime_files(self) -> tuple[str, ...]:
        """The files that inference reads, other than the card."""
        return WEIGHTS_FILENAMES[self.runtime] + ((ANOMALY_MODEL_FILENAME,) if self.anomaly_backbone else ())

    def save(self, model_directory: Path) -> None:
        """Write the card in the current format. Call this last: it records the checksums of the model's files."""
        filenames = sorted(
            name for name in {TORCH_WEIGHTS_FILENAME, *self.runtime_files} if (model_directory / name).is_file()
        )
        files = {name: compute_file_digest(model_directory / name) for name in filenames}
        card = self.model_copy(update={"format_version": FORMAT_VERSION, "files": files})
        content = card.model_dump(mode="json", exclude={"checksum"})
        write_json(model_directory / CARD_FILENAME, content | {"checksum": _compute_checksum(content)})

    @classmethod
    def read(cls, model_directory: Path) -> Self:
        path = model_directory / CARD_FILENAME
        if is_skipped(model_directory):
            raise CastscanError(
                f"{model_directory} holds no model: its stage was skipped "
                f"(see {model_directory / SKIP_MARKER_FILENAME})."
            )
        if not path.is_file():
            raise CastscanError(
                f"{model_directory} is not a model directory: it has no {CARD_FILENAME}. Run `dvc repro` or `dvc pull`."
            )
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise CastscanError(
                    f"{path} has format {content['format_version']}, and this castscan reads up to "
                    f"{FORMAT_VERSION}. Upgrade castscan."
                )
            card = cls.model_validate(content, by_name=False)
        except ValidationError as error:
            messages = (
                f"{'.'.join(map(str, detail['loc'])) or 'card'}: {detail['msg']}" for detail in error.errors()[:5]
            )
            raise build_damage_error(path, "; ".join(messages)) from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise build_damage_error(path, f"it is not a model card ({error!r})") from error
        has_checksum = card.format_version > 1 or card.checksum is not None or card.files is not None
        if has_checksum and content.pop("checksum", None) != _compute_checksum(content):
            raise CastscanError(
                f"{path} was edited or is damaged: its values don't match its checksum, so its escape rate no longer "
                "holds. Fetch the model again. To change a setting, edit params.yaml and run `dvc repro`."
            )
        return card

    def verify_file(self, model_directory: Path, filename: str) -> str:
        """Check one of the model's files against the card, and return its SHA-256. Format 1 has no checksums."""
        if not (model_directory / filename).is_file():
            raise CastscanError(
                f"{model_directory} has a {CARD_FILENAME} but no {filename}. "
                "Run `dvc pull`, or copy the whole directory."
            )
        digest = compute_file_digest(model_directory / filename)
        if self.files is not None and digest != self.files.get(filename):
            raise build_damage_error(model_directory / filename, f"its SHA-256 is not the one in {CARD_FILENAME}")
        return digest


def build_damage_error(path: Path, cause: str) -> CastscanError:
    return CastscanError(f"{path} is damaged: {cause}. Fetch or train the model again.")


def _compute_checksum(content: dict[str, Any]) -> str:
    """Hash the parsed values, so that indentation, key order and line endings don't matter."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
