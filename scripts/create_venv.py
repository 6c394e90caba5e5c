"""Create a virtual environment with the Python version that castscan requires, using any Python from 3.10 on.

The interpreter comes from conda-forge and is stored inside the environment, so deleting DIRECTORY removes both.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPTS_DIRECTORY = Path(__file__).resolve().parent
INTERPRETER_SUBDIRECTORY = "interpreter"


def run_command(*arguments: str | Path) -> None:
    if subprocess.run(arguments).returncode:
        sys.exit(f"error: this command failed: {' '.join(map(str, arguments))}")


def install_interpreter(prefix: Path, python_version: str) -> Path:
    """Return the path of the installed interpreter."""
    with tempfile.TemporaryDirectory() as bootstrap_directory:
        run_command(sys.executable, "-m", "venv", bootstrap_directory)
        python = Path(bootstrap_directory, "Scripts/python.exe" if sys.platform == "win32" else "bin/python")
        run_command(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "py-rattler>=0.30")
        # The ABI tag excludes the free-threaded build, for which most libraries have no wheels.
        abi_spec = f"python_abi {python_version}.* *_cp{python_version.replace('.', '')}"
        run_command(python, SCRIPTS_DIRECTORY / "conda_forge.py", prefix, f"python {python_version}.*", abi_spec)
    return prefix / ("python.exe" if sys.platform == "win32" else "bin/python")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", metavar="DIRECTORY", type=Path, help="a new or empty directory")
    directory = parser.parse_args().directory.expanduser().resolve()
    # A directory that holds only the interpreter is left from an interrupted run.
    if directory.is_file() or {path.name for path in directory.glob("*")} - {INTERPRETER_SUBDIRECTORY}:
        sys.exit(f"error: {directory} exists and is not an empty directory. Delete it, or name a new one.")
    python_version = (SCRIPTS_DIRECTORY.parent / ".python-version").read_text(encoding="utf-8").strip()
    print(f"Installing Python {python_version} from conda-forge into {directory}", file=sys.stderr)
    run_command(install_interpreter(directory / INTERPRETER_SUBDIRECTORY, python_version), "-m", "venv", directory)


if __name__ == "__main__":
    main()
