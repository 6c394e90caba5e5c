import sys
import tomllib

from support.projects import REPOSITORY_ROOT


def test_declared_python_versions_match_interpreter():
    major, minor = sys.version_info[:2]
    config = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    assert (REPOSITORY_ROOT / ".python-version").read_text() == f"{major}.{minor}\n"
    assert config["project"]["requires-python"] == f">={major}.{minor},<{major}.{minor + 1}"
    assert config["tool"]["ruff"]["target-version"] == f"py{major}{minor}"
    assert config["tool"]["mypy"]["python_version"] == f"{major}.{minor}"
