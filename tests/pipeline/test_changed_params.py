"""Edits to params.yaml that affect several stages. These tests run no training."""

from support.projects import parse_executed_stages


def test_misspelled_rule_class_stops_pipeline_before_training(initialized_project, tmp_path):
    project = initialized_project.copy_to(tmp_path)
    project.run("sed -i 's/^verdict:/verdict:\\n  rules: {holes: {allow: 1, max_length_px: 9}}/' params.yaml")
    for command in ("dvc repro", "dvc repro release"):
        output = project.run(command, expect_success=False)
        assert "Did you mean 'hole'" in output
        assert parse_executed_stages(output)[-1] == "check_release" and "train_" not in output
    upstream_dag = project.run("dvc dag --dot evaluate")
    assert "train_pinpoint" in upstream_dag and "check_release" not in upstream_dag


def test_removing_target_deletes_its_prepared_outputs(initialized_project, tmp_path):
    project = initialized_project.copy_to(tmp_path)
    project.run("dvc repro check_release")
    lock_without_target = (project.path / "dvc.lock").read_text().partition("check_release:")[2]
    project.run("sed -i 's|^datasets:|datasets:\\n  target: data/raw/source|' params.yaml; dvc repro ingest@target")
    assert (project.path / "data/prepared/target").exists()
    project.run("git restore params.yaml; dvc repro check_release")
    assert not (project.path / "data/prepared/target").exists()
    assert lock_without_target in (project.path / "dvc.lock").read_text()


def test_new_threshold_or_rule_reruns_no_network_stage(project):
    for edit in ("s/max_escape_rate: 0.05/max_escape_rate: 0.5/", "s/^verdict:/verdict:\\n  rules: {hole: {}}/"):
        previous_card = (project.path / "models/release/model.json").read_text()
        output = project.run(f"sed -i '{edit}' params.yaml; dvc repro release device_bench")
        assert parse_executed_stages(output) == ["check_release", "release"]
        assert (project.path / "models/release/model.json").read_text() != previous_card
