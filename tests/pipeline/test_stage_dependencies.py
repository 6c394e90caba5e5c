"""dvc.yaml must list everything that a stage uses, or its results go stale, and little more, or work is repeated."""

import ast
import re
import subprocess
import sys

import grimp
import pytest
from support.projects import REPOSITORY_ROOT

from castscan.params import Params
from castscan.params.reading import read_yaml
from castscan.params.section import DETECTORS

STAGES = {name: entry.get("do", entry) for name, entry in read_yaml(REPOSITORY_ROOT / "dvc.yaml")["stages"].items()}
TRAINING_STAGES = {f"train_{name}" for name in DETECTORS}
# These modules can stop or record a run, but cannot change its results. Their imports are not followed.
# `castscan.params` imports every section, whereas a stage depends only on the sections that it lists.
EXEMPT_MODULES = {"castscan", "stages"} | {
    f"castscan.{name}"
    for name in ("cpu", "errors", "files", "params", "params.section", "paths", "stage", "tracking", "version")
}


@pytest.fixture(scope="module")
def import_graph():
    return grimp.build_graph("castscan", "stages", exclude_type_checking_imports=True, cache_dir=None)


def get_module_path(module):
    base = REPOSITORY_ROOT.joinpath("src" if module.startswith("castscan") else "", *module.split("."))
    return base / "__init__.py" if base.is_dir() else base.with_suffix(".py")


def find_used_files(stage, import_graph):
    """Return the files of the stage's script and parameter sections, and of everything that those import."""
    script, *arguments = stage["cmd"].split(" -m ")[1].split()
    sections = [Params.model_fields[key].default for key in stage.get("params", []) if isinstance(key, str)]
    pending = [script, *(type(section).__module__ for section in sections if hasattr(section, "model_dump"))]
    modules = set()
    while pending:
        module = pending.pop()
        if module in modules or module in EXEMPT_MODULES:
            continue
        modules.add(module)
        pending += [module.rpartition(".")[0], *import_graph.find_modules_directly_imported_by(module)]
        if module == "castscan.models":  # imports the detectors by name
            pending += [f"{module}.{name}" for name in set(arguments) & set(DETECTORS) or DETECTORS]
    paths = map(get_module_path, modules)
    return {path for path in paths if not re.fullmatch(r'("""[^"]*"""\n)?', path.read_text(encoding="utf-8"))}


def find_dependent_stages(path):
    path = REPOSITORY_ROOT / path
    assert path.exists()
    return {
        name
        for name, stage in STAGES.items()
        if any(path.is_relative_to(REPOSITORY_ROOT / dependency) for dependency in stage["deps"])
    }


@pytest.mark.parametrize("name", STAGES)
def test_code_dependencies_cover_imports_and_are_all_used(name, import_graph):
    used_files = find_used_files(STAGES[name], import_graph)
    dependencies = [REPOSITORY_ROOT / path for path in STAGES[name]["deps"] if path.startswith(("src/", "stages/"))]
    missing = [file for file in used_files if not any(map(file.is_relative_to, dependencies))]
    unused = [path for path in dependencies if not any(file.is_relative_to(path) for file in used_files)]
    assert (sorted(missing), unused) == ([], [])


@pytest.mark.parametrize("name", [name for name in STAGES if name != "report"])
def test_every_params_section_read_is_declared(name, import_graph):
    sources = [file.read_text(encoding="utf-8") for file in find_used_files(STAGES[name], import_graph)]
    keys = {
        key for source in sources if ": Params" in source for key in re.findall(r"(?<!castscan\.)params\.(\w+)", source)
    }
    # A per-dataset stage has its dataset's path among its `deps`.
    assert keys & Params.model_fields.keys() - {"castscan", "datasets"} <= set(STAGES[name].get("params", []))


def test_report_change_reruns_only_report():
    for file in (REPOSITORY_ROOT / "src/castscan/report").rglob("*"):
        if file.suffix != ".pyc" and file.is_file():
            assert find_dependent_stages(file) == {"report"}, file


@pytest.mark.parametrize("detector", DETECTORS)
@pytest.mark.parametrize("path", ["src/castscan/models/{}/__init__.py", "src/castscan/params/{}.py"])
def test_detector_change_retrains_only_that_detector(detector, path):
    assert find_dependent_stages(path.format(detector)) & TRAINING_STAGES == {f"train_{detector}"}


@pytest.mark.parametrize("path", ["cli/project.py", "server/app.py", "station/service.py"])
def test_interface_change_reruns_nothing(path):
    assert not find_dependent_stages(f"src/castscan/{path}")


def test_release_stage_imports_no_network_runtime_and_no_mlflow():
    tree = ast.parse((REPOSITORY_ROOT / "stages/release.py").read_bytes())
    imports = "\n".join(ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    script = f"{imports}\nimport sys; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "castscan.release.validation" in modules
    assert not {"torch", "mlflow", "openvino", "onnxruntime"} & set(modules)
