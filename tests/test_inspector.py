import hashlib
import json

import numpy as np
import PIL.Image
import pytest
from pydantic import TypeAdapter
from support.spot_model import DEFECT_BOX, PLAN, detect_blobs, draw_part, encode_image, make_inspector

from castscan.decision.scoring import compute_part_score
from castscan.images import convert_array_to_image
from castscan.inference.input_validation.validator import fit_input_validator
from castscan.model_card.verdict import AcceptanceRule, VerdictCard
from castscan.structures.prediction import to_detections
from castscan.structures.record import Record


def test_path_bytes_and_array_give_same_result(tmp_path):
    pixels = draw_part(DEFECT_BOX)
    (path := tmp_path / "part.png").write_bytes(encode_image(pixels))
    first, *others = map(
        make_inspector().inspect, (path, str(path), path.read_bytes(), pixels, np.dstack([pixels] * 3))
    )
    assert (first["file"], first["verdict"]) == (str(path), "reject")
    assert first["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert [(defect["class"], defect["box"]) for defect in first["defects"]] == [("hole", list(DEFECT_BOX))]
    assert all((other["score"], other["defects"]) == (first["score"], first["defects"]) for other in others)
    assert TypeAdapter(Record).validate_json(json.dumps(first, allow_nan=False), strict=True) == first


def test_boxes_use_upright_full_size_coordinates():
    box = (320, 64, 400, 160)
    exif = PIL.Image.Exif()
    exif[274] = 6
    rotated_jpeg = encode_image(np.rot90(draw_part(box, size=(640, 320))), "JPEG", exif=exif, quality=95)
    record = make_inspector(plan=PLAN.model_copy(update={"scale": 0.25})).inspect(rotated_jpeg)
    assert (record["width"], record["height"]) == (640, 320)
    assert record["defects"][0]["box"] == pytest.approx(box, abs=4)


@pytest.mark.parametrize("intensity", [10, 75])
@pytest.mark.parametrize("rules", [{}, {"hole": AcceptanceRule(ignore_below=30, length_error=1)}])
def test_min_score_affects_only_reported_defects(intensity, rules):
    inspector = make_inspector(verdict=VerdictCard(rules=rules))
    unfiltered, filtered = (
        inspector.inspect(draw_part(DEFECT_BOX, intensity=intensity), min_score) for min_score in (0, 1)
    )
    assert (len(unfiltered.pop("defects")), len(filtered.pop("defects"))) == (1, 0)
    assert unfiltered == filtered
    assert filtered["verdict"] == ("reject" if intensity == 10 and not rules else "pass")


def test_reject_reports_cause_below_default_min_score():
    record = make_inspector(verdict=VerdictCard(threshold=0.05)).inspect(draw_part(DEFECT_BOX, intensity=75))
    assert record["verdict"] == "reject"
    assert 0.05 < record["defects"][0]["score"] < 0.3


@pytest.mark.parametrize("max_count", [0, 1, 2, 4])
def test_low_part_score_matches_exhaustive_decoding_with_one_forward_pass(max_count):
    pixels, calls = draw_part(), []
    for left, intensity in ((5, 70), (25, 84), (45, 88), (65, 89)):
        pixels[10:20, left : left + 10] = intensity
    verdict = VerdictCard(
        threshold=0.002, rules={"hole": AcceptanceRule(max_count=max_count, max_length=30, length_error=1)}
    )
    inspector = make_inspector(lambda image: calls.append(image) or detect_blobs(image), verdict=verdict)
    record = inspector.inspect(pixels)
    assert (record["verdict"], len(calls)) == ("pass" if max_count == 4 else "reject", 1)
    assert record["score"] == pytest.approx([*inspector.detect_defects(pixels).scores.tolist(), 0][max_count])


@pytest.mark.parametrize("max_score", [0.9, 0.25, 0.02])
def test_score_of_many_candidates_matches_exhaustive_decoding(max_score):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 70, (1, 2000, 2))
    corners[0, :400] = 30  # the top candidates are duplicates of one defect
    scores = max_score * np.geomspace(1, 0.001, 2000).reshape(1, -1, 1)
    outputs = np.float32(np.dstack([corners, corners + 8])), np.float32(scores)
    inspector = make_inspector(lambda _: outputs)
    detections = to_detections(inspector.detect_defects(draw_part()), ["hole"])
    assert inspector.inspect(draw_part())["score"] == compute_part_score(detections, inspector.card.verdict) > max_score


def test_high_baseline_class_does_not_displace_lower_score_of_other_class():
    corners = np.mgrid[0:80:10, 0:80:10].reshape(2, 1, -1).transpose(1, 2, 0)
    scores = np.zeros((1, 64, 2), np.float32)
    scores[0, 1:, 0], scores[0, 0, 1] = np.linspace(0.3, 0.32, 63), 0.25
    outputs = np.float32(np.dstack([corners, corners + 8])), scores
    verdict = VerdictCard(threshold=0.25, baseline_scores={"chip": 0.9})
    assert make_inspector(lambda _: outputs, ("chip", "hole"), verdict).inspect(draw_part())["verdict"] == "reject"


def test_validation_failure_rejects_and_reports_defects():
    inspector = make_inspector(
        input_validator=fit_input_validator([convert_array_to_image(draw_part(seed=seed)) for seed in range(30)], PLAN)
    )
    assert inspector.inspect(draw_part(seed=3))["verdict"] == "pass"
    normal, defective = (inspector.inspect(draw_part(*boxes, size=(128, 128))) for boxes in ((), (DEFECT_BOX,)))
    assert (normal["verdict"], bool(normal["reason"]), len(defective["defects"])) == ("reject", True, 1)


def test_unreadable_images_yield_error_records_in_order(tmp_path):
    unreadable = [
        tmp_path / "missing.jpg",
        tmp_path,
        b"",
        encode_image(draw_part(), "JPEG")[:-200],
        np.zeros((2, 2, 7)),
        None,
        [[1, 2], [3]],
    ]
    records = list(make_inspector().inspect_all([draw_part(), *unreadable, draw_part(DEFECT_BOX)]))
    assert [record["verdict"] for record in records] == ["pass", *["error"] * len(unreadable), "reject"]
    assert all(record["error"] for record in records[1:-1])


@pytest.mark.parametrize("seed", range(20))
def test_extra_candidate_never_lowers_image_score(seed):
    rng = np.random.default_rng(seed)
    corners = np.mgrid[0:80:16, 0:80:16].reshape(2, 1, -1).transpose(1, 2, 0)
    boxes, scores = np.float32(np.dstack([corners, corners + 8])), np.zeros((1, 25, 2), np.float32)
    inspector = make_inspector(
        lambda _: (boxes, scores), ("chip", "hole"), VerdictCard(baseline_scores={"chip": 0.9, "hole": 0.05})
    )
    part_scores = []
    for index in range(25):
        scores[0, index, int(rng.random() < 0.2)] = rng.uniform(0.1, 0.5)
        part_scores.append(inspector.inspect(draw_part())["score"])
    assert part_scores == sorted(part_scores)


@pytest.mark.parametrize("output_index", [0, 1], ids=["boxes", "scores"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_non_finite_network_output_yields_error_record(output_index, value):
    outputs = detect_blobs(draw_part(DEFECT_BOX)[None, ..., None])
    outputs[output_index][0, 0, 0] = value
    assert "NaN or infinity" in make_inspector(lambda _: outputs).inspect(draw_part(DEFECT_BOX))["error"]


@pytest.mark.parametrize("source_type", ["array", "bytearray", "memoryview", "path"])
def test_inspect_all_copies_frame_before_buffer_reuse(tmp_path, source_type):
    def capture_frames():
        array, content, path = draw_part(), bytearray(encode_image(draw_part(), "BMP")), tmp_path / "latest.bmp"
        for index in range(20):
            array[:] = draw_part(*[DEFECT_BOX] * (index % 2))
            content[:] = encode_image(array, "BMP")
            path.write_bytes(content)
            yield {"array": array, "bytearray": content, "memoryview": memoryview(content), "path": path}[source_type]

    assert [record["verdict"] for record in make_inspector().inspect_all(capture_frames())] == ["pass", "reject"] * 10


def test_inspect_all_yields_finished_records_before_iterator_raises():
    def capture_frames():
        yield from (draw_part(), draw_part(DEFECT_BOX))
        raise ConnectionError

    verdicts = []
    with pytest.raises(ConnectionError):
        verdicts.extend(record["verdict"] for record in make_inspector().inspect_all(capture_frames()))
    assert verdicts == ["pass", "reject"]
