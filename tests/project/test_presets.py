"""Each preset follows its published method, checked on small images for a few steps."""

import csv
import logging
import pickle
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support.painted_dataset import IMAGE_SIZE, PLAN, create_painted_dataset, load_preset_params, train_detector

from castscan.errors import CastscanError
from castscan.loading import load
from castscan.models import build_detector
from castscan.models.frcnn.compatibility import allow_detectron2_import
from castscan.models.yolov5 import isolate_ultralytics_import
from castscan.params import Params
from castscan.project.create import build_project_params
from castscan.structures.defects import Defects


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return create_painted_dataset(tmp_path, ["train", "train", "val"])


def has_changed(initial_state, final_state, *prefixes):
    """Return whether any parameter or buffer whose key starts with one of `prefixes` differs."""
    keys = [key for key in initial_state if key.startswith(prefixes)]
    assert keys
    return any(not torch.equal(initial_state[key], final_state[key]) for key in keys)


def parse_loaded_weight_counts(caplog):
    return tuple(map(int, re.search(r"Loaded (\d+) of (\d+) weights", caplog.text).groups()))


@pytest.mark.parametrize(
    ("preset", "expected_detectors"), [("turbocharger", {"yolov3pan"}), ("diecast", {"frcnn", "yolov5"})]
)
def test_init_applies_preset(preset, expected_detectors):
    params = Params.model_validate(build_project_params(["source", "target"], preset, []))
    assert {
        name for name in ("yolov3pan", "frcnn", "yolov5", "pinpoint") if params.get_recipe(name).enabled
    } <= expected_detectors
    assert params.plan.use_whole_images


class TestTurbocharger:
    def make_params(self, **overrides):
        return load_preset_params("turbocharger", plan={"window": IMAGE_SIZE}, yolov3pan=overrides)

    def test_backbone_changes_only_when_unfrozen(self, dataset, tmp_path):
        frozen_phase, unfrozen_phase = (
            phase.model_dump() | {"epochs": 1, "batch": 2} for phase in self.make_params().yolov3pan.phases
        )
        settings = self.make_params(width=0.125).yolov3pan.model_dump()
        initial_state = build_detector("yolov3pan", 2, PLAN, settings).state_dict()
        save_file(initial_state, tmp_path / "initial.safetensors")
        for phases, expect_backbone_change in (([frozen_phase], False), ([frozen_phase, unfrozen_phase], True)):
            params = self.make_params(width=0.125, start="initial.safetensors", phases=phases)
            final_state = load_file(
                train_detector("yolov3pan", dataset, params, tmp_path / "model") / "weights.safetensors"
            )
            assert has_changed(initial_state, final_state, "backbone.") == expect_backbone_change
            assert all(
                has_changed(initial_state, final_state, prefix) for prefix in ("top_down.", "bottom_up.", "heads.")
            )

    def test_plateau_decays_learning_rate_then_stops_early(self, dataset, tmp_path):
        # The val image is a training image without its annotations, so training increases the val loss.
        val_sample = replace(dataset.samples[0], defects=Defects.from_arrays(), split="val")
        dataset = replace(dataset, samples=(*dataset.samples[:2], val_sample))
        frozen_phase, unfrozen_phase = (phase.model_dump() for phase in self.make_params().yolov3pan.phases)
        small_network = {"backbone": "test_resnet", "width": 0.125, "start": "random"}
        phases = [frozen_phase | {"batch": 2}, unfrozen_phase | {"rate": 1e-2}]  # high enough to overfit quickly
        train_detector("yolov3pan", dataset, self.make_params(**small_network, phases=phases), tmp_path / "model")
        with (tmp_path / "model-logs/curve.csv").open() as file:
            learning_rates = [float(row["rate"]) for row in csv.DictReader(file)]
        assert learning_rates[:6] == [1e-3] * 5 + [1e-2]
        # An epoch is one step here. The last 15 did not improve, and every third divided the learning rate by 10.
        assert len(learning_rates) < 100
        assert learning_rates[-15:] == pytest.approx(
            [learning_rates[-15] / 10 ** (epoch // 3) for epoch in range(15)], rel=1e-3, abs=0
        )

    def test_backbone_has_pretrained_timm_weights(self):
        assert self.make_params().yolov3pan.backbone in timm.list_pretrained("darknet53*")


@pytest.fixture(scope="module")
def zoo_model():
    """The model zoo's detector, built from its own config, with random weights scaled like trained ones."""
    with allow_detectron2_import():
        import detectron2
        from detectron2.config import get_cfg
        from detectron2.modeling import build_model

    config = get_cfg()
    config_directory = Path(detectron2.__file__).with_name("model_zoo") / "configs"
    config.merge_from_file(config_directory / "COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml")
    config.MODEL.DEVICE, config.MODEL.ROI_HEADS.SCORE_THRESH_TEST = "cpu", 0.0
    torch.manual_seed(0)
    model = build_model(config).eval()
    for key, weight in model.state_dict().items():
        if key.endswith(("conv3.norm.weight", "stem.conv1.norm.weight")):
            weight *= 0.02
    return model


@pytest.fixture(scope="module")
def zoo_checkpoint(zoo_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("zoo") / "model_final.pkl"
    arrays = {key: weight.numpy() for key, weight in zoo_model.state_dict().items()}
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, protocol=4))
    return path


class TestDiecastFasterRcnn:
    group_prefixes = {
        "backbone": "network.backbone.bottom_up.",
        "neck": "network.backbone.fpn_",
        "proposals": "network.proposal_generator.",
        "box_head": "network.roi_heads.box_head.",
    }

    @pytest.mark.parametrize("phase_index", range(4))
    def test_alternating_phase_updates_only_trainable_groups(
        self, phase_index, zoo_model, zoo_checkpoint, dataset, tmp_path, caplog
    ):
        caplog.set_level(logging.INFO, "castscan")
        phase = load_preset_params("diecast").frcnn.phases[phase_index]
        params = load_preset_params(
            "diecast", frcnn={"start": str(zoo_checkpoint), "epochs": 1, "phases": [phase.model_dump()]}
        )
        final_state = load_file(train_detector("frcnn", dataset, params, tmp_path / "model") / "weights.safetensors")
        initial_state = {f"network.{key}": weight for key, weight in zoo_model.state_dict().items()}
        assert {
            group for group, prefix in self.group_prefixes.items() if has_changed(initial_state, final_state, prefix)
        } == set(phase.trainable_groups)
        assert ("proposals" in phase.trainable_groups) != ("box_head" in phase.trainable_groups)
        # All except the weights and biases of the class and box predictors, which are shaped for 80 classes.
        assert parse_loaded_weight_counts(caplog) == (len(initial_state) - 4, len(initial_state))
        if phase_index == 3:
            assert load(tmp_path / "model").card.classes == ["pit", "bump"]

    def test_checkpoint_predictions_match_detectron2(self, zoo_model, tmp_path):
        from detectron2.checkpoint import DetectionCheckpointer

        DetectionCheckpointer(zoo_model, str(tmp_path)).save("model_final", iteration=9)
        detector = build_detector("frcnn", 80, PLAN, load_preset_params("diecast").frcnn.model_dump()).eval()
        detector.load_state_dict(detector.read_checkpoint(tmp_path / "model_final.pth"))
        pixels = torch.rand(1, 3, IMAGE_SIZE, 96) * 255
        with torch.no_grad():
            [boxes], [scores] = detector(pixels)
            [expected] = zoo_model.inference([{"image": pixels[0].flip(0)}], do_postprocess=False)
        top_index, label = divmod(int(scores.argmax()), 80)
        assert label == expected.pred_classes[0]
        torch.testing.assert_close(scores[top_index, label], expected.scores[0])
        torch.testing.assert_close(
            boxes[top_index].clamp(min=0).minimum(torch.tensor([96, IMAGE_SIZE] * 2)), expected.pred_boxes.tensor[0]
        )

    def test_initial_weights_url_matches_model_zoo(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "pkg_resources", ModuleType("pkg_resources"))  # no longer in setuptools
        with allow_detectron2_import():
            from detectron2 import model_zoo
        assert load_preset_params("diecast").frcnn.initial_weights == model_zoo.get_checkpoint_url(
            "COCO-Detection/faster_rcnn_R_50_FPN_3x.yaml"
        )

    def test_missing_checkpoint_error_suggests_working_fallback(self, zoo_model, dataset, tmp_path):
        with pytest.raises(CastscanError, match=r"backbone: resnet50\.a1_in1k"):
            train_detector("frcnn", dataset, load_preset_params("diecast", frcnn={"start": None}), tmp_path / "model")
        overrides = {"start": "random", "backbone": "test_resnet", "epochs": 1, "phases": [{}]}
        params = load_preset_params("diecast", frcnn=overrides)
        assert load(train_detector("frcnn", dataset, params, tmp_path / "model")).card.detector == "frcnn"


@pytest.fixture(scope="module")
def coco_model():
    with isolate_ultralytics_import():
        from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    return DetectionModel("yolov5s.yaml", verbose=False).half().float().eval()


@pytest.fixture(scope="module")
def coco_checkpoint(coco_model, tmp_path_factory):
    """A checkpoint in the format of ultralytics' trainer: the entire module, pickled in half precision."""
    path = tmp_path_factory.mktemp("coco") / "yolov5su.pt"
    torch.save({"epoch": -1, "model": coco_model.half(), "ema": None, "train_args": {"imgsz": 640}}, path)
    coco_model.float()
    return path


class TestDiecastYoloV5:
    def test_trains_from_checkpoint_with_different_classes(
        self, coco_model, coco_checkpoint, dataset, tmp_path, caplog
    ):
        caplog.set_level(logging.INFO, "castscan")
        params = load_preset_params("diecast", yolov5={"start": str(coco_checkpoint), "epochs": 2})
        final_state = load_file(train_detector("yolov5", dataset, params, tmp_path / "model") / "weights.safetensors")
        initial_state = {f"network.{key}": weight for key, weight in coco_model.state_dict().items()}
        # All except the weight and bias of the last classification layer, at three scales.
        assert parse_loaded_weight_counts(caplog) == (len(initial_state) - 6, len(initial_state))
        assert has_changed(initial_state, final_state, "network.model.0.conv.")
        assert has_changed(initial_state, final_state, "network.model.24.cv2.")

    def test_checkpoint_predictions_match_ultralytics(self, coco_model, coco_checkpoint):
        detector = build_detector("yolov5", 80, PLAN, load_preset_params("diecast").yolov5.model_dump()).eval()
        detector.load_state_dict(detector.read_checkpoint(coco_checkpoint))
        pixels = torch.rand(1, 3, IMAGE_SIZE, 96) * 255
        with torch.no_grad():
            boxes, scores = detector(pixels)
            centers, sizes, expected_scores = coco_model(pixels / 255)[0].transpose(1, 2).split([2, 2, 80], 2)
        torch.testing.assert_close(boxes, torch.cat([centers - sizes / 2, centers + sizes / 2], 2))
        torch.testing.assert_close(scores, expected_scores, rtol=1e-5, atol=0)

    def test_checkpoint_path_is_not_rewritten(self, coco_checkpoint, tmp_path):
        # ultralytics would strip the quote, and read the other file.
        path = shutil.copyfile(coco_checkpoint, tmp_path / "Jo's.pt")
        (tmp_path / "Jos.pt").write_text("other weights")
        assert build_detector("yolov5", 80, PLAN, load_preset_params("diecast").yolov5.model_dump()).read_checkpoint(
            path
        )

    def test_initial_weights_url_matches_ultralytics_assets(self):
        with isolate_ultralytics_import():
            from ultralytics.utils.downloads import GITHUB_ASSETS_NAMES, GITHUB_ASSETS_REPO

        url = load_preset_params("diecast").yolov5.initial_weights
        assert f"/{GITHUB_ASSETS_REPO}/releases/download/" in url and Path(url).name in GITHUB_ASSETS_NAMES

    def test_random_initialization_must_be_explicit(self, dataset, tmp_path):
        with pytest.raises(CastscanError, match=r"no ImageNet weights.*yolov5su\.pt"):
            train_detector("yolov5", dataset, load_preset_params("diecast", yolov5={"start": None}), tmp_path / "model")
