"""A project's stage scripts are copies, and may import modules that the installed castscan no longer has."""

import shutil
import subprocess
import sys
from pathlib import Path


def run_stage_script(directory, source):
    (directory / "stages").mkdir()
    (directory / "stages/ingest.py").write_text(source)
    return subprocess.run([sys.executable, "-m", "stages.ingest"], cwd=directory, capture_output=True, text=True)


def test_old_stage_script_reports_upgrade_step_before_its_imports_fail(tmp_path):
    shutil.copy(Path(__file__).with_name("0.1.0") / "params.yaml", tmp_path)
    process = run_stage_script(tmp_path, "from castscan.layout import Prepared")
    assert process.returncode == 1
    assert "run `castscan upgrade`" in process.stderr
    assert "Traceback" not in process.stderr


def test_unrelated_stages_package_can_import_castscan(tmp_path):
    assert run_stage_script(tmp_path, "import castscan; print(castscan.load.__name__)").stdout == "load\n"
