"""All tests share one finished project, because a pipeline run is slow. Each test modifies its own copy."""

import shutil

import pytest
from support.projects import TINY_OVERRIDES, Project, read_documented_commands, run_shell

from castscan.synthetic import write_demo_dataset


@pytest.fixture(scope="session", autouse=True)
def _isolated_dvc_state(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path_factory.mktemp("dvc-state")))
        yield


@pytest.fixture(scope="session")
def demo_image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images") / "Gießerei 2"
    write_demo_dataset(directory, "source", 24, size=160)
    return directory


@pytest.fixture(scope="session")
def initialized_project(tmp_path_factory, demo_image_directory):
    """A project directly after `castscan init`, whose origin directory has been deleted."""
    base_directory = tmp_path_factory.mktemp("initialized")
    origin = shutil.copytree(demo_image_directory, base_directory / demo_image_directory.name)
    command = read_documented_commands()["Start a project"].strip() + "".join(
        f" --set '{override}'" for override in TINY_OVERRIDES
    )
    run_shell(command, base_directory, PROJECT="foundry", PHOTOS=demo_image_directory.name)
    shutil.rmtree(origin)
    return Project(base_directory / "foundry")


@pytest.fixture(scope="session")
def finished_project(tmp_path_factory, initialized_project):
    project = initialized_project.copy_to(tmp_path_factory.mktemp("finished"))
    project.run_documented_commands("Run and share", CASTSCAN_TRACKING=None)
    return project


@pytest.fixture
def project(tmp_path, finished_project):
    return finished_project.copy_to(tmp_path)
