"""DVC remotes, fresh clones and the edit, reproduce and push workflow."""

import json
import shutil
import subprocess

import pytest
import s3fs
from support.browser import get_test_tools_directory
from support.projects import (
    REPOSITORY_ROOT,
    Project,
    find_free_ports,
    parse_executed_stages,
    read_files,
    shift_annotations,
    wait_for_port,
)

S3_CREDENTIALS = {"ACCESS_KEY": "test-access", "SECRET_KEY": "test-secret-4711"}


def clone_project(project, directory):
    directory.mkdir()
    output = Project(directory).run_documented_commands("A new machine", REPOSITORY=f"file://{project.path}")
    assert "Data and pipelines are up to date" in output
    return Project(directory / "castings")


def test_run_leaves_no_uncommitted_files_or_absolute_paths(finished_project, tmp_path_factory):
    assert finished_project.run("git status --porcelain") == ""
    outputs = [finished_project.path / name for name in (*finished_project.read_output_hashes(), "dvc.lock")]
    files = [file for path in outputs for file in (path, *path.rglob("*")) if file.is_file()]
    assert len(files) > 50
    for absolute_path in (tmp_path_factory.getbasetemp(), REPOSITORY_ROOT / "src"):
        assert [file for file in files if str(absolute_path).encode() in file.read_bytes()] == []


def test_fresh_clone_reproduces_project(finished_project, demo_image_directory, tmp_path):
    cloned_project = clone_project(finished_project, tmp_path / "elsewhere")
    assert "Data and pipelines are up to date" in cloned_project.run("dvc repro")
    for directory in ("data/raw/source", "models", "reports"):
        assert read_files(cloned_project.path / directory) == read_files(finished_project.path / directory)
    records = cloned_project.predict_records(demo_image_directory / "images")
    assert len(records) == 24 and records == finished_project.predict_records(demo_image_directory / "images")


def test_dvc_get_fetches_only_released_model(finished_project, tmp_path):
    Project(tmp_path).run_documented_commands("A line computer", REPOSITORY=f"file://{finished_project.path}")
    assert [path.name for path in tmp_path.iterdir()] == ["release"]
    assert read_files(tmp_path / "release") == read_files(finished_project.path / "models/release")


def test_uncommitted_label_edits_are_preserved(project):
    raw_directory, cache_directory = project.path / "data/raw/source", project.path / ".dvc/cache/files"
    cached_files = read_files(cache_directory)
    shift_annotations(raw_directory)
    (raw_directory / "new label.txt").write_text("")
    edited_files = read_files(raw_directory)
    assert read_files(cache_directory) == cached_files
    assert "unsaved files" in project.run("dvc checkout", expect_success=False)
    assert "unsaved files" in project.run_documented_commands("An older version", COMMIT="HEAD~", expect_success=False)
    assert read_files(raw_directory) == edited_files


def test_label_edits_rerun_dependent_stages_and_old_version_is_restorable(project, finished_project):
    shift_annotations(project.path / "data/raw/source")
    output = project.run_documented_commands("More labels")
    assert {"annotate-convert@source", "train_pinpoint", "evaluate", "report"} <= set(parse_executed_stages(output))
    assert not {"demo_data", "denoise@source"} & set(parse_executed_stages(output))
    assert "metrics/evaluate.json" in output.rpartition("Running stage")[2].rpartition("Path")[2]
    assert read_files(project.path / "splits") == read_files(finished_project.path / "splits")
    assert read_files(project.path / "models/release") != read_files(finished_project.path / "models/release")

    project.run_documented_commands("Run and share")
    shutil.rmtree(project.path / ".dvc/cache")
    project.run("dvc fetch")
    project.run_documented_commands("An older version", COMMIT=finished_project.get_head_commit())
    for directory in ("data/raw/source", "models/release"):
        assert read_files(project.path / directory) == read_files(finished_project.path / directory)


def test_misspelled_section_stops_pipeline(project):
    project.run("echo 'verdikt: {max_escape_rate: 0.01}' >> params.yaml")
    assert "Did you mean `verdict`?" in project.run("dvc repro", expect_success=False)


@pytest.fixture
def s3_endpoint(tmp_path):
    directory = tmp_path / "s3"
    directory.mkdir()
    credentials = {"accessKey": S3_CREDENTIALS["ACCESS_KEY"], "secretKey": S3_CREDENTIALS["SECRET_KEY"]}
    users = {
        "identities": [{"name": "team", "credentials": [credentials], "actions": ["Admin", "Read", "Write", "List"]}]
    }
    (directory / "users.json").write_text(json.dumps(users))
    port_options = [
        f"{component}.port{suffix}" for component in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")
    ]
    ports = dict(zip(port_options, find_free_ports(len(port_options)), strict=True))
    command = [
        get_test_tools_directory() / "bin/weed",
        *("server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3.config=users.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=32"),
        *("-volume.minFreeSpace=10MiB", "-master.electionTimeout=1s"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (
        (directory / "log").open("w") as log_file,
        subprocess.Popen(command, cwd=directory, stdout=log_file, stderr=log_file) as server,
    ):
        try:
            wait_for_port(ports["s3.port"], server)
            yield f"http://127.0.0.1:{ports['s3.port']}"
        finally:
            server.kill()


def test_remote_migrates_to_s3(project, finished_project, s3_endpoint, tmp_path):
    filesystem = s3fs.S3FileSystem(
        key=S3_CREDENTIALS["ACCESS_KEY"], secret=S3_CREDENTIALS["SECRET_KEY"], endpoint_url=s3_endpoint
    )
    filesystem.mkdir("foundry")
    project.run_documented_commands("Move the remote to S3", BUCKET="foundry")
    project.run_documented_commands("A server other than Amazon's", ENDPOINT=s3_endpoint)
    project.run_documented_commands("Credentials", **S3_CREDENTIALS)
    project.run_documented_commands("Fill the new remote")
    assert len(filesystem.find("foundry/castscan")) > 24
    assert S3_CREDENTIALS["SECRET_KEY"] not in project.run("git add --all; git diff --cached; git log --patch")

    project.run(f"git clone --quiet . {tmp_path}/new")
    cloned_project = Project(tmp_path / "new")
    cloned_project.run_documented_commands("Credentials", **S3_CREDENTIALS)
    assert "up to date" in cloned_project.run("dvc pull; dvc status")
    for directory in ("data/raw/source", "models", "reports"):
        assert read_files(cloned_project.path / directory) == read_files(finished_project.path / directory)
