import json
import shutil

import yaml
from support.projects import REPOSITORY_ROOT, Project, parse_executed_stages, read_files, shift_annotations

RUNS_QUERY = (
    """SELECT name, status, (SELECT value FROM params WHERE params.run_uuid = runs.run_uuid AND key = '{}') FROM runs"""
)


def test_detector_override_reruns_only_that_detector_and_appears_in_tables(project):
    output = project.run_documented_commands("Experiments")
    assert [name for name in parse_executed_stages(output) if "train" in name or "@" in name] == [
        "train_pinpoint",
        "train_anomaly",
    ]
    assert parse_executed_stages(output)[-1] == "report"

    output = project.run_documented_commands("Compare")
    table = output[: output.index("Path")]
    assert max(map(len, table.splitlines())) <= 120
    assert "pinpoint.map50" in table
    assert "0.008" in next(line for line in table.splitlines() if "faster" in line)
    assert "metrics/release.json" in output
    page = (project.path / "dvc_plots/index.html").read_text()
    for text in ("Training loss", "Precision and recall", '"rev": "workspace"', '"rev": "HEAD"'):
        assert text in page

    assert parse_executed_stages(project.run_documented_commands("Keep it or go back")) == []
    assert project.run("git status --porcelain") == ""


def test_temp_and_queued_runs_use_own_params_and_shared_mlflow_store(project):
    shift_annotations(project.path / "data/raw/source")
    original_files = read_files(project.path / "data/raw/source"), read_files(project.path / "models")
    project.run_documented_commands("Away from the workspace", CASTSCAN_TRACKING=None)
    assert (read_files(project.path / "data/raw/source"), read_files(project.path / "models")) == original_files
    assert ("slower/pinpoint", "FINISHED", "0.001") in project.query_mlflow(RUNS_QUERY.format("pinpoint.rate"))
    assert ("reseeded/pinpoint", "FINISHED", "1") in project.query_mlflow(RUNS_QUERY.format("seed"))
    assert len(set(project.query_mlflow("SELECT value FROM tags WHERE key = 'data_fingerprint'"))) == 2

    output = project.run("sed -i 's/^seed: 0/seed: 1/' params.yaml; dvc repro train_pinpoint")
    assert "Stage 'train_pinpoint' is cached" in output


def test_queued_run_of_checkout_uses_queued_source(tmp_path):
    for name in ("src", "stages"):
        shutil.copytree(REPOSITORY_ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("dvc.yaml", "params.yaml", ".gitignore", ".dvcignore"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path)
    checkout = Project(tmp_path)
    checkout.run("""
        git init --quiet; dvc init --quiet; dvc config core.check_update false; git add --all; git commit -qm Start
        sed -i 's/"skipped.json"/"queued.json"/' src/castscan/paths.py
        dvc exp run --queue --name idea -S datasets.source=stages -S '~datasets.target' demo_data
        git restore .
        dvc exp run --run-all
    """)
    lock = checkout.run("git show $(git for-each-ref --format='%(objectname)' 'refs/exps/*/*/idea'):dvc.lock")
    (output,) = yaml.safe_load(lock)["stages"]["demo_data"]["outs"]
    directory_manifest = tmp_path / ".dvc/cache/files/md5" / output["md5"][:2] / output["md5"][2:]
    assert [entry["relpath"] for entry in json.loads(directory_manifest.read_text())] == ["queued.json"]
