import shutil
import sys

import pytest
import yaml
from support.projects import REPOSITORY_ROOT, Project, read_documented_commands, read_files, run_shell

from castscan.errors import CastscanError
from castscan.params import Params, load_params
from castscan.project.create import build_project_params, create_project
from castscan.project.settings import list_preset_names


def test_init_commits_project_with_dataset_copy(initialized_project, demo_image_directory):
    assert initialized_project.run("git status --porcelain") == ""
    assert read_files(initialized_project.path / "data/raw/source") == read_files(demo_image_directory)
    params = load_params(initialized_project.path / "params.yaml")
    assert (params.datasets.source, params.datasets.target, params.pinpoint.steps) == ("data/raw/source", None, 12)
    assert "# the random seed for training" in (initialized_project.path / "params.yaml").read_text()


def test_project_stages_depend_on_version_instead_of_source(initialized_project):
    assert read_files(initialized_project.path / "stages") == {
        path.relative_to(REPOSITORY_ROOT / "stages"): path.read_bytes()
        for path in (REPOSITORY_ROOT / "stages").glob("*.py")
    }
    text = (initialized_project.path / "dvc.yaml").read_text()
    assert "src" not in text
    for name, stage in yaml.safe_load(text)["stages"].items():
        assert stage.get("do", stage)["params"][0] == ({"params.yaml": None} if name == "report" else "castscan")


def test_init_without_git_identity_prints_next_steps(tmp_path, demo_image_directory):
    no_identity = {
        f"GIT_{role}_{attribute}": None for role in ("AUTHOR", "COMMITTER") for attribute in ("NAME", "EMAIL")
    }
    require_identity = {"GIT_CONFIG_COUNT": 1, "GIT_CONFIG_KEY_0": "user.useConfigOnly", "GIT_CONFIG_VALUE_0": "true"}
    output = run_shell(
        f"{REPOSITORY_ROOT}/run castscan init 'my parts' --data '{demo_image_directory}' "
        f"--target '{demo_image_directory}'",
        tmp_path,
        **no_identity,
        **require_identity,
    )
    assert "edit the images and labels in my parts/data/raw/source" in output
    assert f"cd 'my parts'\n    {(REPOSITORY_ROOT / 'run').resolve()} dvc repro\n" in output
    assert "user.name" in output
    assert "ingest@target" in run_shell(
        f"cd 'my parts'; git log -1; {REPOSITORY_ROOT}/run dvc stage list --name-only", tmp_path
    )


def test_remote_works_under_non_ascii_path(tmp_path, demo_image_directory):
    run_shell(
        f"castscan init Jörg/铸件 --data '{demo_image_directory}'; cd Jörg/铸件; dvc push; git clone . ../b", tmp_path
    )
    run_shell("dvc pull data/raw/source.dvc", tmp_path / "Jörg/b")
    assert read_files(tmp_path / "Jörg/b/data/raw/source") == read_files(demo_image_directory)


@pytest.mark.parametrize("preset", list_preset_names())
def test_override_takes_precedence_over_preset(preset):
    params = Params.model_validate(
        build_project_params(["source"], preset, ["pinpoint.steps = 7", "data.rename={a: b}"])
    )
    assert (params.pinpoint.steps, params.data.class_mapping) == (7, {"a": "b"})


def test_transfer_detectors_include_release_detector():
    assert build_project_params([], None, ["release.detector=yolov5"])["transfer"]["detectors"] == ["yolov5"]


def test_user_dataset_defaults_to_quick_preset():
    assert build_project_params(["source"], None, []) == build_project_params(["source"], "quick", [])


def test_frcnn_is_disabled_without_detectron2(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "detectron2", None)
    monkeypatch.setattr("logging.Logger.warning", lambda _, text, *values: warnings.append(text % values))
    warnings = []
    params = build_project_params([], None, ["release.detector=frcnn"])
    assert (params["frcnn"]["enabled"], params["release"]["detector"]) == (False, "best")
    assert "castscan install-detectron2" in warnings[0]


@pytest.mark.parametrize(
    ("dataset_path", "options", "expected_message"),
    [
        ("absent", {}, "does not exist"),
        ("empty", {}, "contains no files"),
        ("labels/a.xml", {}, "is a file"),
        (".", {}, "inside the dataset"),
        ("labels", {"preset": "fast"}, "quick, thorough"),
        ("labels", {"overrides": ["pinpoint.step=5"]}, "Did you mean `pinpoint.steps`"),
        ("labels", {"overrides": ["pinpoint.steps"]}, "KEY=VALUE"),
        ("labels", {"overrides": ["seed.x=1"]}, "expected an integer"),
    ],
)
def test_failed_init_leaves_no_files(tmp_path, dataset_path, options, expected_message):
    for name in ("empty", "labels"):
        (tmp_path / name).mkdir()
    (tmp_path / "labels/a.xml").write_text("<annotation/>")
    with pytest.raises(CastscanError, match=expected_message):
        create_project(tmp_path / "new", {"source": tmp_path / dataset_path}, **options)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.xml", "empty", "labels"]


def test_non_empty_directory_is_not_modified(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CastscanError, match="not an empty directory"):
        create_project(tmp_path, {})
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_version_mismatch_stops_pipeline_until_upgrade(initialized_project, tmp_path):
    project = initialized_project.copy_to(tmp_path)
    original_stage_files = read_files(project.path / "stages")
    project.run("sed -i 's/^castscan: [^ ]*/castscan: 0.0.1/' params.yaml; echo '# old' >> stages/train.py")
    assert "run `castscan upgrade`" in project.run("dvc repro", expect_success=False)
    assert "Commit these first" in project.run("castscan upgrade", expect_success=False)
    project.run("git commit --quiet --all --message Old")
    project.run_documented_commands("Upgrade castscan")
    assert read_files(project.path / "stages").items() >= original_stage_files.items()
    assert project.run("git diff --ignore-space-change HEAD~ -- params.yaml dvc.yaml") == ""


def test_source_change_without_version_bump_requires_upgrade(project, tmp_path):
    clone = tmp_path / "castscan"
    for name in ("src", "stages"):
        shutil.copytree(REPOSITORY_ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(REPOSITORY_ROOT / "params.yaml", clone)
    (clone / "dvc.yaml").write_bytes((REPOSITORY_ROOT / "dvc.yaml").read_bytes().replace(b"\n", b"\r\n"))
    project.run("castscan upgrade --check", PYTHONPATH=clone / "src")

    with (clone / "src/castscan/cpu.py").open("a") as source_file:
        source_file.write("# changed\n")
    output = project.run(f"{REPOSITORY_ROOT}/run dvc repro", expect_success=False, PYTHONPATH=clone / "src")
    assert "run `castscan upgrade`" in output
    status = project.run("castscan upgrade; castscan upgrade --check; dvc status", PYTHONPATH=clone / "src")
    assert all(f"{stage}:" in status for stage in ("ingest@source", "train_pinpoint", "release", "report"))


def test_empty_target_key_is_reported(initialized_project, tmp_path):
    project = initialized_project.copy_to(tmp_path)
    project.run("sed -i 's/^datasets:/datasets:\\n  target:/' params.yaml")
    assert "delete the line" in project.run("dvc repro", expect_success=False)


def test_sync_copies_changes_and_reports_conflicts(tmp_path):
    run_shell("mkdir camera; echo 1 | tee camera/a.txt camera/b.txt; castscan init p --data camera", tmp_path)
    project = Project(tmp_path / "p")
    project.run("echo 2 | tee ../camera/{a,b,c}.txt; echo 3 > data/raw/source/b.txt")
    output = project.run_documented_commands("Changes in the original folder", expect_success=False)
    assert "1 added, 1 updated" in output and "CONFLICT, changed on both sides: b.txt" in output
    assert project.run("castscan sync --keep-ours >/dev/null; cat data/raw/source/*").split() == ["2", "3", "2"]


def test_every_documented_command_is_tested():
    test_sources = "".join(path.read_text() for path in (REPOSITORY_ROOT / "tests").rglob("*.py"))
    assert len(read_documented_commands()) > 10
    assert [heading for heading in read_documented_commands() if f'"{heading}"' not in test_sources] == []
