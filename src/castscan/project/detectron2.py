"""`castscan install-detectron2`: install the Python files of conda-forge's detectron2 package.

detectron2 is not on PyPI, and no conda-forge build matches this Python and torch. Faster R-CNN uses none of its
compiled code, so the Python files of any build serve on every platform.
"""

import asyncio
import shutil
import sysconfig
import tempfile
from pathlib import Path

from rattler import Client, Gateway
from rattler.package_streaming import download_and_extract

from castscan.errors import CastscanError
from castscan.files import write_atomically

_PACKAGE_SPEC = "detectron2 0.6.* cpu*"


def install_detectron2() -> Path:
    """Return the directory of the installed package."""
    package_directory = Path(sysconfig.get_path("purelib"), "detectron2")
    with tempfile.TemporaryDirectory() as download_directory:
        try:
            asyncio.run(_download_package(download_directory))
        except Exception as error:  # rattler's errors share no base class
            raise CastscanError(f"Could not download {_PACKAGE_SPEC!r} from conda-forge: {error}") from error
        source_directory = next(Path(download_directory).glob("lib/python3.*/site-packages/detectron2"))
        with write_atomically(package_directory) as temporary_path:
            shutil.copytree(source_directory, temporary_path, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    return package_directory


async def _download_package(output_directory: str) -> None:
    [records] = await Gateway().query(["conda-forge"], ["linux-64"], [_PACKAGE_SPEC], recursive=False)
    newest = max(records, key=lambda record: (record.build_number, record.build))
    await download_and_extract(Client(), newest.url, Path(output_directory), newest.sha256)
