#!/usr/bin/env bash
# Installs the committed code from a wheel and from a git URL, each into a new venv, and runs the demo with it.
# Then runs the released model in a venv without torch, as on a line computer. It takes about 9 GB while it runs.
# Arguments go to `castscan init`: `--set pinpoint.steps=20` and the like shorten the demo.
set -euo pipefail

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
temporary_directory="$(mktemp -d)"
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"
git clone --quiet "$root" clone

install_package() {
    echo "== $1: installing $2"
    python3 clone/scripts/create_venv.py "$1-env"
    "$1-env/bin/pip" install --quiet --disable-pip-version-check --no-compile "$2"
}

run_demo() (
    name="$1"
    shift
    # shellcheck source=/dev/null
    source "$name-env/bin/activate"
    castscan install-detectron2
    castscan init "$name-demo" "$@"
    cd "$name-demo"
    dvc repro
    dvc status --quiet
    test -s reports/index.html
    test -s models/frcnn/weights.safetensors
    castscan predict models/release data/demo/target/images >/dev/null
    castscan --version >"../$name.version"
    dvc metrics show
    python -c "import sys, torch; print('== $name: passed on Python', sys.version.split()[0], 'with torch', torch.__version__)"
    rm -rf "../$name-env"
)

python3 -m pip wheel --quiet --disable-pip-version-check --ignore-requires-python --no-deps --wheel-dir dist ./clone
wheel="$(echo "$temporary_directory"/dist/*.whl)"
install_package wheel "${wheel}[train]"
run_demo wheel "$@"
install_package git "castscan[train] @ git+file://localhost$temporary_directory/clone"  # older pips refuse a URL with no host
run_demo git "$@"
cmp wheel.version git.version

install_package line "$wheel"
du -sh line-env
line-env/bin/python -c "import importlib.util as u; assert not u.find_spec('torch')"
images=(wheel-demo/data/demo/source/images/*)
line-env/bin/castscan predict wheel-demo/models/release "${images[0]}"
echo "All installs passed."
