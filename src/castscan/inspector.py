"""The single code path from an image to its record: decode_image, predict_image, decide_verdict, build_record."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from castscan.decision.verdict import Decision, decide_verdict
from castscan.errors import CastscanError
from castscan.images import Image, ImageError, convert_array_to_image
from castscan.inference.anomaly import AnomalyModel
from castscan.inference.detection.multiscale import MultiScaleInference
from castscan.inference.detection.tiling import Network
from castscan.inference.frames import Frame, ImageSource, capture_frame, map_frames
from castscan.inference.input_validation.validator import InputValidator
from castscan.inference.prediction import LazyPrediction
from castscan.model_card import ModelCard
from castscan.structures.defects import Defects
from castscan.structures.part_id import normalize_part_id
from castscan.structures.prediction import SCORE_FLOOR
from castscan.structures.record import Defect, Record, build_error_record
from castscan.transforms.preprocessing import read_image_for_plan

logger = logging.getLogger(__name__)


class Inspection(NamedTuple):
    """A record, with the metadata that a station needs to store it."""

    record: Record
    """Includes the defects that are listed by default, even if `min_score` is higher."""
    min_score: float | None = None
    path: str | None = None
    pixel_digest: str | None = None
    error: Exception | None = None

    def get_reported_record(self) -> Record:
        """Return the record without the defects that score below `min_score`."""
        defects = [defect for defect in self.record["defects"] if defect["score"] >= (self.min_score or 0)]
        return self.record | {"defects": defects}


class Inspector:
    """A loaded model. Thread-safe."""

    def __init__(
        self,
        card: ModelCard,
        network: Network,
        model_id: str | None = None,
        device: str = "cpu",
        anomaly_model: AnomalyModel | None = None,
    ) -> None:
        # The threshold is valid only with the anomaly model that it was calibrated with.
        if bool(card.anomaly_backbone) != bool(anomaly_model):
            raise ValueError(
                f"anomaly_model is {anomaly_model!r}, but card.anomaly_backbone is {card.anomaly_backbone!r}; "
                "set both or neither."
            )
        self.card = card
        self.device = device
        self.network = network
        self.anomaly_model = anomaly_model
        self.model_id = model_id or hashlib.sha256(card.model_dump_json().encode()).hexdigest()[:12]
        self._input_validator = InputValidator(card.input_validator)

    def inspect(
        self, image: ImageSource, min_score: float | None = None, *, name: str | None = None, part_id: str | None = None
    ) -> Record:
        """Return the record of a path, encoded bytes, or a gray or RGB array. An unreadable image's verdict is `error`.

        `min_score` affects only which defects are listed: by default those from 0.3, or else a reject's causes.
        """
        return self.inspect_frame(capture_frame(image, name), min_score, part_id).record

    def inspect_all(
        self, images: Iterable[ImageSource], min_score: float | None = None, part_id: str | None = None
    ) -> Iterator[Record]:
        """Yield the records in the order of `images`, overlapping decoding with inference."""
        return map_frames(lambda frame: self.inspect_frame(frame, min_score, part_id).record, images)

    def inspect_frame(
        self, frame: Frame, min_score: float | None, part_id: str | None = None, *, for_station: bool = False
    ) -> Inspection:
        """Never raises. With `for_station`, also hash the pixels, and list at least the default defects."""
        digest = hashlib.sha256(frame.content).hexdigest() if isinstance(frame.content, bytes) else None
        normalized_id = None
        try:
            normalized_id = normalize_part_id(None if part_id is None else str(part_id))
            image = self.decode_image(frame)
            prediction = self.predict_image(image)
            decision = decide_verdict(prediction, self.card.verdict)
            defects = prediction.list_defects(_select_min_score(min_score, decision, for_station))
            pixel_digest = _hash_pixels(image) if for_station or not digest else None
        except Exception as error:  # no exception from one image, MemoryError included, may stop the following ones
            cause = _describe_error(error, frame.name)
            record = build_error_record(frame.name, cause, self.model_id, digest, normalized_id)
            return Inspection(record, path=frame.path, error=error)
        record = self.build_record(frame.name, image, decision, defects, digest or pixel_digest, normalized_id)
        return Inspection(record, min_score, frame.path, pixel_digest)

    def decode_image(self, frame: Frame) -> Image:
        """Decode `frame` at only the resolution and channels that this model uses."""
        match frame.content:
            case Image() as image:
                return image
            case ImageError() as error:
                raise error
            case bytes() as content:
                try:
                    return read_image_for_plan(content, self.card.plan)
                except ImageError as error:
                    raise type(error)(error.reason, frame.name) from error
            case pixels:
                return convert_array_to_image(pixels, self.card.plan.pixel_range)

    def predict_image(self, image: Image) -> LazyPrediction:
        """Run the detector, the input validator and the anomaly model."""
        inference = MultiScaleInference(self.network, image, self.card)
        validation = self._input_validator.validate_image(image)
        anomaly_region = None
        if self.anomaly_model and not validation.failure_reason:
            anomaly_region = self.anomaly_model.find_anomaly(inference.pixels)
            anomaly_region["box"] = np.multiply(anomaly_region["box"], inference.box_scale).round().tolist()
        return LazyPrediction(image, self.card, inference, validation, anomaly_region)

    def build_record(
        self,
        name: str,
        image: Image,
        decision: Decision,
        defects: list[Defect],
        digest: str | None,
        part_id: str | None,
    ) -> Record:
        record = Record(
            file=name,
            verdict=decision.verdict,
            score=decision.score,
            defects=defects,
            width=image.width,
            height=image.height,
            sha256=digest,
            model=self.model_id,
        )
        if decision.anomaly_region:
            record["suspicion"] = decision.anomaly_region
        if decision.failure_reason:
            record["reason"] = decision.failure_reason
        if part_id is not None:
            record["part_id"] = part_id
        return record

    def detect_defects(self, image: ImageSource, min_score: float = SCORE_FLOOR) -> Defects:
        """Run only the detector. Return its detections by descending score, in pixels of the upright image."""
        inference = MultiScaleInference(self.network, self.decode_image(capture_frame(image)), self.card)
        return inference.get_detections(min_score)

    def replace_card(self, **updates: object) -> Inspector:
        """Return an inspector with the same networks, and with `updates` applied to the card's fields."""
        return Inspector(self.card.model_copy(update=updates), self.network, None, self.device, self.anomaly_model)


def _select_min_score(requested: float | None, decision: Decision, for_station: bool) -> float:
    if requested is None:
        return decision.min_listed_score
    return min(requested, decision.min_listed_score) if for_station else requested


def _describe_error(error: Exception, name: str) -> str:
    """Return the record's `error`, and log an exception that is not caused by the input."""
    if isinstance(error, CastscanError):
        return error.reason if isinstance(error, ImageError) else str(error)
    cause = "out of memory" if isinstance(error, MemoryError) else f"internal error: {error!r}"
    logger.error("%r was not inspected: %s", name, cause, exc_info=not isinstance(error, MemoryError))
    return cause


def _hash_pixels(image: Image) -> str:
    return hashlib.sha256(np.ascontiguousarray(image.pixels).data).hexdigest()
